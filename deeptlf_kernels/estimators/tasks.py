"""Classification and regression, for any family of networks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .. import arguments
from ..tables.targets import Task, read_classes
from ..training.losses import REGRESSION_LOSSES, Loss, gaussian_std
from .table_model import TableModel


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, TableModel):
    """Each prediction takes X as `fit` does, or Parquet, and an optional `offset`.

    Attributes
    ----------
    classes_ : array
        The classes, in the order of the columns of `predict_proba`.
    """

    class_weight: Mapping[Any, float] | str | None = None
    """A dict from class to weight, or "balanced"."""

    @property
    def classes_(self) -> np.ndarray:
        check_is_fitted(self)
        return self._fitted.classes

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """The log-odds of the second of two classes, or else the logits, `[rows, classes]`."""
        return self._each_row(X, offset, lambda margin, _: margin.squeeze(1))

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`."""
        return self._each_row(X, offset, lambda margin, _: self._fitted.target.prediction(margin))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest class of each row."""
        return self.classes_[self._likeliest(X, offset)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose class is predicted."""
        if all(isinstance(each, str | np.integer | np.bool_) for each in self.classes_):
            return super().score(X, y, sample_weight)
        # scikit-learn's metrics refuse fractions, tuples and other objects as classes.
        position = {each: code for code, each in enumerate(self.classes_)}
        codes = [position.get(each, -1) for each in read_classes("y", y)]
        return accuracy_score(codes, self._likeliest(X, None), sample_weight=sample_weight)

    def _likeliest(self, X: Any, offset: Any) -> np.ndarray:
        check_is_fitted(self)
        probabilities = self._fitted.target.prediction
        return self._each_row(X, offset, lambda margin, _: probabilities(margin).argmax(1))

    def _task(self, y: Any, weight: Any) -> Task:
        return Task.classification(y, weight, self.class_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class Regressor(RegressorMixin, TableModel):
    """Each prediction takes X as `fit` does, or Parquet, and an optional `offset`."""

    loss: str = "squared_error"
    """Or "absolute_error"; "gaussian", which also predicts a spread; or, with a log link,
    "poisson", "gamma" or "tweedie"."""
    tweedie_power: float = 1.5
    """The variance power of `loss="tweedie"`, 1 or more."""

    def predict(self, X: Any, offset: Any = None, *, return_std: bool = False) -> Any:
        """The mean of y; its median under the absolute error.

        With `return_std`, which needs `loss="gaussian"`, the pair of mean and standard deviation.
        """
        check_is_fitted(self)
        target, shape = self._fitted.target, (-1, *self._fitted.row_shape)
        if not return_std:
            return self._each_row(X, offset, lambda m, _: target.prediction(m)).reshape(shape)
        if target.loss.name != "gaussian":
            raise ValueError(f"return_std needs loss='gaussian', not {target.loss.name!r}")

        def both(mean: Tensor, output: Tensor) -> Tensor:
            std = gaussian_std(output[:, mean.shape[1] :]) * output.new_tensor(target.scale)
            return torch.stack([mean, std], dim=1)

        return tuple(part.reshape(shape) for part in self._each_row(X, offset, both).swapaxes(0, 1))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def _task(self, y: Any, weight: Any) -> Task:
        name = arguments.choice("loss", self.loss, REGRESSION_LOSSES)
        power = {"poisson": 1.0, "gamma": 2.0}.get(name, 0.0)
        if name == "tweedie":
            power = arguments.real("tweedie_power", self.tweedie_power, 1)
        return Task.regression(y, weight, Loss(name, power))
