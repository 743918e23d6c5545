"""DeepTLF estimators: a booster, then its splits as bits, then a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sklearn.utils.validation import check_is_fitted

from ..forest import Forest
from . import arguments
from .docstrings import documented
from .fitting.cloning import AroundEnsemble
from .fitting.ensembles import GivenEnsemble
from .fitting.families import DeepTLF, Family
from .fitting.folds import Growth
from .fitting.options import FitOptions
from .fitting.task import Task
from .networks.deeptlf import DeepTLFArchitecture
from .streaming import StreamingModel
from .tasks import Classifier, Regressor


@dataclass(kw_only=True, eq=False, repr=False)
class DeepTLFModel(AroundEnsemble, StreamingModel):
    """What the two DeepTLF estimators share.

    Attributes
    ----------
    forest_ : Forest
        The forest whose bits the first network reads from `to_tensor(X)`, on the model's device.
        The others read the same one if `estimator` is frozen, and otherwise each has its own.
    """

    estimator: Any = field(default=None, kw_only=False)
    """Any supported tree ensemble, of which a clone is fitted on each network's training rows; or a
    `FrozenEstimator`, a booster or a `Forest`, taken as it is. By default each network grows its
    own XGBoost forest."""
    categories: Mapping[Any, Sequence[Any]] | None = None
    """`{column: labels}` in training order, where a frozen ensemble does not settle them."""
    new_rows: bool = False
    """Whether a frozen CatBoost was fitted on none of the rows that `fit` is given. Only then are
    its statistics of the target, and the nodes that test them, used."""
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
        network: Any = self._fitted.module.members[0]
        return getattr(network, "network", network).bits.forest.get()

    def _options(self, *given: Any) -> FitOptions:
        if isinstance(self.estimator, str):
            raise ValueError(
                f"estimator must be a tree ensemble, got the text {self.estimator!r}. A loaded "
                "model keeps only the name of its ensemble: to fit it again, call "
                "set_params(estimator=...)."
            )
        unique, normalize, new_rows, use_columns = (
            arguments.flag(name, getattr(self, name))
            for name in ("unique", "normalize", "new_rows", "use_columns")
        )
        ensemble = None
        if self.estimator is not None:
            ensemble = GivenEnsemble(self.estimator, unique, normalize, self.categories, new_rows)
        frozen = ensemble and ensemble.frozen
        if frozen and self.categorical_features is not None:
            raise ValueError("a frozen ensemble has its own categories: omit categorical_features")
        # The user's ensemble reads no words, so only the network's own columns can.
        wordless = frozen or (ensemble and not use_columns)
        if wordless and arguments.listed(self.text_features):
            raise ValueError(
                "no words are read with a frozen estimator, or with any estimator and "
                "use_columns=False: omit text_features"
            )
        if not frozen and self.categories is not None:
            raise ValueError("categories is for a frozen ensemble: use categorical_features")
        options = super()._options(*given)._replace(ensemble=ensemble, use_columns=use_columns)
        return options._replace(text_features=[]) if wordless else options

    def _families(self, options: FitOptions, task: Task) -> list[Family]:
        architecture = DeepTLFArchitecture(
            self.hidden_sizes, self.activation, self.dropout, options.embedding_size
        )
        n_trees = arguments.whole("n_trees", self.n_trees, 0)
        growth = Growth(
            n_trees, arguments.whole("depth", self.depth, 1), self.unique, self.normalize
        )
        grows = n_trees and not options.ensemble
        return [DeepTLF(architecture, options.recipe, growth if grows else None)]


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
