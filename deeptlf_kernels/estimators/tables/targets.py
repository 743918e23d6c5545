"""Targets, weights and offsets, read and checked."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.utils import column_or_1d

from .. import arguments, limits
from ..training.losses import Loss
from . import cells

# Numbers of more distinct values are a quantity, not classes such as half stars.
_MAX_NUMBERED_CLASSES = 32


class Outcome(NamedTuple):
    """What is known of each row besides X.

    `y` is `[rows, targets]`, with classes as codes. Where no `offset` was given it is one column of
    zeros, however many classes there are.
    """

    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True)
class Task:
    """What is to be learned, and so how any rows' y, weights and offsets are read."""

    loss: Loss
    classes: np.ndarray  # empty for a regressor
    row_shape: tuple[int, ...]  # of one row of y
    # Weights are divided by this, so that their sums cannot overflow.
    weight_unit: float
    class_weights: np.ndarray | None = None

    @classmethod
    def classification(cls, y: Any, weight: Any, class_weight: Any) -> Task:
        if _has_columns(y):
            return cls._multilabel(y, weight, class_weight)
        y = read_classes("y", y)
        classes = _distinct_classes(y)
        _check_classes(classes, len(y))
        weight = read_weight("sample_weight", weight, len(y))
        unit = largest_weight("sample_weight", weight)
        totals = np.bincount(class_codes("y", y, classes), weight / unit)
        factors = _class_weights(class_weight, classes, totals)
        if (count := np.count_nonzero(totals * factors)) < 2:
            raise ValueError(f"y needs at least 2 classes of non-zero weight, got {count} class")
        loss = Loss("binary" if len(classes) == 2 else "multiclass")
        return cls(loss, classes, (), unit, factors)

    @classmethod
    def _multilabel(cls, y: Any, weight: Any, class_weight: Any) -> Task:
        n_rows, n_targets = read_multilabel("y", y).shape
        limits.check("y", n_targets, "labels", limits.MAX_CLASSES)
        if class_weight is not None:
            raise ValueError("class_weight does not apply to a multi-label y: use sample_weight")
        unit = largest_weight("sample_weight", read_weight("sample_weight", weight, n_rows))
        return cls(Loss("multilabel"), np.arange(n_targets), (n_targets,), unit)

    @classmethod
    def regression(
        cls, y: Any, weight: Any, loss: Loss, row_shape: tuple[int, ...] | None = None
    ) -> Task:
        """A prediction has the shape of a row of y, unless `row_shape` is that of quantiles."""
        y = read_regression("y", y, loss)
        unit = largest_weight("sample_weight", read_weight("sample_weight", weight, len(y)))
        return cls(loss, np.empty(0), y.shape[1:] if row_shape is None else row_shape, unit)

    @property
    def width(self) -> int:
        """The columns of a margin."""
        if self.loss.link == "softmax":
            return len(self.classes)
        return math.prod(self.row_shape)

    def strata(self, y: np.ndarray) -> np.ndarray:
        """What a split keeps in proportion: each row's class, or its rarest label."""
        if self.loss.name == "multilabel":
            rarity = y / np.maximum(y.sum(0), 1)
            return np.where(y.any(1), rarity.argmax(1), -1)
        return y[:, 0] * self.loss.classifies

    def read(self, y: Any, weight: Any, offset: Any, prefix: str = "") -> Outcome:
        """`prefix` is "eval_" for the arguments that go with an `eval_set`."""
        name = "eval_set's y" if prefix else "y"
        if self.loss.name == "multilabel":
            y = read_multilabel(name, y)
            if y.shape[1:] != self.row_shape:
                raise ValueError(f"{name} has shape {y.shape}, but y has {self.width} labels")
        elif self.loss.classifies:
            y = class_codes(name, read_classes(name, y), self.classes)
        else:
            y = read_regression(name, y, self.loss)
            if self.loss.quantiles:
                y = y.reshape(-1, 1).repeat(self.width, axis=1)
            if np.prod(y.shape[1:]) != self.width:
                raise ValueError(f"{name} has shape {y.shape}, but y has {self.width} target(s)")
        weight = read_weight(f"{prefix}sample_weight", weight, len(y)) / self.weight_unit
        if self.class_weights is not None:
            weight = weight * self.class_weights[y]
        offset = read_offset(f"{prefix}offset", offset, len(y), self.width, self.loss)
        return Outcome(y.reshape(len(y), -1), weight, offset)


