"""A user's own ensemble inside DeepTLF: fitted on the table's tensor, or taken as it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from ..forest import Forest, source_input
from ..forest.ensemble import InputRules
from ..forest.importers import import_model
from ..training.losses import Loss
from .targets import Outcome


@dataclass(frozen=True)
class SourceReader:
    """Reads X by the rules of the library that fitted the ensemble."""

    rules: InputRules

    @property
    def named(self) -> bool:
        return self.rules.names is not None

    @property
    def names(self) -> list[str]:
        return list(self.rules.names or (f"x{j}" for j in range(self.rules.n_features)))

    @property
    def n_labels(self) -> list[int]:
        labels = self.rules.labels_by_column()
        return [len(labels.get(j, ())) for j in range(self.rules.n_features)]

    def transform(self, X: Any, owner: str) -> np.ndarray:
        return source_input.to_tensor(self.rules, X, owner).numpy()

    def to_json(self) -> dict[str, Any]:
        return {"source": self.rules.to_json()}


def is_frozen(estimator: Any) -> bool:
    """Whether it is wrapped as frozen, or is something that cannot be fitted, such as a Booster."""
    if isinstance(estimator, str):
        raise ValueError(
            f"estimator must be a tree ensemble, got the text {estimator!r}. A loaded model keeps "
            "only the name of its ensemble: to fit it again, call set_params(estimator=...)."
        )
    return isinstance(estimator, FrozenEstimator) or not hasattr(estimator, "fit")


def read_frozen(estimator: Any, X: Any) -> tuple[Forest, SourceReader]:
    table = source_input.as_table(X)
    if isinstance(estimator, Forest):
        # These rules leave numbers as they are, so that the forest can apply its own rounding.
        forest, rules = estimator.to("cpu"), InputRules("histogram", table.shape[1])
    else:
        ensemble = import_model(estimator)
        forest, rules = ensemble.forest, ensemble.rules
    return forest, SourceReader(source_input.settled(rules, table, "the frozen ensemble"))


def fit_clone(estimator: Any, x: np.ndarray, loss: Loss, outcome: Outcome, seed: int) -> Forest:
    model = clone(estimator)
    if model.get_params().get("random_state", 0) is None:
        model.set_params(random_state=seed)
    y, weight, offset = outcome
    if loss.link == "identity":
        y = y - offset
    elif loss.link == "log":
        # Not every library takes an offset, but all take a rate weighted by its exposure.
        y, weight = y / np.exp(offset), weight * np.exp(offset).mean(axis=1)
    weights = {} if (weight == weight[0]).all() else {"sample_weight": weight / weight.mean()}
    model.fit(x, y[:, 0] if y.shape[1] == 1 else y, **weights)
    return Forest.from_model(model)
