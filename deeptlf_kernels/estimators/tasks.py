"""Classification and regression, for any family of networks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..training.losses import REGRESSION_LOSSES, Loss, gaussian_std
from . import settings, targets
from .base import TableModel
from .targets import Outcome


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, TableModel):
    class_weight: Mapping[Any, float] | str | None = None

    @property
    def classes_(self) -> np.ndarray:
        check_is_fitted(self)
        return self._fitted.labels

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """The log-odds of the second of two classes, or else the logits, `[rows, classes]`."""
        margin, _ = self._outputs(X, offset)
        return margin[:, 0] if margin.shape[1] == 1 else margin

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`."""
        margin = self.decision_function(X, offset)
        return expit(np.outer(margin, [-1, 1])) if margin.ndim == 1 else softmax(margin, axis=1)

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X, offset).argmax(axis=1)
        return self.classes_[likeliest]

    def _read_training(self, y: Any, weight: Any, offset: Any) -> tuple[Loss, np.ndarray, Outcome]:
        labels = targets.read_labels("y", y)
        classes = targets.find_classes(labels)
        loss = Loss("binary" if len(classes) == 2 else "multiclass")
        outcome = _class_outcome("", labels, weight, offset, loss, classes)
        outcome = self._weighted(outcome, classes)
        if (count := len(np.unique(outcome.y[outcome.weight > 0]))) < 2:
            raise ValueError(f"y needs at least 2 classes of non-zero weight, got {count} class")
        return loss, classes, outcome

    def _read_eval(
        self, y: Any, weight: Any, offset: Any, loss: Loss, labels: np.ndarray
    ) -> Outcome:
        values = targets.read_labels("eval_set's y", y)
        return self._weighted(_class_outcome("eval_", values, weight, offset, loss, labels), labels)

    def _weighted(self, outcome: Outcome, classes: np.ndarray) -> Outcome:
        codes = outcome.y[:, 0]
        if self.class_weight is None:
            return outcome
        if isinstance(self.class_weight, Mapping):
            given, known = self.class_weight, set(classes)
            unknown = [label for label in given if label not in known]
            # A fold may lack a rare class, so a stray key is an error only if a class has no key.
            if unknown and not known <= given.keys():
                raise ValueError(f"class_weight has the key {unknown[0]!r}, which is not a class")
            factor = np.array([settings.real("class_weight", given.get(c, 1), 0) for c in classes])
        elif self.class_weight == "balanced":
            total = np.bincount(codes, outcome.weight, minlength=len(classes))
            factor = 1 / np.where(total > 0, total, 1)
        else:
            raise ValueError(
                f"class_weight must be None, 'balanced' or a dict, got {self.class_weight!r}"
            )
        return outcome._replace(weight=outcome.weight * factor[codes])


@dataclass(kw_only=True, eq=False, repr=False)
class Regressor(RegressorMixin, TableModel):
    loss: str = "squared_error"
    tweedie_power: float = 1.5

    def predict(self, X: Any, offset: Any = None, *, return_std: bool = False) -> Any:
        """The mean of y; its median under the absolute error.

        With `return_std`, which needs `loss="gaussian"`, the pair of mean and standard deviation.
        """
        margin, output = self._outputs(X, offset)
        target = self._fitted.target
        shape = (len(margin), *self._fitted.labels)
        mean = (np.exp(margin) if target.loss.link == "log" else margin).reshape(shape)
        if not return_std:
            return mean
        if target.loss.name != "gaussian":
            raise ValueError(f"return_std needs loss='gaussian', not {target.loss.name!r}")
        std = gaussian_std(torch.from_numpy(output[:, margin.shape[1] :])).numpy()
        return mean, (std * target.scale).reshape(shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def _read_training(self, y: Any, weight: Any, offset: Any) -> tuple[Loss, np.ndarray, Outcome]:
        name = settings.choice("loss", self.loss, REGRESSION_LOSSES)
        power = {"poisson": 1.0, "gamma": 2.0}.get(name, 0.0)
        if name == "tweedie":
            power = settings.real("tweedie_power", self.tweedie_power, 1)
        loss = Loss(name, power)
        values = targets.read_regression("y", y, loss)
        shape = np.array(values.shape[1:], dtype=np.int64)
        return loss, shape, _outcome("", values, weight, offset, loss, int(shape.prod()))

    def _read_eval(
        self, y: Any, weight: Any, offset: Any, loss: Loss, labels: np.ndarray
    ) -> Outcome:
        values, width = targets.read_regression("eval_set's y", y, loss), int(labels.prod())
        if np.prod(values.shape[1:]) != width:
            raise ValueError(f"eval_set's y has shape {values.shape}, but y has {width} target(s)")
        return _outcome("eval_", values, weight, offset, loss, width)


def _class_outcome(
    prefix: str, labels: np.ndarray, weight: Any, offset: Any, loss: Loss, classes: np.ndarray
) -> Outcome:
    codes = targets.class_codes("eval_set's y" if prefix else "y", labels, classes)
    return _outcome(prefix, codes, weight, offset, loss, 1 if len(classes) == 2 else len(classes))


def _outcome(
    prefix: str, y: np.ndarray, weight: Any, offset: Any, loss: Loss, width: int
) -> Outcome:
    if not len(y):
        raise ValueError(f"{'eval_set' if prefix else 'y'} has 0 samples, and needs at least 1")
    return Outcome(
        y.reshape(len(y), -1),
        targets.read_weight(f"{prefix}sample_weight", weight, len(y)),
        targets.read_offset(f"{prefix}offset", offset, len(y), width, loss),
    )
