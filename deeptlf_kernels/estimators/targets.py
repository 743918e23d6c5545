"""Targets, weights and offsets: checked, and scaled for a float32 network and back."""

from __future__ import annotations

import numbers
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp
from sklearn.utils import column_or_1d

from ..training.losses import Loss
from . import cells, limits

# More distinct fractions than this are a regression target, not labels such as half stars.
_MAX_FRACTIONAL_CLASSES = 32


class Outcome(NamedTuple):
    """What is known of each row besides X. `y` is `[rows, targets]`, with classes as codes."""

    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True)
class Task:
    """What is to be learned, and so how any rows' y, weights and offsets are read."""

    loss: Loss
    # The classes of a classifier; for a regressor, the shape of one row's target.
    labels: np.ndarray
    # Weights are divided by this, so that their sums cannot overflow.
    weight_unit: float
    class_weights: np.ndarray | None = None

    def read(self, y: Any, weight: Any, offset: Any, prefix: str = "") -> Outcome:
        """`prefix` is "eval_" for the arguments that go with an `eval_set`."""
        name = "eval_set's y" if prefix else "y"
        if self.loss.classifies:
            y = class_codes(name, read_labels(name, y), self.labels)
            width = 1 if self.loss.link == "logit" else len(self.labels)
        else:
            y, width = read_regression(name, y, self.loss), int(self.labels.prod())
            if np.prod(y.shape[1:]) != width:
                raise ValueError(f"{name} has shape {y.shape}, but y has {width} target(s)")
        weight = read_weight(f"{prefix}sample_weight", weight, len(y)) / self.weight_unit
        if self.class_weights is not None:
            weight = weight * self.class_weights[y]
        offset = read_offset(f"{prefix}offset", offset, len(y), width, self.loss)
        return Outcome(y.reshape(len(y), -1), weight, offset)


@dataclass(frozen=True)
class Target:
    """How a network's output stands for the target.

    The margin is `center + output + offset`, with the output times `scale` under the identity
    link. The network trains on the target over `scale`.
    """

    loss: Loss
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, loss: Loss, outcome: Outcome) -> Target:
        y, weight, offset = (array[outcome.weight > 0] for array in outcome)
        share = weight / weight.sum()
        if loss.link == "identity":
            return cls(loss, *_location(y - offset, share, robust=loss.name == "absolute_error"))
        if loss.link == "log":
            mean = share @ y
            if not mean.all():
                raise ValueError(f"loss={loss.name!r} needs a y that is not all zero")
            return cls(loss, np.log(mean) - logsumexp(offset, 0, share[:, None]), mean)
        prior = np.bincount(y[:, 0].astype(int), share, minlength=offset.shape[1])
        prior = np.log(np.maximum(prior, 1e-12))
        center = prior[1:] - prior[0] if loss.link == "logit" else prior
        return cls(loss, center - share @ offset, np.ones(1))

    @property
    def n_outputs(self) -> int:
        return len(self.center) * (2 if self.loss.name == "gaussian" else 1)

    def scaled(self, outcome: Outcome, unit: float | None = None) -> Outcome:
        """The outcome for the network, in float32, with weights over `unit` or their mean."""
        y, weight, offset = outcome
        if self.loss.link == "identity":
            y, offset = y - offset - self.center, np.zeros_like(offset)
        else:
            offset = offset + self.center - np.log(self.scale)
        weight = weight / (unit or weight[weight > 0].mean())
        with np.errstate(over="ignore"):  # a row of no weight may hold anything
            return Outcome(*(a.astype(np.float32) for a in (y / self.scale, weight, offset)))

    def margin(self, output: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
        scale = self.scale if self.loss.link == "identity" else 1.0
        return self.center + scale * output[:, : len(self.center)] + offset


def _location(y: np.ndarray, share: np.ndarray, robust: bool) -> tuple[np.ndarray, np.ndarray]:
    center = np.median(y, axis=0) if robust else share @ y
    distance = np.abs(y - center)
    # Squaring would overflow, or vanish, without this unit.
    unit = np.maximum(distance.max(axis=0), 1e-300)
    scale = unit * np.sqrt(share @ (distance / unit) ** 2)
    if robust:
        typical = 1.5 * np.median(distance, axis=0)
        scale = np.where(typical > 0, typical, scale)
    return center, np.where(scale > 0, scale, 1e-9)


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
    if loss.link == "log" and (y <= 0 if loss.power >= 2 else y < 0).any():
        need = "positive" if loss.power >= 2 else "non-negative"
        raise ValueError(f"loss={loss.name!r} needs a {need} {name}, but its least is {y.min():g}")
    return y


def read_labels(name: str, values: Any) -> np.ndarray:
    labels = _complete(name, values)
    if labels.ndim > 1:
        labels = column_or_1d(labels, warn=True)
    if labels.dtype.kind == "T":  # NumPy's own strings have no name to be saved under
        return labels.astype(object)
    if labels.dtype == object:
        kinds = {type(label) for label in labels}
        if all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds):
            return _complete(name, np.array(labels.tolist()))
    return labels


def find_classes(labels: np.ndarray) -> np.ndarray:
    if labels.dtype != object:
        classes = np.unique(labels)
    else:
        found = list(dict.fromkeys(labels))
        try:
            found.sort()
        except TypeError:
            found.sort(key=lambda label: (type(label).__name__, str(label)))
        classes = np.fromiter(found, dtype=object)
    most = min(_MAX_FRACTIONAL_CLASSES, len(labels) // 5)
    if classes.dtype.kind == "f" and (classes % 1).any() and len(classes) > most:
        raise ValueError(
            f"Unknown label type: continuous. y has {len(classes)} distinct values with fractions; "
            "use a regressor"
        )
    advice = "If it holds quantities, use a regressor."
    limits.check("y", len(classes), "classes", limits.MAX_CLASSES, advice)
    if len(classes) > max(len(labels) / 2, 20):
        warnings.warn(f"y has {len(classes)} classes in {len(labels)} rows. {advice}", stacklevel=2)
    return classes


def class_codes(name: str, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    found, rows = cells.distinct(cells.RawColumn(name, labels))
    position = {label: code for code, label in enumerate(classes)}
    if unseen := [label for label in found if label not in position]:
        raise ValueError(f"{name} has the class {unseen[0]}, which the training rows lack")
    return np.array([position[label] for label in found], dtype=np.int64)[rows]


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
        return np.zeros((n_rows, width))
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
