"""DeepTLF estimators: a booster, then its splits as bits, then a network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..forest import Forest
from . import arguments
from .docstrings import documented
from .fitting import ensembles, priors
from .fitting.booster import Grown
from .fitting.cloning import AroundEnsemble
from .fitting.committee import Lineup
from .fitting.design import Design, FitOptions
from .fitting.families import DeepTLF, Growth
from .fitting.interrupts import safe_interrupts
from .fitting.task import Task
from .networks.deeptlf import Bits, DeepTLFArchitecture
from .streaming import StreamingModel
from .tables.readers import Reader, matrix
from .tables.targets import Outcome
from .tasks import Classifier, Regressor


@dataclass(kw_only=True, eq=False, repr=False)
class DeepTLFModel(AroundEnsemble, StreamingModel):
    """What the two DeepTLF estimators share.

    Attributes
    ----------
    forest_ : Forest
        The forest whose bits the first network reads from `to_tensor(X)`, on the model's device.
        The others read the same one if `estimator` was given, and otherwise each has its own.
    """

    estimator: Any = field(default=None, kw_only=False)
    """Any supported tree ensemble, of which a clone is fitted; or a `FrozenEstimator`, a booster or
    a `Forest`, taken as it is. By default each network grows its own XGBoost forest."""
    n_trees: int = 200
    """Trees of the default forest; 0 gives a plain MLP."""
    depth: int = 5
    """Their depth."""
    unique: bool = True
    """One bit for each distinct test."""
    normalize: bool = True
    """Centre the bits, and scale them by their gain. With `unique`, the default forest also loses
    the weaker half of its tests, down to 256."""
    use_columns: bool = True
    """The first layer also reads the normalised columns."""
    hidden_sizes: Sequence[int] = (128, 128)
    """Widths of the hidden layers."""
    activation: str = "relu"
    """Or "swish"."""
    dropout: float = 0.1
    """The share of the first two layers' units that a training step drops."""
    learning_rate: float = 3e-3
    weight_decay: float = 0.05

    @property
    def forest_(self) -> Forest:
        check_is_fitted(self)
        network: Any = self.module_.members[0]
        return getattr(network, "network", network).bits.forest.get()

    def _design(
        self, X: Any, task: Task, outcome: Outcome, options: FitOptions, rng: np.random.Generator
    ) -> tuple[Design, Tensor, Lineup]:
        architecture = DeepTLFArchitecture(
            self.hidden_sizes, self.activation, self.dropout, options.embedding_size
        )
        growth = Growth(
            arguments.whole("n_trees", self.n_trees, 0),
            arguments.whole("depth", self.depth, 1),
            arguments.flag("unique", self.unique),
            arguments.flag("normalize", self.normalize),
        )
        use_columns = arguments.flag("use_columns", self.use_columns)
        frozen = self.estimator is not None and ensembles.is_frozen(self.estimator)
        reader, x, forest = (
            self._read_frozen(X, outcome) if frozen else self._read_and_fit(X, task, outcome, rng)
        )
        trees: Growth | Bits = growth if growth.n_trees else Bits.none()
        if forest is not None:
            trees = priors.bits(Grown(forest), x, growth.unique, growth.normalize)
        family = DeepTLF(architecture, options.recipe, trees)
        design = Design.fit(reader, x, task, outcome, options, use_columns)
        return design, x, Lineup([family], frozen=forest if frozen else None)

    def _read_frozen(self, X: Any, outcome: Outcome) -> tuple[Reader, Tensor, Forest]:
        if self.categorical_features is not None:
            raise ValueError("a frozen ensemble has its own categories: omit categorical_features")
        forest, source = ensembles.read_frozen(self.estimator, X)
        return source, matrix(source, X, type(self).__name__, outcome), forest

    def _read_and_fit(
        self, X: Any, task: Task, outcome: Outcome, rng: np.random.Generator
    ) -> tuple[Reader, Tensor, Forest | None]:
        """The table, and the forest of a clone of `estimator`, if there is one."""
        if self.estimator is None:
            return *self._read_table(X, outcome), None
        # An estimator's own settings may have an entry for each column of X, and no more.
        missing = ensembles.missing_of(self.estimator)
        schema, x = self._read_table(X, outcome, calendar=False, missing=missing)
        seed = int(rng.integers(2**31))
        with safe_interrupts():
            forest = ensembles.fit_clone(self.estimator, x.numpy(), task, outcome, seed)
        return schema, x, forest


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class DeepTLFClassifier(DeepTLFModel, Classifier):
    """A network on the splits of a tree ensemble, fitted to a raw table, for two or more classes.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from deeptlf_kernels import DeepTLFClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> model = DeepTLFClassifier(n_networks=1, max_epochs=5).fit(X, y)
    >>> model.predict_proba(X).shape
    (178, 3)
    """


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class DeepTLFRegressor(DeepTLFModel, Regressor):
    """A network on the splits of a tree ensemble, fitted to a raw table, for one or more targets.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from deeptlf_kernels import DeepTLFRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = DeepTLFRegressor(n_networks=1, max_epochs=5).fit(X, y)
    >>> model.predict(X).shape
    (442,)
    """
