"""NeuroTree estimators: normalised columns and embeddings, then soft trees."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..fitting import priors
from ..fitting.label_means import label_means
from ..fitting.run import Design, Fitting
from ..fitting.target import Target
from ..networks.columns import Normalizer
from ..networks.networks import GATE_ACTIVATIONS, NeuroTreeNetwork, prefixed
from ..ops.checks import MAX_DEPTH
from ..tables.targets import Outcome
from . import settings
from .streaming import StreamingModel
from .tasks import Classifier, Regressor

_MAX_CURVED = 12


@dataclass(kw_only=True, eq=False, repr=False)
class NeuroTreeModel(StreamingModel):
    _ROW_VISITS = 1_000_000

    n_trees: int = 128
    depth: int = 4
    oblivious: bool = False
    n_layers: int = 1
    hidden_size: int = 16
    gate_activation: str = "tanh"
    learning_rate: float = 0.01
    weight_decay: float = 0.1

    def _design(self, X: Any, target: Target, outcome: Outcome, seed: int) -> Design:
        architecture = {
            "n_trees": settings.whole("n_trees", self.n_trees, 1),
            "depth": settings.whole("depth", self.depth, 1, MAX_DEPTH),
            "oblivious": settings.flag("oblivious", self.oblivious),
            "n_layers": settings.whole("n_layers", self.n_layers, 1),
            "hidden_size": settings.whole("hidden_size", self.hidden_size, 1),
            "gate_activation": settings.choice(
                "gate_activation", self.gate_activation, GATE_ACTIVATIONS
            ),
            "embedding_size": settings.whole("embedding_size", self.embedding_size, 1),
        }
        schema, x = self._read_table(X, outcome)
        normalizer = Normalizer.fit(x, schema.n_labels, self.embedding_size)
        return Design(schema, x, normalizer, architecture, {})

    def _train(self, run: Fitting) -> None:
        splits = run.splits(self.validation_fraction)
        curved = priors.curved(run.design.normalizer, _MAX_CURVED)
        for _ in range(self.n_networks):
            rows, validation_rows = next(splits)
            state = label_means(run, run.take(rows)) | {"curved": curved}
            member = run.build(run.design.architecture, prefixed("features.", state))
            run.train(member, rows, validation_rows, run.recipe)
            run.members.append(member)

    @staticmethod
    def _network(
        normalizer: Normalizer,
        n_outputs: int,
        architecture: dict[str, Any],
        state: Mapping[str, Tensor],
    ) -> torch.nn.Module:
        return NeuroTreeNetwork(normalizer, n_outputs, state, **architecture)


@dataclass(kw_only=True, eq=False, repr=False)
class NeuroTreeClassifier(NeuroTreeModel, Classifier):
    """Soft decision trees, trained by gradient descent on a raw table, for two or more classes.

    docs/estimators.md describes the parameters.
    """


@dataclass(kw_only=True, eq=False, repr=False)
class NeuroTreeRegressor(NeuroTreeModel, Regressor):
    """Soft decision trees, trained by gradient descent on a raw table, for one or more targets.

    docs/estimators.md describes the parameters.
    """
