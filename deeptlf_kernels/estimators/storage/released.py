"""From what earlier releases stored to today's objects."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..fitting.fitted import Fitted
from ..fitting.target import Target
from ..networks.committee import Committee, architecture_from_json
from ..serving.predictor import Predictor
from ..tables.readers import Reader


class Fitted1(NamedTuple):
    """A `Fitted`, as 0.1.0 pickled it."""

    reader: Reader
    target: Target
    architectures: list[dict[str, Any]]
    module: Committee
    history: list[dict[str, Any]]
    classes_or_shape: np.ndarray

    def upgraded(self) -> Fitted:
        reader, target, described, module, history, both = self
        architectures = [architecture_from_json(each) for each in described]
        classes, shape = (both, ()) if target.loss.classifies else (np.empty(0), both.tolist())
        predictor = Predictor(module, target.unit)
        return Fitted(reader, target, architectures, predictor, history, classes, tuple(shape))
