"""What is to be learned, and so how any rows' y, weights and offsets are read."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import arguments, limits
from ..tables import targets
from ..tables.targets import Outcome, largest_weight, read_offset, read_weight
from ..training.loss import Loss
from ..training.losses import Binary, Multiclass, Multilabel, OwnLoss, SquaredError
from ..training.target import Target

# Log-odds past these are those of a class that no row has.
_ABSENT = 20


@dataclass(frozen=True)
class Task:
    loss: Loss
    classes: np.ndarray  # empty for a regressor
    row_shape: tuple[int, ...]  # of what `predict` gives for one row
    # Weights are divided by this, so that their sums cannot overflow.
    weight_unit: float
    class_weights: np.ndarray | None = None
    declared: bool = False  # whether the classes were given, so that later rows may bring others

    @classmethod
    def classification(cls, y: Any, weight: Any, class_weight: Any, given: Any = None) -> Task:
        """With the classes `given`, y need not have them all."""
        if targets.has_columns(y):
            n_rows, n_labels = targets.read_multilabel("y", y).shape
            limits.check("y", n_labels, "labels", limits.MAX_CLASSES)
            if class_weight is not None:
                raise ValueError(
                    "class_weight does not apply to a multi-label y: use sample_weight"
                )
            return cls(Multilabel(), np.arange(n_labels), (n_labels,), _weights(weight, n_rows)[1])
        y = targets.read_classes("y", y)
        known = y if given is None else targets.read_classes("classes", given)
        classes = targets.distinct_classes(known)
        _check_classes(classes, len(y) if given is None else math.inf)
        weight, unit = _weights(weight, len(y))
        try:
            totals = np.bincount(targets.class_codes("y", y, classes), weight / unit, len(classes))
        except ValueError as error:
            advice = "Call fit again, or name every class in the first partial_fit's classes."
            raise ValueError(f"{error}. {advice}") from None
        factors = _class_weights(class_weight, classes, totals)
        if (count := np.count_nonzero(totals * factors if given is None else factors)) < 2:
            raise ValueError(f"y needs at least 2 classes of non-zero weight, got {count} class")
        loss = Binary() if len(classes) == 2 else Multiclass()
        return cls(loss, classes, (), unit, factors, given is not None)

    @classmethod
    def regression(cls, y: Any, weight: Any, loss: Loss) -> Task:
        y = loss.read("y", y, np.empty(0))
        return cls(loss, np.empty(0), loss.row_shape(y.shape[1:]), _weights(weight, len(y))[1])

    @property
    def width(self) -> int:
        """The columns of a margin."""
        return self.loss.width(self.classes, self.row_shape)

    def read(self, y: Any, weight: Any, offset: Any, prefix: str = "") -> Outcome:
        """`prefix` is "eval_" for the arguments that go with an `eval_set`."""
        name = "eval_set's y" if prefix else "y"
        y = self.loss.read(name, y, self.classes)
        if np.prod(y.shape[1:]) != np.prod(self.row_shape):
            what = "labels" if self.loss.classifies else "target(s)"
            raise ValueError(f"{name} has shape {y.shape}, but y has {self.width} {what}")
        weight = read_weight(f"{prefix}sample_weight", weight, len(y)) / self.weight_unit
        if self.class_weights is not None:
            weight = weight * self.class_weights[y]
        offset = read_offset(f"{prefix}offset", offset, len(y), self.width, self.loss.link)
        return Outcome(y.reshape(len(y), -1), weight, offset)

    def target(self, outcome: Outcome, had_offset: bool) -> Target:
        y, weight, offset = (array[outcome.weight > 0] for array in outcome)
        shape = self.classes.shape if self.loss.classifies else self.row_shape
        rows = y, weight / weight.sum(), offset, shape
        loss, center, scale = self.loss.fit(*rows)
        if self.declared:  # so that a class without rows is unlikely, but not out of reach
            center = np.where(abs(center) > _ABSENT, np.sign(center) * np.log(2 * len(y)), center)
        spread, plain = 0.0, (y, rows[1], offset * (loss.link == "identity"), shape)
        if loss.robust or loss.link == "log":
            spread = float(SquaredError().fit(*plain)[2].max())
        return Target(loss, center, scale, had_offset, spread, self.class_weights)

    def continued(self, fitted: Any, y: Any, weight: Any, balanced: bool) -> Task:
        """This task of new rows as that of a `fitted` model, with weights whose mean is about 1."""
        loss, factors = fitted.target.loss, self.class_weights
        if isinstance(loss, OwnLoss) and isinstance(self.loss, OwnLoss):
            loss = self.loss.resumed(fitted, loss.read("y", y, self.classes))
        elif loss.to_json() != self.loss.to_json():
            raise ValueError(
                f"the model was fitted with the loss {loss.to_json()}, but y and its parameters "
                f"now ask for {self.loss.to_json()}: go back to those of the fit, or call fit"
            )
        if factors is not None:
            # A few new rows say little of how rare a class is.
            known = fitted.target.class_weights if balanced else None
            factors = factors / factors.mean() if known is None else known / known.mean()
        given = np.ones(1) if weight is None else targets.read_numbers("sample_weight", weight)
        unit = self.weight_unit * np.mean(given[given > 0] / self.weight_unit)
        return Task(loss, fitted.classes, fitted.row_shape, unit, factors)


def _weights(given: Any, n_rows: int) -> tuple[np.ndarray, float]:
    weight = read_weight("sample_weight", given, n_rows)
    return weight, largest_weight("sample_weight", weight)


def _check_classes(classes: np.ndarray, n_rows: float) -> None:
    most = min(targets.MAX_NUMBERED_CLASSES, n_rows / 5)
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
        return 1 / np.where(totals > 0, totals, totals.max())
    raise ValueError(f"class_weight must be None, 'balanced' or a dict, got {given!r}")
