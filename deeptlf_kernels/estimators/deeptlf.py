"""DeepTLF estimators: a booster, then its splits as bits, then a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..forest import Forest
from ..nn.columns import Normalizer
from ..nn.networks import DeepTLFNetwork
from ..ops import encode, unpack
from . import ensembles, settings
from .base import CHUNK_ROWS, Design, TableModel, matrix
from .booster import grow_forest
from .table import Schema
from .targets import Outcome, Target
from .tasks import Classifier, Regressor

# Where a network's `state_dict` keeps its forest.
_FOREST = "bits.forest."
# Enough rows to know how often each bit is set.
_MEAN_ROWS = 16_384


@dataclass(kw_only=True, eq=False, repr=False)
class DeepTLFModel(TableModel):
    estimator: Any = field(default=None, kw_only=False)
    n_trees: int = 100
    depth: int = 5
    unique: bool = True
    center: bool = True
    use_columns: bool = True
    hidden_sizes: Sequence[int] = (128, 128)
    dropout: float = 0.1

    @property
    def forest_(self) -> Forest:
        """The forest whose bits the networks read from `to_tensor(X)`."""
        check_is_fitted(self)
        network: Any = self.module_.members[0]
        return network.bits.forest.get()

    def _design(self, X: Any, target: Target, outcome: Outcome, seed: int) -> Design:
        if not isinstance(self.hidden_sizes, list | tuple):
            raise ValueError(f"hidden_sizes must be a tuple of integers, got {self.hidden_sizes!r}")
        architecture = {
            "hidden_sizes": [settings.whole("hidden_sizes", size, 1) for size in self.hidden_sizes],
            "dropout": settings.real("dropout", self.dropout, 0, 1),
            "embedding_size": settings.whole("embedding_size", self.embedding_size, 1),
        }
        unique, center = settings.flag("unique", self.unique), settings.flag("center", self.center)
        use_columns = settings.flag("use_columns", self.use_columns)
        reader, x, forest = self._forest(X, target, outcome, seed)
        forest = forest.unique() if unique else forest
        state = {_FOREST + name: tensor for name, tensor in forest.state().items()}
        state["bit_means"] = _bit_means(x, forest) if center else torch.zeros(forest.n_nodes)
        normalizer = Normalizer.fit(x, reader.n_labels if use_columns else [], self.embedding_size)
        return Design(reader, x, normalizer, architecture, state)

    def _forest(
        self, X: Any, target: Target, outcome: Outcome, seed: int
    ) -> tuple[Schema | ensembles.SourceReader, Tensor, Forest]:
        if self.estimator is not None and ensembles.is_frozen(self.estimator):
            if self.categorical_features is not None:
                raise ValueError(
                    "a frozen ensemble has its own categories: omit categorical_features"
                )
            forest, source = ensembles.read_frozen(self.estimator, X)
            return source, matrix(source, X, type(self).__name__, outcome), forest
        n_trees = settings.whole("n_trees", self.n_trees, 0)
        depth = settings.whole("depth", self.depth, 1)
        schema, x = self._read_table(X, outcome)
        if self.estimator is not None:
            forest = ensembles.fit_clone(self.estimator, x.numpy(), target.loss, outcome, seed)
        elif n_trees:
            scaled = target.scaled(outcome)
            forest = grow_forest(
                x.numpy(), schema.n_labels, target.loss, scaled, n_trees, depth, seed
            )
        else:
            forest = Forest.from_arrays([], [], [])
        return schema, x, forest

    @staticmethod
    def _network(
        normalizer: Normalizer,
        n_outputs: int,
        architecture: dict[str, Any],
        state: Mapping[str, Tensor],
    ) -> torch.nn.Module:
        trees = {k.removeprefix(_FOREST): v for k, v in state.items() if k.startswith(_FOREST)}
        forest = Forest.from_state(trees)
        return DeepTLFNetwork(
            normalizer, n_outputs, forest=forest, bit_means=state["bit_means"], **architecture
        )


def _bit_means(x: Tensor, forest: Forest) -> Tensor:
    sample = x[:: -(-len(x) // _MEAN_ROWS)]
    chunks = sample.split(CHUNK_ROWS // 8)
    counts = [unpack(encode(chunk, forest), forest.n_nodes).sum(0) for chunk in chunks]
    return torch.stack(counts).sum(0) / len(sample)


@dataclass(kw_only=True, eq=False, repr=False)
class DeepTLFClassifier(DeepTLFModel, Classifier):
    """A network on the splits of a tree ensemble, fitted to a raw table, for two or more classes.

    docs/estimators.md describes the parameters.
    """


@dataclass(kw_only=True, eq=False, repr=False)
class DeepTLFRegressor(DeepTLFModel, Regressor):
    """A network on the splits of a tree ensemble, fitted to a raw table, for one or more targets.

    docs/estimators.md describes the parameters.
    """
