"""Hybrid estimators: a softened booster and networks on each fold, weighted out of fold."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..fitting import priors
from ..fitting.booster import Grown, mean_loss
from ..fitting.label_means import label_means
from ..fitting.run import Design, Fitting, Member
from ..fitting.soft_booster import booster_state
from ..fitting.target import Target
from ..forest import Forest
from ..networks.columns import Normalizer
from ..networks.networks import DeepTLFNetwork, NeuroTreeNetwork, SoftBooster, prefixed
from ..tables.targets import Outcome
from ..training.batches import Batch
from ..training.losses import Loss
from . import settings
from .deeptlf import DeepTLFModel, grown_state
from .table_model import TableModel
from .tasks import Classifier, Regressor

FAMILIES = ("booster", "deeptlf", "mlp", "neurotree")
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "deeptlf": {"hidden_sizes": [128, 128], "activation": "relu", "dropout": 0.15},
    "mlp": {"hidden_sizes": [128, 128, 128], "activation": "swish", "dropout": 0.1},
    "neurotree": {
        "n_trees": 128,
        "depth": 4,
        "oblivious": False,
        "n_layers": 1,
        "hidden_size": 1,
        "gate_activation": "tanh",
    },
}
# Each family's factors on `learning_rate` and `weight_decay`.
_FACTORS = {"deeptlf": (1, 1), "mlp": (4, 4), "neurotree": (5, 2)}
_MAX_CURVED = 12
# A family with less of the blend than this is not worth its time at prediction.
_LEAST_WEIGHT = 0.03
# A family of no weight and this many times the best family's loss trains on no more folds.
_HOPELESS = 1.5
# The pull towards equal weights, as a number of rows.
_PRIOR_ROWS = 10


@dataclass(kw_only=True, eq=False, repr=False)
class HybridModel(TableModel):
    _ROW_VISITS = 1_000_000

    members: Sequence[str] = FAMILIES
    learning_rate: float = 2e-3
    weight_decay: float = 0.05

    @property
    def weights_(self) -> dict[str, float]:
        """The weight of each family that was kept, on the link scale. Their sum need not be 1."""
        check_is_fitted(self)
        total: dict[str, float] = {}
        shares = self.module_.weights.tolist()
        for architecture, share in zip(self._fitted.architectures, shares, strict=True):
            total[architecture["family"]] = total.get(architecture["family"], 0) + share
        return total

    def _design(self, X: Any, target: Target, outcome: Outcome, seed: int) -> Design:
        if not isinstance(self.members, list | tuple) or not self.members:
            raise ValueError(f"members must be a tuple of some of {FAMILIES}, got {self.members!r}")
        for family in self.members:
            settings.choice("each of members", family, FAMILIES)
        size = settings.whole("embedding_size", self.embedding_size, 1)
        schema, x = self._read_table(X, outcome)
        normalizer = Normalizer.fit(x, schema.n_labels, size)
        return Design(schema, x, normalizer, {"embedding_size": size}, {})

    def _train(self, run: Fitting) -> None:
        families = [family for family in FAMILIES if family in self.members]
        splits = run.splits(self.validation_fraction)
        judged: list[Batch] = []
        outputs: dict[str, list[Tensor]] = {family: [] for family in families}

        def stacked() -> Tensor:
            return torch.stack([torch.cat(outputs[family]) for family in families], dim=2)

        for _ in range(self.n_networks):
            fold = _Fold(run, *next(splits))
            for family in families:
                run.members.append(self._member(fold, family))
                if fold.validation:
                    outputs[family].append(run.outputs(run.members[-1], fold.validation_rows))
            if fold.validation:
                judged.append(fold.validation)
                kept = _contenders(run.target.loss, stacked(), Batch.join(judged))
                families = list(itertools.compress(families, kept))
                run.members = [m for m in run.members if m.architecture["family"] in families]
        if judged:
            self._weigh(run, stacked(), Batch.join(judged))

    def _member(self, fold: _Fold, family: str) -> Member:
        run = fold.run
        if family == "booster":
            state = booster_state(run, fold.training, fold.validation, fold.means)
            return run.build({"family": family}, state)
        architecture = {"family": family, **_ARCHITECTURES[family], **run.design.architecture}
        member = run.build(architecture, fold.state(family))
        rate, decay = _FACTORS[family]
        recipe = run.recipe._replace(
            learning_rate=rate * run.recipe.learning_rate,
            weight_decay=decay * run.recipe.weight_decay,
        )
        run.train(member, fold.rows, fold.validation_rows, recipe)
        return member

    def _weigh(self, run: Fitting, outputs: Tensor, rows: Batch) -> None:
        """`outputs[rows, n_outputs, families]` come from members that never saw those rows."""
        weights = np.tile(blend(run.target.loss, outputs, rows), self.n_networks)
        run.members = [m for m, weight in zip(run.members, weights, strict=True) if weight]
        run.state["weights"] = torch.from_numpy(weights[weights > 0] / self.n_networks)

    @staticmethod
    def _network(
        normalizer: Normalizer,
        n_outputs: int,
        architecture: dict[str, Any],
        state: Mapping[str, Tensor],
    ) -> torch.nn.Module:
        options = dict(architecture)
        family = settings.choice("a member's family", options.pop("family"), FAMILIES)
        if family == "booster":
            return SoftBooster(state)
        kind = NeuroTreeNetwork if family == "neurotree" else DeepTLFNetwork
        return kind(normalizer, n_outputs, state, **options)


class _Fold:
    """One split of the rows, and what the members trained on it share."""

    def __init__(self, run: Fitting, rows: np.ndarray, validation_rows: np.ndarray) -> None:
        self.run, self.rows, self.validation_rows = run, rows, validation_rows
        self.training = run.take(rows)
        self.validation = run.take(validation_rows) if len(validation_rows) else None
        self.means = label_means(run, self.training)
        self.grown: dict[str, Tensor] = {}

    def state(self, family: str) -> dict[str, Tensor]:
        """What a network of this family starts from."""
        state = prefixed("features.", self.means)
        self.grown = self.grown or grown_state(
            self.run, self.training, DeepTLFModel.n_trees, DeepTLFModel.depth, True, True
        )
        if family == "deeptlf":
            return state | self.grown
        importance = self.grown["features.importance"]
        state["features.curved"] = priors.curved(
            self.run.design.normalizer, _MAX_CURVED, importance
        )
        if family == "neurotree":
            # Its gates already make the columns compete.
            return state | {"features.importance": importance.sqrt()}
        state["features.importance"] = importance
        no_trees = Grown(Forest.from_arrays([], [], []))
        return state | priors.bit_state(no_trees, self.training.inputs[0], False, False)


def _contenders(loss: Loss, outputs: Tensor, rows: Batch) -> np.ndarray:
    """Which families are worth more training. Tables that train longest part them most clearly."""
    losses = torch.stack([mean_loss(loss, output, rows) for output in outputs.unbind(2)])
    if loss.name == "gaussian":
        losses = (2 * (losses - losses.min())).exp()  # as variances
    close = (losses <= _HOPELESS * losses.min()).numpy(force=True)
    return close if close.all() else close | (blend(loss, outputs, rows) > 0)


def blend(loss: Loss, outputs: Tensor, rows: Batch) -> np.ndarray:
    """The non-negative weights on `outputs[rows, n_outputs, members]` of least loss.

    Their sum is free, since members that were stopped early or softened are a little timid.
    """
    rows = Batch((), *(tensor.cpu().double() for tensor in rows[1:]))
    outputs = outputs.cpu().double()
    equal = np.full(outputs.shape[2], 1 / outputs.shape[2])
    # A likelihood has its own unit; the other losses are measured against their size.
    unit = 1.0 if loss.name == "gaussian" else float(mean_loss(loss, outputs.mean(2), rows)) + 1e-12

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(values, requires_grad=True)
        misfit = len(outputs) * mean_loss(loss, outputs @ weights, rows) / unit
        total = misfit + _PRIOR_ROWS * (weights - torch.from_numpy(equal)).square().sum()
        return total.item(), torch.autograd.grad(total, weights)[0].numpy()

    def solve(kept: np.ndarray) -> np.ndarray:
        bounds = [(0, 2 * keep) for keep in kept]
        return minimize(objective, equal * kept, jac=True, bounds=bounds, method="L-BFGS-B").x

    weights = solve(np.ones(len(equal)))
    weights = solve(weights >= _LEAST_WEIGHT)
    # With nothing to learn from, every weight may fall to zero, but a model needs a member.
    return weights if weights.any() else equal * _LEAST_WEIGHT


@dataclass(kw_only=True, eq=False, repr=False)
class HybridClassifier(HybridModel, Classifier):
    """The library's most accurate model of a raw table, for two or more classes.

    docs/estimators.md describes the parameters, and docs/accuracy.md the method.
    """


@dataclass(kw_only=True, eq=False, repr=False)
class HybridRegressor(HybridModel, Regressor):
    """The library's most accurate model of a raw table, for one or more targets.

    docs/estimators.md describes the parameters, and docs/accuracy.md the method.
    """
