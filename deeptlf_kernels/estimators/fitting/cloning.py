"""scikit-learn's `clone`, which refuses a CatBoost model if any of its parameters is a list."""

import copy
import inspect
from typing import Any, Self

from sklearn.base import BaseEstimator, clone


def unfitted(estimator: Any) -> Any:
    """A clone of an estimator, or a copy of anything else."""
    if type(estimator).__module__.partition(".")[0] == "catboost":
        kind, params = type(estimator), copy.deepcopy(estimator.get_params())
        return kind(params) if "params" in inspect.signature(kind).parameters else kind(**params)
    return clone(estimator, safe=False)


class AroundEnsemble:
    """For a scikit-learn estimator whose `estimator` may be any library's."""

    estimator: Any

    def __sklearn_clone__(self) -> Self:
        shell = object.__new__(type(self))
        vars(shell).update(vars(self), estimator=None)
        twin: Self = BaseEstimator.__sklearn_clone__(shell)
        twin.estimator = unfitted(self.estimator)
        return twin
