"""Hybrid estimators: boosters and networks on each fold, weighted out of fold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sklearn.utils.validation import check_is_fitted

from . import arguments
from .docstrings import documented
from .fitting.families import Family, hybrid_families
from .fitting.options import FitOptions
from .fitting.task import Task
from .table_model import TableModel
from .tasks import Classifier, Regressor

FAMILIES = ("booster", "deeptlf", "mlp", "neurotree")


@dataclass(kw_only=True, eq=False, repr=False)
class HybridModel(TableModel):
    """What the two Hybrid estimators share.

    Attributes
    ----------
    weights_ : dict
        The weight of each family that was kept, on the link scale. Their sum need not be 1.
    """

    _ROW_VISITS = 500_000

    members: Sequence[str] = FAMILIES
    """The families to try. One that adds nothing to the others trains on no further folds."""
    combinations: bool = True
    """Look for crosses of labels and for arithmetic on two numbers, and add those that help."""
    learning_rate: float = 3e-3
    weight_decay: float = 0.05

    @property
    def weights_(self) -> dict[str, float]:
        check_is_fitted(self)
        return {name: w for name, w in self._fitted.family_weights.items() if name in FAMILIES}

    def _options(self, *given: Any) -> FitOptions:
        combinations = arguments.flag("combinations", self.combinations)
        return super()._options(*given)._replace(blended=True, combinations=combinations)

    def _families(self, options: FitOptions, task: Task) -> list[Family]:
        if not isinstance(self.members, list | tuple) or not self.members:
            raise ValueError(f"members must be a tuple of some of {FAMILIES}, got {self.members!r}")
        for name in self.members:
            arguments.choice("each of members", name, FAMILIES)
        families = hybrid_families(options.recipe, options.embedding_size, task.width)
        return [f for f in families if f.architecture.family in self.members]


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class HybridClassifier(HybridModel, Classifier):
    """The library's most accurate model of a raw table, for two or more classes.

    Boosters and three kinds of network are trained on each fold, and weighted by their
    predictions for the rows that they never saw.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from deeptlf_kernels import HybridClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> model = HybridClassifier(n_networks=1, max_epochs=5).fit(X, y)
    >>> model.predict_proba(X).shape
    (178, 3)
    """


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class HybridRegressor(HybridModel, Regressor):
    """The library's most accurate model of a raw table, for one or more targets.

    Boosters and three kinds of network are trained on each fold, and weighted by their
    predictions for the rows that they never saw.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from deeptlf_kernels import HybridRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = HybridRegressor(n_networks=1, max_epochs=5).fit(X, y)
    >>> model.predict(X).shape
    (442,)
    """
