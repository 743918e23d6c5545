"""What the estimators share: fitting a committee of networks to a raw table, and running it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from tqdm.auto import tqdm

from ..nn.columns import Normalizer
from ..nn.networks import Committee
from ..training.batches import Batch, DeviceBatches
from ..training.loop import Epoch, Schedule, train
from ..training.losses import Loss
from ..training.optimizers import Stepper
from . import settings, targets
from .splits import rotating_splits
from .table import Schema
from .targets import Outcome, Target

# Rows run at once outside training. More would only spill out of the cache.
CHUNK_ROWS = 4096
# Modules draw their first weights from the global generator, which is borrowed under this lock.
_GLOBAL_GENERATOR = threading.Lock()


class Reader(Protocol):
    """Fitted rules that turn a raw table into the matrix that the networks take."""

    @property
    def named(self) -> bool: ...
    @property
    def names(self) -> list[str]: ...
    def transform(self, X: Any, owner: str) -> np.ndarray: ...
    def to_json(self) -> dict[str, Any]: ...


class Design(NamedTuple):
    """All that a fit settles before it trains. `_network` takes the last three."""

    reader: Reader
    x: Tensor
    normalizer: Normalizer
    architecture: dict[str, Any]
    state: dict[str, Tensor]


class Fitted(NamedTuple):
    """All that a prediction needs, whatever `set_params` does afterwards."""

    reader: Reader
    target: Target
    architecture: dict[str, Any]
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
        n_networks = settings.whole("n_networks", self.n_networks, 1)
        fraction = settings.real("validation_fraction", self.validation_fraction, 0, 1)
        schedule = Schedule(
            settings.whole("max_epochs", self.max_epochs, 1),
            settings.whole("patience", self.patience, 1),
            settings.real("weight_averaging", self.weight_averaging, 0),
        )
        make_stepper = partial(
            Stepper,
            kind=settings.optimizer(self.optimizer),
            learning_rate=settings.real("learning_rate", self.learning_rate, 0),
            weight_decay=settings.real("weight_decay", self.weight_decay, 0),
            options=self.optimizer_params or {},
        )
        device, rng = settings.device(self.device), settings.random(self.random_state)
        eval_pair = _eval_pair(eval_set, offset, eval_offset, eval_sample_weight)

        loss, labels, outcome = self._read_training(y, sample_weight, offset)
        target = Target.fit(loss, outcome)
        batch_size = self._batch_size(len(outcome.y))
        design = self._design(X, target, outcome, int(rng.integers(2**31)))
        normalizer = design.normalizer.to(device)

        def on_device(x: Tensor, outcome: Outcome) -> Batch:
            y, weight, offset = (torch.from_numpy(a).to(device) for a in target.scaled(outcome))
            x = x.to(device)
            prepared = zip(*map(normalizer, x.split(16 * CHUNK_ROWS)), strict=True)
            return Batch((x, *map(torch.cat, prepared)), y, weight[:, None], offset)

        def batches(table: Batch, rows: np.ndarray, *how: Any) -> DeviceBatches | None:
            indices = torch.from_numpy(rows).to(device)
            return DeviceBatches(table, indices, *how) if len(rows) else None

        table, given = on_device(design.x, outcome), None
        if eval_pair:
            held = self._read_eval(eval_pair[1], eval_sample_weight, eval_offset, loss, labels)
            x = matrix(design.reader, eval_pair[0], type(self).__name__, held, "eval_set's X")
            given = batches(on_device(x, held), np.flatnonzero(held.weight), CHUNK_ROWS)
        strata = outcome.y[:, 0] * (loss.link in ("logit", "softmax"))
        splits = rotating_splits(
            strata, np.flatnonzero(outcome.weight), 0 if given else fraction, rng
        )

        members: list[torch.nn.Module] = []
        history: list[dict[str, Any]] = []

        def finish() -> None:
            module = Committee(normalizer, members)
            self._adopt(
                Fitted(design.reader, target, design.architecture, module, history, labels), device
            )

        for index in range(n_networks):
            seed = int(rng.integers(2**63))
            network = self._build(normalizer, target, design.architecture, design.state, seed)
            generator = torch.Generator(device).manual_seed(seed + 1)
            training_rows, validation_rows = next(splits)
            log = _Log(index, n_networks, schedule.max_epochs, target, bool(self.verbose))
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    train(
                        network.to(device),
                        loss,
                        make_stepper(network.named_parameters()),
                        batches(table, training_rows, batch_size, generator),
                        given or batches(table, validation_rows, CHUNK_ROWS),
                        schedule,
                        generator,
                        log,
                    )
            except KeyboardInterrupt:
                # A half-trained network would only spoil the finished ones.
                if log.records and not members:
                    members.append(network)
                    history += log.records
                if members:
                    finish()
                raise
            finally:
                log.bar.close()
            members.append(network)
            history += log.records
        finish()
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


class _Log:
    """One network's epochs, kept for `history_` and shown as a progress bar."""

    def __init__(self, index: int, count: int, epochs: int, target: Target, verbose: bool) -> None:
        self.index, self.target = index, target
        self.records: list[dict[str, Any]] = []
        name = f"network {index + 1}/{count}"
        self.bar = tqdm(total=epochs, desc=name, unit="epoch", disable=not verbose)

    def __call__(self, epoch: Epoch) -> None:
        losses = {
            name: self.target.loss.in_units(values, self.target.scale)
            for name, values in (("train_loss", epoch.train_loss), ("valid_loss", epoch.valid_loss))
            if values is not None
        }
        self.records.append({"network": self.index, "epoch": epoch.number, **losses})
        self.bar.set_postfix(losses, refresh=False)
        self.bar.update()
