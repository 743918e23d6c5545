"""DeepTLF estimators: a booster, then its splits as bits, then a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..fitting import ensembles, priors
from ..fitting.booster import Grown, grow_forest
from ..fitting.label_means import label_means
from ..fitting.run import Design, Fitting
from ..fitting.target import Target
from ..forest import Forest
from ..networks.columns import Normalizer
from ..networks.networks import ACTIVATIONS, DeepTLFNetwork, prefixed
from ..tables.readers import SourceReader, matrix
from ..tables.schema import Schema
from ..tables.targets import Outcome
from ..training.batches import Batch
from . import settings
from .streaming import StreamingModel
from .tasks import Classifier, Regressor

_MAX_CURVED = 8


@dataclass(kw_only=True, eq=False, repr=False)
class DeepTLFModel(StreamingModel):
    estimator: Any = field(default=None, kw_only=False)
    n_trees: int = 200
    depth: int = 5
    unique: bool = True
    normalize: bool = True
    use_columns: bool = True
    hidden_sizes: Sequence[int] = (128, 128)
    activation: str = "relu"
    dropout: float = 0.15
    learning_rate: float = 2e-3
    weight_decay: float = 0.05

    @property
    def forest_(self) -> Forest:
        """The forest whose bits the first network reads from `to_tensor(X)`.

        The others read the same one if `estimator` was given, and otherwise each has its own.
        """
        check_is_fitted(self)
        network: Any = self.module_.members[0]
        return network.bits.forest.get()

    def _design(self, X: Any, target: Target, outcome: Outcome, seed: int) -> Design:
        if not isinstance(self.hidden_sizes, list | tuple):
            raise ValueError(f"hidden_sizes must be a tuple of integers, got {self.hidden_sizes!r}")
        architecture = {
            "hidden_sizes": [settings.whole("hidden_sizes", size, 1) for size in self.hidden_sizes],
            "activation": settings.choice("activation", self.activation, ACTIVATIONS),
            "dropout": settings.real("dropout", self.dropout, 0, 1),
            "embedding_size": settings.whole("embedding_size", self.embedding_size, 1),
        }
        unique = settings.flag("unique", self.unique)
        normalize = settings.flag("normalize", self.normalize)
        use_columns = settings.flag("use_columns", self.use_columns)
        reader, x, forest = self._given_forest(X, target, outcome, seed)
        state = {} if forest is None else priors.bit_state(Grown(forest), x, unique, normalize)
        normalizer = Normalizer.fit(x, reader.n_labels if use_columns else [], self.embedding_size)
        return Design(reader, x, normalizer, architecture, state)

    def _given_forest(
        self, X: Any, target: Target, outcome: Outcome, seed: int
    ) -> tuple[Schema | SourceReader, Tensor, Forest | None]:
        """The table, and the forest that all networks share, unless each is to grow its own."""
        if self.estimator is not None and ensembles.is_frozen(self.estimator):
            if self.categorical_features is not None:
                raise ValueError(
                    "a frozen ensemble has its own categories: omit categorical_features"
                )
            forest, source = ensembles.read_frozen(self.estimator, X)
            return source, matrix(source, X, type(self).__name__, outcome), forest
        n_trees = settings.whole("n_trees", self.n_trees, 0)
        settings.whole("depth", self.depth, 1)
        schema, x = self._read_table(X, outcome)
        if self.estimator is not None:
            forest = ensembles.fit_clone(
                self.estimator, schema, x.numpy(), target.loss, outcome, seed
            )
            return schema, x, forest
        return schema, x, None if n_trees else Forest.from_arrays([], [], [])

    def _train(self, run: Fitting) -> None:
        splits = run.splits(self.validation_fraction)
        for _ in range(self.n_networks):
            rows, validation_rows = next(splits)
            batch = run.take(rows)
            # A forest that had seen the validation rows would make training stop too late.
            state = run.design.state or grown_state(
                run, batch, self.n_trees, self.depth, self.unique, self.normalize
            )
            state = state | prefixed("features.", label_means(run, batch))
            member = run.build(run.design.architecture, state)
            run.train(member, rows, validation_rows, run.recipe)
            run.members.append(member)

    @staticmethod
    def _network(
        normalizer: Normalizer,
        n_outputs: int,
        architecture: dict[str, Any],
        state: Mapping[str, Tensor],
    ) -> torch.nn.Module:
        return DeepTLFNetwork(normalizer, n_outputs, state, **architecture)


def grown_state(
    run: Fitting, rows: Batch, n_trees: int, depth: int, unique: bool, normalize: bool
) -> dict[str, Tensor]:
    """Boost a forest on `rows`, and return what a `DeepTLFNetwork` takes from it."""
    schema = cast(Schema, run.design.reader)
    seed = int(run.rng.integers(2**31))
    grown = grow_forest(rows, schema.n_labels, run.target.loss, n_trees, depth, seed)
    state = priors.bit_state(grown, rows.inputs[0], unique, normalize)
    importance = priors.importance(grown, schema.n_labels)
    curved = priors.curved(run.design.normalizer, _MAX_CURVED, importance)
    return state | prefixed("features.", {"importance": importance, "curved": curved})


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
