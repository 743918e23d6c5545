"""Classification and regression, for any family of networks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..tables import targets
from ..tables.targets import Task
from ..training.losses import REGRESSION_LOSSES, Loss, gaussian_std
from . import settings
from .table_model import TableModel


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, TableModel):
    class_weight: Mapping[Any, float] | str | None = None

    @property
    def classes_(self) -> np.ndarray:
        check_is_fitted(self)
        return self._fitted.classes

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

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose class is predicted."""
        if all(isinstance(label, str | np.integer | np.bool_) for label in self.classes_):
            return super().score(X, y, sample_weight)
        # scikit-learn's metrics refuse fractions, tuples and other objects as classes.
        position = {label: code for code, label in enumerate(self.classes_)}
        codes = [position.get(label, -1) for label in targets.read_classes("y", y)]
        likeliest = self.predict_proba(X).argmax(axis=1)
        return accuracy_score(codes, likeliest, sample_weight=sample_weight)

    def _task(self, y: Any, weight: Any) -> Task:
        labels = targets.read_classes("y", y)
        classes = targets.find_classes(labels)
        weight = targets.read_weight("sample_weight", weight, len(labels))
        unit = targets.largest_weight("sample_weight", weight)
        totals = np.bincount(targets.class_codes("y", labels, classes), weight / unit)
        factors = self._class_weights(classes, totals)
        if (count := np.count_nonzero(totals * factors)) < 2:
            raise ValueError(f"y needs at least 2 classes of non-zero weight, got {count} class")
        return Task(
            Loss("binary" if len(classes) == 2 else "multiclass"), classes, (), unit, factors
        )

    def _class_weights(self, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
        given = {} if self.class_weight is None else self.class_weight
        if isinstance(given, Mapping):
            known = set(classes)
            unknown = [label for label in given if label not in known]
            # A fold may lack a rare class, so a stray key is an error only if a class has no key.
            if unknown and not known <= given.keys():
                raise ValueError(f"class_weight has the key {unknown[0]!r}, which is not a class")
            return np.array([settings.real("class_weight", given.get(c, 1), 0) for c in classes])
        if isinstance(given, str) and given == "balanced":
            return 1 / np.where(totals > 0, totals, 1)
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, got {given!r}")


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
        shape = (len(margin), *self._fitted.row_shape)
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

    def _task(self, y: Any, weight: Any) -> Task:
        name = settings.choice("loss", self.loss, REGRESSION_LOSSES)
        power = {"poisson": 1.0, "gamma": 2.0}.get(name, 0.0)
        if name == "tweedie":
            power = settings.real("tweedie_power", self.tweedie_power, 1)
        loss = Loss(name, power)
        values = targets.read_regression("y", y, loss)
        weight = targets.read_weight("sample_weight", weight, len(values))
        return Task(
            loss, np.empty(0), values.shape[1:], targets.largest_weight("sample_weight", weight)
        )