def read_either(values: Any) -> tuple[np.ndarray, int]:
    """A y of no stated task: class codes and how many there are, or else numbers and 0.

    Text, a category dtype and a few distinct whole numbers are classes.
    """
    y = _complete("y", values)
    if y.ndim > 1 and y.shape[1:] != (1,):
        return read_regression("y", y, Loss("squared_error")), 0
    y = read_classes("y", y.reshape(-1))
    if str(getattr(values, "dtype", None)) != "category" and (sizes := _sizes(y)) is not None:
        levels = np.unique(y := sizes)
        if not 1 < len(levels) <= _MAX_NUMBERED_CLASSES or (levels % 1).any():
            return y, 0
    classes = _distinct_classes(y)
    return class_codes("y", y, classes), len(classes)


def _sizes(y: np.ndarray) -> np.ndarray | None:
    """Numbers, dates or durations as float64. None if there is anything else."""
    if typed := cells.measure_array(cells.RawColumn("y", y)):
        return typed[1]
    if any(isinstance(cell, str | bytes) for cell in y):
        return None
    sizes = np.array([cells.measure(cell)[1] for cell in y])
    return sizes if np.isfinite(sizes).all() else None


def read_numbers(name: str, values: Any) -> np.ndarray:
    """Finite float64, or an error that says which row of `name` is at fault."""
    array = _complete(name, values)
    if array.dtype.kind in "cmM":
        what = "Complex data" if array.dtype.kind == "c" else "Dates and durations are"
        raise ValueError(f"{what} not supported: {name} must hold real numbers")
    try:
        return _complete(name, array.astype(np.float64))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None


def read_regression(name: str, values: Any, loss: Loss) -> np.ndarray:
    y = read_numbers(name, values)
    if y.ndim > 2 or 0 in y.shape[1:]:
        raise ValueError(f"{name} must have shape [rows] or [rows, targets], got {y.shape}")
    if loss.quantiles and y.size > len(y):
        raise ValueError(f"loss='quantile' takes one target, but {name} has {y.shape[1]}")
    if loss.link == "log" and (y <= 0 if loss.power >= 2 else y < 0).any():
        need = "positive" if loss.power >= 2 else "non-negative"
        raise ValueError(f"loss={loss.name!r} needs a {need} {name}, but its least is {y.min():g}")
    return y


def _has_columns(values: Any) -> bool:
    shape = values.shape if scipy.sparse.issparse(values) else _complete("y", values).shape
    return len(shape) == 2 and shape[1] > 1


def read_multilabel(name: str, values: Any) -> np.ndarray:
    """A multi-label y: 0 or 1 for each row and label."""
    y = _complete(name, values.toarray() if scipy.sparse.issparse(values) else values)
    if (other := (y != 0) & (y != 1)).any():
        raise ValueError(
            f"{name} has several columns, which makes it multi-label, so it must hold only 0 and "
            f"1, but holds {cells.label(y[other][0])[:60]!r}"
        )
    return (y == 1).astype(np.int8)


def read_classes(name: str, values: Any) -> np.ndarray:
    y = _complete(name, values)
    if y.ndim > 1:
        y = column_or_1d(y, warn=True)
    if y.dtype.kind == "T":  # NumPy's own strings have no name to be saved under
        return y.astype(object)
    if y.dtype == object:
        kinds = {type(cell) for cell in y}
        if all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds):
            return _complete(name, np.array(y.tolist()))
    return y


def _distinct_classes(y: np.ndarray) -> np.ndarray:
    if y.dtype != object:
        return np.unique(y)
    found = list(dict.fromkeys(y))
    try:
        found.sort()
    except TypeError:
        found.sort(key=lambda cell: (type(cell).__name__, str(cell)))
    return np.fromiter(found, dtype=object)


