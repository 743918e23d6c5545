"""Targets, weights and offsets, read and checked."""

import numbers
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.utils import column_or_1d

from deeptlf_runtime.reading import columns, table

from . import cells

# Numbers of more distinct values are a quantity, not classes such as half stars.
MAX_NUMBERED_CLASSES = 32
# What a series has and a frame lacks: in pandas, Polars and Arrow.
_OF_A_SERIES = ("array", "to_physical", "is_valid")


class Outcome(NamedTuple):
    """What is known of each row besides X.

    `y` is `[rows, targets]`, with classes as codes. Where no `offset` was given it is one column of
    zeros, however many classes there are.
    """

    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray


def read_either(values: Any) -> tuple[np.ndarray, int]:
    """A y of no stated task: class codes and how many there are, or else numbers and 0.

    Text, a category dtype and a few distinct whole numbers are classes.
    """
    y = _complete("y", values)
    if y.ndim > 1 and y.shape[1:] != (1,):
        return read_regression("y", y), 0
    y = read_classes("y", y.reshape(-1))
    if str(getattr(values, "dtype", None)) != "category" and (sizes := _sizes(y)) is not None:
        levels = np.unique(y := sizes)
        if not 1 < len(levels) <= MAX_NUMBERED_CLASSES or (levels % 1).any():
            return y, 0
    classes = distinct_classes(y)
    return class_codes("y", y, classes), len(classes)


def _sizes(y: np.ndarray) -> np.ndarray | None:
    """Numbers, dates or durations as float64. None if there is anything else."""
    if y.dtype.kind in "biufmM":
        return cells.measure_array(y)[1]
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


def read_regression(name: str, values: Any) -> np.ndarray:
    y = read_numbers(name, values)
    if y.ndim > 2 or 0 in y.shape[1:]:
        raise ValueError(f"{name} must have shape [rows] or [rows, targets], got {y.shape}")
    return y


def has_columns(values: Any) -> bool:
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


def distinct_classes(y: np.ndarray) -> np.ndarray:
    if y.dtype != object:
        return np.unique(y)
    found = list(dict.fromkeys(y))
    try:
        found.sort()
    except TypeError:
        found.sort(key=lambda cell: (type(cell).__name__, str(cell)))
    return np.fromiter(found, dtype=object)


def class_codes(name: str, y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    found, rows = columns.from_numpy(name, y).distinct()
    position = {cell: code for code, cell in enumerate(classes)}
    if unseen := [cell for cell in found if cell not in position]:
        raise ValueError(f"{name} has the class {unseen[0]}, which the training rows lack")
    return np.array([position[cell] for cell in found], dtype=np.int64)[rows]


def read_groups(values: Any, n_rows: int) -> np.ndarray:
    """A number for each row's group, in order of appearance, whatever the container."""
    groups = _complete("groups", values)
    if groups.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"groups must have shape ({n_rows},), got {groups.shape}")
    numbers: dict[Any, int] = {}
    found = groups.reshape(-1).tolist()
    return np.array([numbers.setdefault(group, len(numbers)) for group in found], np.intp)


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


def read_offset(name: str, values: Any, n_rows: int, width: int, link: str) -> np.ndarray:
    """`[rows, width]`, or `[rows, 1]` if it is None or one number for all."""
    if values is None or np.ndim(values) == 0:
        return np.full((n_rows, 1), read_numbers(name, [0 if values is None else values])[0])
    offset = read_numbers(name, values)
    # One number added to every class would change nothing.
    shapes = [(n_rows, width)] + [(n_rows,)] * (link != "softmax")
    if offset.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {expected}, got {offset.shape}")
    return np.broadcast_to(offset if offset.ndim == 2 else offset[:, None], (n_rows, width))


def as_array(values: Any, name: str = "y") -> np.ndarray:
    """An array that keeps each cell's own type, with gaps as NaN, NaT or None."""
    if columns.library_of(values) and any(hasattr(type(values), a) for a in _OF_A_SERIES):
        return columns.read_column(name, values).to_array()
    array = table.as_array(values)
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), np.array(None), array.data)
    return array


def _complete(name: str, values: Any) -> np.ndarray:
    if values is None:
        raise ValueError(f"the estimator requires {name} to be passed, but the target y is None")
    array = as_array(values, name)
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
            bad = np.frompyfunc(columns.is_gap, 1, 1)(array).astype(bool)
        case _:
            return array
    if bad.any():
        raise ValueError(
            f"{name} contains NaN, infinity or a missing value ({bad.sum()} in all, the first in "
            f"row {np.argwhere(bad)[0, 0]}). Drop or fill those rows."
        )
    return array
