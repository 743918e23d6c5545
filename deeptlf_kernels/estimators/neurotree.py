"""NeuroTree estimators: normalised columns and embeddings, then soft trees."""

from __future__ import annotations

from dataclasses import dataclass

from .docstrings import documented
from .fitting.families import Family, NeuroTree
from .fitting.options import FitOptions
from .fitting.task import Task
from .networks.neurotree import NeuroTreeArchitecture
from .streaming import StreamingModel
from .tasks import Classifier, Regressor


@dataclass(kw_only=True, eq=False, repr=False)
class NeuroTreeModel(StreamingModel):
    """What the two NeuroTree estimators share."""

    _ROW_VISITS = 400_000

    n_trees: int = 128
    """Trees in a layer. After `fit`, a network keeps fewer where those predict as well."""
    depth: int = 4
    """Their depth, 1 to 10."""
    oblivious: bool = False
    """One gate for each level of a tree."""
    n_layers: int = 1
    """More than one are stacked, with skip connections and a dense head."""
    hidden_size: int = 16
    """The width between stacked layers."""
    gate_activation: str = "tanh"
    """Applied to the gates' weights. Or "identity" or "hardtanh"."""
    learning_rate: float = 0.02
    weight_decay: float = 0.1

    def _families(self, options: FitOptions, task: Task) -> list[Family]:
        architecture = NeuroTreeArchitecture(
            n_trees=self.n_trees,
            depth=self.depth,
            oblivious=self.oblivious,
            n_layers=self.n_layers,
            hidden_size=self.hidden_size,
            gate_activation=self.gate_activation,
            embedding_size=options.embedding_size,
        )
        return [NeuroTree(architecture, options.recipe)]


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class NeuroTreeClassifier(NeuroTreeModel, Classifier):
    """Soft decision trees, trained by gradient descent on a raw table, for two or more classes.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from deeptlf_kernels import NeuroTreeClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> model = NeuroTreeClassifier(n_networks=1, max_epochs=5).fit(X, y)
    >>> model.predict_proba(X).shape
    (178, 3)
    """


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class NeuroTreeRegressor(NeuroTreeModel, Regressor):
    """Soft decision trees, trained by gradient descent on a raw table, for one or more targets.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from deeptlf_kernels import NeuroTreeRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = NeuroTreeRegressor(n_networks=1, max_epochs=5).fit(X, y)
    >>> model.predict(X).shape
    (442,)
    """
