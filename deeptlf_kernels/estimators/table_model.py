"""What the estimators share: fitting a committee of networks to a raw table, and running it."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .. import limits
from ..fitting.fitted import Fitted
from ..fitting.run import CHUNK_ROWS, Design, Fitting
from ..fitting.target import Target
from ..networks.columns import Normalizer
from ..networks.networks import Committee
from ..storage.released import Fitted1
from ..tables import readers, targets
from ..tables.readers import matrix
from ..tables.schema import Schema
from ..tables.targets import Outcome, Task
from ..training.loop import Recipe
from . import settings

# Modules draw their first weights from the global generator, which is borrowed under this lock.
_GLOBAL_GENERATOR = threading.Lock()
# `patience="auto"` waits for both. A small table's epoch is too few steps to judge by.
_PATIENCE_STEPS, _PATIENCE_EPOCHS = 150, 4


@dataclass(kw_only=True, eq=False, repr=False)
class TableModel(BaseEstimator):
    """A model family supplies `_design`, `_network` and `_train`; a task supplies `_task`."""

    # `max_epochs="auto"` lets a network see about this many rows, which bounds a fit's time.
    _ROW_VISITS = 1_500_000

    n_networks: int = 5
    max_epochs: int | str = "auto"
    patience: int | str = "auto"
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
        verbose: bool | int | None = None,
    ) -> Self:
        """Fit to a raw table.

        `offset` is on the link scale. `eval_set`, `(X, y)` or `[(X, y)]`, stops training in place
        of a split of the training rows; `eval_sample_weight` and `eval_offset` go with it.
        `verbose` overrides the constructor's for this call.
        After Ctrl-C the model keeps the best weights so far, and can predict.
        """
        eval_pair = _eval_pair(eval_set, offset, eval_offset, eval_sample_weight)
        if readers.is_dataset(X):
            raise TypeError("fit takes a table in memory: for Parquet files, use fit_dataset")
        for table in (X, *eval_pair[:1]):
            limits.check_table(table)
        task = self._task(y, sample_weight)
        outcome = task.read(y, sample_weight, offset)
        recipe = self._recipe(len(outcome.y))
        device, rng = settings.device(self.device), settings.random(self.random_state)
        with self._fitting(X, task, outcome, recipe, device, rng) as run:
            if verbose is not None:
                run.verbose = bool(verbose)
            if eval_pair:
                held = task.read(eval_pair[1], eval_sample_weight, eval_offset, "eval_")
                owner = type(self).__name__
                x = matrix(run.design.reader, eval_pair[0], owner, held, "eval_set's X")
                run.add_eval_set(x, held)
            self._train(run)
        return self

    def to_tensor(self, X: Any) -> Tensor:
        """X as the tensor that `module_` takes, on the CPU: codes for categories, NaN for gaps."""
        first, *others = self._chunks(X)
        return torch.cat([first, *others]) if others else first

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically. `deeptlf_kernels.load` reads it."""
        from .saving import save

        check_is_fitted(self)
        save(self, path)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX graph from `to_tensor(X)` to `predict_proba(X)`, or else `predict(X)`."""
        from .. import onnx_export

        check_is_fitted(self)
        onnx_export.export(self._fitted, path)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("_fitted"), Fitted1):
            state = state | {"_fitted": state["_fitted"].upgraded()}
        super().__setstate__(state)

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
        """Fill `run.members`, and `run.state["weights"]` if they do not count equally."""
        raise NotImplementedError

    def _task(self, y: Any, weight: Any) -> Task:
        raise NotImplementedError

    def _read_table(self, X: Any, outcome: Outcome) -> tuple[Schema, Tensor]:
        # A label seen once cannot be learned. Taking it as unseen also disarms identifiers.
        schema = Schema.fit(X, self.categorical_features, min_count=2)
        return schema, matrix(schema, X, type(self).__name__, outcome)

    @contextmanager
    def _fitting(
        self,
        X: Any,
        task: Task,
        outcome: Outcome,
        recipe: Recipe,
        device: torch.device,
        rng: np.random.Generator,
        start: Callable[..., Any] = Fitting,
    ) -> Iterator[Any]:
        """Read the table. On leaving, even by Ctrl-C, become the model of the members so far."""
        target = Target.fit(task.loss, outcome)
        with torch.inference_mode(False), torch.enable_grad(), _full_precision(device):
            design = self._design(X, target, outcome, int(rng.integers(2**31)))
            run = start(
                design=design,
                target=target,
                task=task,
                outcome=outcome,
                recipe=recipe,
                builder=partial(self._build, design.normalizer, target),
                device=device,
                rng=rng,
                verbose=bool(self.verbose),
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
        module = Committee(run.design.normalizer, networks, run.state.get("weights"))
        self._adopt(
            Fitted(
                run.design.reader,
                run.target,
                architectures,
                module,
                run.history,
                run.task.classes,
                run.task.row_shape,
            ),
            run.device,
        )

    def _recipe(self, n_rows: int) -> Recipe:
        settings.whole("n_networks", self.n_networks, 1)
        fraction = settings.real("validation_fraction", self.validation_fraction, 0, 1)
        batch_size = self._batch_size(n_rows)
        return Recipe(
            max_epochs=self._max_epochs(n_rows),
            patience=self._patience(math.ceil(n_rows * (1 - fraction) / batch_size)),
            averaging=settings.real("weight_averaging", self.weight_averaging, 0),
            batch_size=batch_size,
            optimizer=settings.optimizer(self.optimizer),
            learning_rate=settings.real("learning_rate", self.learning_rate, 0),
            weight_decay=settings.real("weight_decay", self.weight_decay, 0),
            optimizer_params=self.optimizer_params or {},
        )

    def _max_epochs(self, n_rows: int) -> int:
        if self.max_epochs == "auto":
            return int(np.clip(self._ROW_VISITS // max(n_rows, 1), 20, 200))
        return settings.whole("max_epochs, if not 'auto',", self.max_epochs, 1, math.inf)

    def _batch_size(self, n_rows: int) -> int:
        if self.batch_size == "auto":
            return int(np.clip(2 ** round(np.log2(4 * n_rows**0.5)), 32, 4096))
        return settings.whole("batch_size, if not 'auto',", self.batch_size, 1, math.inf)

    def _patience(self, steps_per_epoch: int) -> int:
        if self.patience == "auto":
            return max(math.ceil(_PATIENCE_STEPS / steps_per_epoch), _PATIENCE_EPOCHS)
        return settings.whole("patience, if not 'auto',", self.patience, 1, math.inf)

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
        self.__dict__.pop("feature_names_in_", None)
        if fitted.reader.named:
            self.feature_names_in_ = np.array(fitted.reader.names, dtype=object)

    def _chunks(self, X: Any) -> Iterator[Tensor]:
        """`to_tensor(X)`, a run of rows at a time if X is on disk."""
        check_is_fitted(self)
        return readers.chunks(self._fitted.reader, X, type(self).__name__)

    def _outputs(self, X: Any, offset: Any) -> tuple[np.ndarray, np.ndarray]:
        """The margin, and the network output that it came from."""
        check_is_fitted(self)
        target, module = self._fitted.target, self._fitted.module
        device = module.normalizer.knots.device
        with torch.no_grad(), _full_precision(device):
            chunks = (rows for x in self._chunks(X) for rows in x.split(CHUNK_ROWS))
            values = np.concatenate([module(x.to(device)).numpy(force=True) for x in chunks])
        offset = targets.read_offset("offset", offset, len(values), len(target.center), target.loss)
        values = values.astype(np.float64, copy=False)
        return target.margin(values, offset), values


def _full_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def _eval_pair(eval_set: Any, offset: Any, eval_offset: Any, eval_weight: Any) -> Sequence[Any]:
    if eval_set is None:
        if eval_offset is not None or eval_weight is not None:
            raise ValueError("eval_offset and eval_sample_weight need an eval_set")
        return ()
    if (offset is None) != (eval_offset is None):
        raise ValueError("with an eval_set, pass both offset and eval_offset, or neither")
    if isinstance(eval_set, list) and eval_set and all(_is_pair(pair) for pair in eval_set):
        return eval_set[-1]  # as in XGBoost, the last one stops training
    # Two rows and their two targets are a pair of pairs too, but hold no table.
    if isinstance(eval_set, tuple) and eval_set and all(map(_has_table, eval_set)):
        return eval_set[-1]
    if _is_pair(eval_set):
        return eval_set
    raise ValueError(f"eval_set must be (X, y) or [(X, y)], got a {type(eval_set).__name__}")


def _has_table(value: Any) -> bool:
    return _is_pair(value) and len(getattr(value[0], "shape", ())) == 2


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
