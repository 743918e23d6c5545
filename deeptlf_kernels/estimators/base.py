"""What the estimators share: fitting a committee of networks to a raw table, and running it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..nn.columns import Normalizer
from ..nn.networks import Committee
from ..training.loop import Recipe
from ..training.losses import Loss
from . import settings, targets
from .fitting import CHUNK_ROWS, Design, Fitting, Reader
from .table import Schema
from .targets import Outcome, Target

# Modules draw their first weights from the global generator, which is borrowed under this lock.
_GLOBAL_GENERATOR = threading.Lock()


class Fitted(NamedTuple):
    """All that a prediction needs, whatever `set_params` does afterwards."""

    reader: Reader
    target: Target
    architectures: list[dict[str, Any]]
    module: Committee
    history: list[dict[str, Any]]
    # The classes of a classifier; for a regressor, the shape of one row's target.
    labels: np.ndarray


@dataclass(kw_only=True, eq=False, repr=False)
class TableModel(BaseEstimator):
    """A model family supplies `_design` and `_network`; a task supplies the three `_read` steps."""

    n_networks: int = 5
    max_epochs: int = 200
    patience: int = 10
    validation_fraction: float = 0.2
    batch_size: int | str = "auto"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    weight_averaging: float = 2.0
    optimizer: str | Callable[..., torch.optim.Optimizer] = "AdamW"
    optimizer_params: Mapping[str, Any] | None = None
    embedding_size: int = 8
    categorical_features: Sequence[str | int] | None = None
    random_state: int | np.random.RandomState | None = None
    device: str | torch.device = "auto"
    verbose: bool | int = False

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        eval_set: Any = None,
        *,
        eval_sample_weight: Any = None,
        eval_offset: Any = None,
    ) -> Self:
        """Fit to a raw table.

        `offset` is on the link scale. `eval_set`, `(X, y)` or `[(X, y)]`, stops training in place
        of a split of the training rows; `eval_sample_weight` and `eval_offset` go with it.
        After Ctrl-C the model keeps the best weights so far, and can predict.
        """
        eval_pair = _eval_pair(eval_set, offset, eval_offset, eval_sample_weight)
        with self._fitting(X, *self._read_training(y, sample_weight, offset)) as run:
            if eval_pair:
                held = self._read_eval(
                    eval_pair[1], eval_sample_weight, eval_offset, run.target.loss, run.labels
                )
                owner = type(self).__name__
                x = matrix(run.design.reader, eval_pair[0], owner, held, "eval_set's X")
                run.add_eval_set(x, held)
            self._train(run)
        return self

    def to_tensor(self, X: Any) -> Tensor:
        """X as the tensor that `module_` takes, on the CPU: codes for categories, NaN for gaps."""
        check_is_fitted(self)
        return torch.from_numpy(self._fitted.reader.transform(X, type(self).__name__))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically. `deeptlf_kernels.load` reads it."""
        from .saving import save

        check_is_fitted(self)
        save(self, path)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX graph from `to_tensor(X)` to `predict_proba(X)`, or else `predict(X)`."""
        from . import onnx_export

        check_is_fitted(self)
        onnx_export.export(self, path)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _design(self, X: Any, target: Target, outcome: Outcome, seed: int) -> Design:
        raise NotImplementedError

    @staticmethod
    def _network(
        normalizer: Normalizer,
        n_outputs: int,
        architecture: dict[str, Any],
        state: Mapping[str, Tensor],
    ) -> torch.nn.Module:
        """An untrained network. `state` is a `Design`'s, or a saved network's `state_dict`."""
        raise NotImplementedError

    def _train(self, run: Fitting) -> None:
        """Fill `run.members`, and `run.state` if `_committee` needs any."""
        splits = run.splits(self.validation_fraction)
        for _ in range(self.n_networks):
            member = run.build(run.design.architecture, run.design.state)
            run.train(member, *next(splits), run.recipe)
            run.members.append(member)

    @staticmethod
    def _committee(
        normalizer: Normalizer, networks: list[torch.nn.Module], state: Mapping[str, Tensor]
    ) -> Committee:
        """The whole model. `state` is a `Fitting`'s, or a saved committee's `state_dict`."""
        return Committee(normalizer, networks)

    def _read_training(self, y: Any, weight: Any, offset: Any) -> tuple[Loss, np.ndarray, Outcome]:
        raise NotImplementedError

    def _read_eval(
        self, y: Any, weight: Any, offset: Any, loss: Loss, labels: np.ndarray
    ) -> Outcome:
        raise NotImplementedError

    def _read_table(self, X: Any, outcome: Outcome) -> tuple[Schema, Tensor]:
        # A label seen once cannot be learned. Taking it as unseen also disarms identifiers.
        schema = Schema.fit(X, self.categorical_features, min_count=2)
        return schema, matrix(schema, X, type(self).__name__, outcome)

    @contextmanager
    def _fitting(
        self, X: Any, loss: Loss, labels: np.ndarray, outcome: Outcome
    ) -> Iterator[Fitting]:
        """Read the table. On leaving, even by Ctrl-C, become the model of the members so far."""
        recipe = self._recipe(len(outcome.y))
        device, rng = settings.device(self.device), settings.random(self.random_state)
        target = Target.fit(loss, outcome)
        with torch.inference_mode(False), torch.enable_grad():
            design = self._design(X, target, outcome, int(rng.integers(2**31)))
            build = partial(self._build, design.normalizer, target)
            run = Fitting(
                design, target, labels, outcome, recipe, build, device, rng, bool(self.verbose)
            )
            try:
                yield run
            except KeyboardInterrupt:
                if run.members:
                    self._finish(run)
                raise
            self._finish(run)

    def _finish(self, run: Fitting) -> None:
        networks, architectures = map(list, zip(*run.members, strict=True))
        module = self._committee(run.design.normalizer, networks, run.state)
        self._adopt(
            Fitted(run.design.reader, run.target, architectures, module, run.history, run.labels),
            run.device,
        )

    def _recipe(self, n_rows: int) -> Recipe:
        settings.whole("n_networks", self.n_networks, 1)
        settings.real("validation_fraction", self.validation_fraction, 0, 1)
        return Recipe(
            max_epochs=settings.whole("max_epochs", self.max_epochs, 1),
            patience=settings.whole("patience", self.patience, 1),
            averaging=settings.real("weight_averaging", self.weight_averaging, 0),
            batch_size=self._batch_size(n_rows),
            optimizer=settings.optimizer(self.optimizer),
            learning_rate=settings.real("learning_rate", self.learning_rate, 0),
            weight_decay=settings.real("weight_decay", self.weight_decay, 0),
            optimizer_params=self.optimizer_params or {},
        )

    def _batch_size(self, n_rows: int) -> int:
        if self.batch_size == "auto":
            return int(np.clip(2 ** round(np.log2(4 * n_rows**0.5)), 32, 4096))
        return settings.whole("batch_size, if not 'auto',", self.batch_size, 1)

    @classmethod
    def _build(
        cls,
        normalizer: Normalizer,
        target: Target,
        architecture: dict[str, Any],
        state: Mapping[str, Tensor],
        seed: int,
    ) -> torch.nn.Module:
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            return cls._network(normalizer, target.n_outputs, architecture, state).float()

    def _adopt(self, fitted: Fitted, device: torch.device) -> None:
        # In float32 a row's last digits would depend on how the products tile its batch.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self.module_ = fitted.module.to(device, dtype).eval()
        self._fitted = fitted
        self.history_ = fitted.history
        self.n_features_in_ = len(fitted.reader.names)
        vars(self).pop("feature_names_in_", None)
        if fitted.reader.named:
            self.feature_names_in_ = np.array(fitted.reader.names, dtype=object)

    def _outputs(self, X: Any, offset: Any) -> tuple[np.ndarray, np.ndarray]:
        """The margin, and the network output that it came from."""
        x = self.to_tensor(X)
        target, module = self._fitted.target, self._fitted.module
        offset = targets.read_offset("offset", offset, len(x), len(target.center), target.loss)
        device = module.normalizer.knots.device
        with torch.no_grad():
            output = torch.cat([module(chunk.to(device)).cpu() for chunk in x.split(CHUNK_ROWS)])
        values = output.double().numpy()
        return target.margin(values, offset), values


def matrix(reader: Reader, X: Any, owner: str, outcome: Outcome, name: str = "X") -> Tensor:
    x = reader.transform(X, owner)
    if len(x) != len(outcome.y):
        raise ValueError(f"{name} has {len(x)} rows, but its y has {len(outcome.y)}")
    return torch.from_numpy(x)


def _eval_pair(eval_set: Any, offset: Any, eval_offset: Any, eval_weight: Any) -> Sequence[Any]:
    if eval_set is None:
        if eval_offset is not None or eval_weight is not None:
            raise ValueError("eval_offset and eval_sample_weight need an eval_set")
        return ()
    if (offset is None) != (eval_offset is None):
        raise ValueError("with an eval_set, pass both offset and eval_offset, or neither")
    if isinstance(eval_set, list) and eval_set and all(_is_pair(pair) for pair in eval_set):
        return eval_set[-1]  # as in XGBoost, the last one stops training
    if _is_pair(eval_set):
        return eval_set
    raise ValueError(f"eval_set must be (X, y) or [(X, y)], got a {type(eval_set).__name__}")


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