def _check_classes(classes: np.ndarray, n_rows: int) -> None:
    most = min(_MAX_NUMBERED_CLASSES, n_rows // 5)
    if classes.dtype.kind == "f" and (classes % 1).any() and len(classes) > most:
        raise ValueError(
            f"Unknown label type: continuous. y has {len(classes)} distinct values with fractions; "
            "use a regressor"
        )
    advice = "If it holds quantities, use a regressor."
    limits.check("y", len(classes), "classes", limits.MAX_CLASSES, advice)
    if len(classes) > max(n_rows / 2, 20):
        warnings.warn(f"y has {len(classes)} classes in {n_rows} rows. {advice}", stacklevel=2)


def _class_weights(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    given = {} if class_weight is None else class_weight
    if isinstance(given, Mapping):
        known = set(classes)
        unknown = [key for key in given if key not in known]
        # A fold may lack a rare class, so a stray key is an error only if a class has no key.
        if unknown and not known <= given.keys():
            raise ValueError(f"class_weight has the key {unknown[0]!r}, which is not a class")
        return np.array([arguments.real("class_weight", given.get(c, 1), 0) for c in classes])
    if isinstance(given, str) and given == "balanced":
        return 1 / np.where(totals > 0, totals, 1)
    raise ValueError(f"class_weight must be None, 'balanced' or a dict, got {given!r}")


def class_codes(name: str, y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    found, rows = cells.distinct(cells.RawColumn(name, y))
    position = {cell: code for code, cell in enumerate(classes)}
    if unseen := [cell for cell in found if cell not in position]:
        raise ValueError(f"{name} has the class {unseen[0]}, which the training rows lack")
    return np.array([position[cell] for cell in found], dtype=np.int64)[rows]


def read_groups(values: Any, n_rows: int) -> np.ndarray:
    """A number for each row's group, in order of appearance, whatever the container."""
    groups = _complete("groups", values)
    if groups.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"groups must have shape ({n_rows},), got {groups.shape}")
    _, codes = cells.distinct(cells.RawColumn("groups", groups.reshape(-1)))
    _, first_row = np.unique(codes, return_index=True)
    rank = first_row.argsort().argsort()
    return rank[codes]


def read_weight(name: str, values: Any, n_rows: int) -> np.ndarray:
    if values is None:
        return np.ones(n_rows)
    weight = read_numbers(name, values)
    if weight.shape != (n_rows,):
        raise ValueError(f"{name} must have shape ({n_rows},), got {weight.shape}")
    if (weight < 0).any():
        raise ValueError(f"{name} must not be negative, but its least is {weight.min():g}")
    return weight


def largest_weight(name: str, weight: np.ndarray) -> float:
    if not weight.any():
        raise ValueError(f"{name} must have at least one non-zero weight, but all are zero")
    return float(weight.max())


def read_offset(name: str, values: Any, n_rows: int, width: int, loss: Loss) -> np.ndarray:
    if values is None:
        return np.zeros((n_rows, 1))
    offset = read_numbers(name, values)
    # One number added to every class would change nothing.
    shapes = [(n_rows, width)] + [(n_rows,)] * (loss.link != "softmax")
    if offset.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {expected}, got {offset.shape}")
    return np.broadcast_to(offset if offset.ndim == 2 else offset[:, None], (n_rows, width))


def _complete(name: str, values: Any) -> np.ndarray:
    if values is None:
        raise ValueError(f"the estimator requires {name} to be passed, but the target y is None")
    array = cells.as_array(values)
    if array.ndim == 0:
        raise ValueError(f"{name} must have a value for each row, got {values!r}")
    if not len(array) and not name.endswith("offset"):
        raise ValueError(f"{name} has 0 samples, and needs at least 1")
    match array.dtype.kind:
        case "f":
            bad = ~np.isfinite(array)
        case "m" | "M":
            bad = np.isnat(array)
        case "O":
            bad = np.frompyfunc(cells.is_gap, 1, 1)(array).astype(bool)
        case _:
            return array
    if bad.any():
        raise ValueError(
            f"{name} contains NaN, infinity or a missing value ({bad.sum()} in all, the first in "
            f"row {np.argwhere(bad)[0, 0]}). Drop or fill those rows."
        )
    return array
