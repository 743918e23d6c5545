"""From what earlier releases stored to today's objects."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..fitting.fitted import Fitted
from ..fitting.target import Target
from ..networks.networks import Committee
from ..tables.readers import Reader


class Fitted1(NamedTuple):
    """A `Fitted`, as 0.1.0 pickled it and as format 1 lays it out."""

    reader: Reader
    target: Target
    architectures: list[dict[str, Any]]
    module: Committee
    history: list[dict[str, Any]]
    classes_or_shape: np.ndarray

    def upgraded(self) -> Fitted:
        *shared, both = self
        if self.target.loss.classifies:
            return Fitted(*shared, both, ())
        return Fitted(*shared, np.empty(0), tuple(both.tolist()))
