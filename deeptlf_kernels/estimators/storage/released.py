"""From what earlier releases stored to today's objects."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..fitting.fitted import Fitted
from ..networks.committee import Committee, architecture_from_json
from ..serving.predictor import Predictor
from ..tables.column import FittedColumn
from ..tables.readers import Reader
from ..training import losses
from ..training.target import Target


class Loss1:
    """The one class that stood for every loss. It becomes the class of its name as it is read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        loss = losses.from_json(state)
        vars(self).update(vars(loss))
        self.__class__ = type(loss)  # type: ignore[assignment]


def column_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1 recorded a decimal mark, where a column now has its notations."""
    comma = {"notations": ("decimal comma",)} if stored.get("decimal") == "," else {}
    return {key: value for key, value in stored.items() if key != "decimal"} | comma


class Column1:
    """It becomes a `FittedColumn` as it is read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(column_fields(state))
        self.__class__ = FittedColumn  # type: ignore[assignment]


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
