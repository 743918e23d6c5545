"""What is to be learned, and so how any rows' y, weights and offsets are read."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import arguments, limits
from ..tables import targets
from ..tables.targets import Outcome, largest_weight, read_offset, read_weight
from ..training.loss import Loss
from ..training.losses import Binary, Multiclass, Multilabel, SquaredError
from ..training.target import Target


@dataclass(frozen=True)
class Task:
    loss: Loss
    classes: np.ndarray  # empty for a regressor
    row_shape: tuple[int, ...]  # of what `predict` gives for one row
    # Weights are divided by this, so that their sums cannot overflow.
    weight_unit: float
    class_weights: np.ndarray | None = None

    @classmethod
    def classification(cls, y: Any, weight: Any, class_weight: Any) -> Task:
        if targets.has_columns(y):
            n_rows, n_labels = targets.read_multilabel("y", y).shape
            limits.check("y", n_labels, "labels", limits.MAX_CLASSES)
            if class_weight is not None:
                raise ValueError(
                    "class_weight does not apply to a multi-label y: use sample_weight"
                )
            return cls(Multilabel(), np.arange(n_labels), (n_labels,), _weights(weight, n_rows)[1])
        y = targets.read_classes("y", y)
        classes = targets.distinct_classes(y)
        _check_classes(classes, len(y))
        weight, unit = _weights(weight, len(y))
        totals = np.bincount(targets.class_codes("y", y, classes), weight / unit)
        factors = _class_weights(class_weight, classes, totals)
        if (count := np.count_nonzero(totals * factors)) < 2:
            raise ValueError(f"y needs at least 2 classes of non-zero weight, got {count} class")
        return cls(Binary() if len(classes) == 2 else Multiclass(), classes, (), unit, factors)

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
        spread = float(SquaredError().fit(*rows)[2].max()) if self.loss.robust else 0.0
        return Target(*self.loss.fit(*rows), had_offset, spread)


def _weights(given: Any, n_rows: int) -> tuple[np.ndarray, float]:
    weight = read_weight("sample_weight", given, n_rows)
    return weight, largest_weight("sample_weight", weight)


def _check_classes(classes: np.ndarray, n_rows: int) -> None:
    most = min(targets.MAX_NUMBERED_CLASSES, n_rows // 5)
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
