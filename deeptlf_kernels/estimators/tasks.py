"""Classification and regression, for any family of networks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .fitting.task import Task
from .table_model import TableModel
from .tables.targets import read_classes, read_multilabel
from .training import losses


@dataclass(kw_only=True, eq=False, repr=False)
class Classifier(ClassifierMixin, TableModel):
    """Each prediction takes X as `fit` does, or Parquet, and an optional `offset`.

    Attributes
    ----------
    classes_ : array
        The classes, in the order of the columns of `predict_proba`. For a multi-label y, the
        numbers of its columns.
    """

    __metadata_request__predict_proba: ClassVar = {"offset": True}
    __metadata_request__decision_function: ClassVar = {"offset": True}

    class_weight: Mapping[Any, float] | str | None = None
    """A dict from class to weight, or "balanced"."""

    @property
    def classes_(self) -> np.ndarray:
        check_is_fitted(self)
        return self._fitted.classes

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, offset: Any = None
    ) -> Self:
        """Go on from the fitted or loaded model with new rows. Unfitted, it is `fit`.

        A call that fails or is interrupted leaves a fitted model as it was.

        Parameters
        ----------
        X, y, sample_weight, offset
            As for `fit`. Weights count only against the others of this call.
        classes : array, optional
            Every class, if the first call's y lacks some. No later call can add one.
        """
        fitted = classes is not None and hasattr(self, "classes_")
        if fitted and {*read_classes("classes", classes)} != {*self.classes_}:
            raise ValueError(
                f"classes must be those of the fit, {self.classes_}, got {classes!r}: only fit can "
                "change them"
            )
        return self._partial_fit(X, y, sample_weight, offset, classes)

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """The log-odds of the second of two classes, or else a logit for each class or label."""
        return self._each_row(X, offset, lambda m, _: m if m.shape[1] > 1 else m[:, 0])

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`; or each label's own probability."""
        return self._each_row(X, offset, lambda margin, _: self._fitted.target.prediction(margin))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The likeliest class of each row; or 0 or 1 for each row and label."""
        if self._multilabel():
            return self._each_row(X, offset, lambda margin, _: (margin > 0).astype(np.int64))
        return self.classes_[self._likeliest(X, offset)]

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The share of rows whose class, or whose whole set of labels, is predicted."""
        if all(isinstance(each, str | np.integer | np.bool_) for each in self.classes_):
            y = read_multilabel("y", y) if self._multilabel() else y
            return accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight)
        # scikit-learn's metrics refuse fractions, tuples and other objects as classes.
        position = {each: code for code, each in enumerate(self.classes_)}
        codes = [position.get(each, -1) for each in read_classes("y", y)]
        return accuracy_score(codes, self._likeliest(X, offset), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _multilabel(self) -> bool:
        check_is_fitted(self)
        return bool(self._fitted.row_shape)

    def _likeliest(self, X: Any, offset: Any) -> np.ndarray:
        check_is_fitted(self)
        probabilities = self._fitted.target.prediction
        return self._each_row(X, offset, lambda margin, _: probabilities(margin).argmax(1))

    def _task(self, y: Any, weight: Any, classes: Any = None) -> Task:
        return Task.classification(y, weight, self.class_weight, classes)


@dataclass(kw_only=True, eq=False, repr=False)
class Regressor(RegressorMixin, TableModel):
    """Each prediction takes X as `fit` does, or Parquet, and an optional `offset`."""

    loss: str | Callable[[Tensor, Tensor], Tensor] = "squared_error"
    """Or "absolute_error"; "quantile"; "gaussian", which also predicts a spread; with a log link,
    "poisson", "gamma" or "tweedie"; or a function `loss(prediction, y)` of two tensors in the
    shape and units of y, which returns a finite value for each row, whatever the prediction."""
    quantiles: float | Sequence[float] = (0.1, 0.5, 0.9)
    """The rising levels of `loss="quantile"`, each between 0 and 1."""
    tweedie_power: float = 1.5
    """The variance power of `loss="tweedie"`, 1 or more."""

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Go on from the fitted or loaded model with new rows. Unfitted, it is `fit`.

        A call that fails or is interrupted leaves a fitted model as it was.

        Parameters
        ----------
        X, y, sample_weight, offset
            As for `fit`. Weights count only against the others of this call.
        """
        return self._partial_fit(X, y, sample_weight, offset)

    def predict(self, X: Any, offset: Any = None, *, return_std: bool = False) -> Any:
        """The mean of y; its median under the absolute error.

        Under `loss="quantile"`, `[rows, quantiles]`, which never cross; `[rows]` for one number.

        With `return_std`, which needs `loss="gaussian"`, the pair of mean and standard deviation.
        """
        check_is_fitted(self)
        target, shape = self._fitted.target, (-1, *self._fitted.row_shape)
        if not return_std:
            return self._each_row(X, offset, lambda m, _: target.prediction(m)).reshape(shape)

        def both(mean: np.ndarray, output: np.ndarray) -> np.ndarray:
            return np.stack([mean, target.loss.std(output) * target.scale], axis=1)

        return tuple(part.reshape(shape) for part in self._each_row(X, offset, both).swapaxes(0, 1))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """R²; for quantiles, the mean share of the pinball loss that is explained, D²."""
        check_is_fitted(self)
        return self._fitted.target.loss.score(y, self.predict(X, offset), sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        kind = losses.LOSSES.get(str(self.loss), losses.OwnLoss)
        tags.target_tags.multi_output = kind.several_targets
        tags.target_tags.positive_only = kind.link == "log"
        return tags

    def _task(self, y: Any, weight: Any, classes: Any = None) -> Task:
        if self.loss != "quantile" and not np.array_equal(self.quantiles, Regressor.quantiles):
            warnings.warn("quantiles has no effect without loss='quantile'", stacklevel=3)
        parameters = {field.name: getattr(self, field.name) for field in fields(self)}
        return Task.regression(y, weight, losses.from_parameters(parameters))
