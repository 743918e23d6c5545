"""`fit_dataset`: the usual fit on a sample, with each network trained on the whole source."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import Tensor

from .. import limits
from ..fitting import ensembles
from ..fitting.run import Fitting, Member
from ..storage import model_file
from ..storage.checkpoints import Checkpoints, digest
from ..streaming.roles import Roles, assign_roles, draw
from ..tables.readers import matrix
from ..tables.targets import Outcome
from ..training.loop import Recipe
from ..training.ranks import join
from ..training.spill import Spill, SpillBatches
from . import saving, settings
from .table_model import TableModel

if TYPE_CHECKING:
    from ..tables.parquet import Source

_SAMPLE_ROWS = 200_000
_SAMPLE_CELLS = 20_000_000


class StreamingModel(TableModel):
    """A family whose members are all trained by gradient descent, so that they can stream."""

    def fit_dataset(
        self,
        source: Any,
        target: str | Sequence[str],
        *,
        columns: Sequence[str] | None = None,
        sample_weight: str | None = None,
        offset: str | Sequence[str] | None = None,
        eval_set: Any = None,
        sample_rows: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Fit to a Parquet file, a folder of them or a pyarrow dataset, in bounded memory.

        `target`, `sample_weight` and `offset` name columns, and `columns` the features: by default
        all the others. `eval_set` is a second source. Trees and column statistics are fitted on
        `sample_rows` random rows. With `checkpoint_dir`, the same call resumes a killed run. Under
        `torchrun`, the processes share the work and end with the same model.
        """
        from ..tables.parquet import Source

        data = Source(source)
        held = None if eval_set is None else Source(eval_set, "eval_set")
        roles = assign_roles(data, held, columns, target, sample_weight, offset)
        if sample_rows is None:
            sample_rows = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // len(roles.columns), 2000))
        size = settings.whole("sample_rows", sample_rows, 1, limits.MAX_ROWS // 4)
        recipe, device = self._recipe(data.n_rows), settings.device(_own_device(self.device))
        ranks = join(device)
        if len(set(ranks.gather(lambda: (data.n_rows, *roles.columns)))) > 1:
            raise ValueError("every rank must be given the same source: each takes its own share")
        seed = ranks.lead(lambda: int(settings.random(self.random_state).integers(2**63)))
        checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir, seed, ranks)
        if checkpoints:
            checkpoints.insist("settings", self._settings(roles, size))
        rng = np.random.default_rng(checkpoints.run["seed"] if checkpoints else seed)

        rows = draw(data, roles, size, is_classifier(self), self.categorical_features, rng, ranks)
        X, y, weight, offsets = roles.split(data.sample(roles.columns, rows, ranks))
        with _located("a sample of source"):
            task = self._task(y, weight)
            outcome = task.read(y, weight, offsets)
        start = partial(Streaming, ranks=ranks, checkpoints=checkpoints)
        with (
            tempfile.TemporaryFile() as file,
            self._fitting(X, task, outcome, recipe, device, rng, start) as run,
        ):

            def read(table: Any) -> tuple[Tensor, Outcome]:
                X, *given = roles.split(table)
                outcome = task.read(*given)
                return matrix(run.design.reader, X, type(self).__name__, outcome), outcome

            facts = {"columns": json.dumps(run.design.reader.to_json())}
            facts["classes"] = repr(task.classes.tolist())
            if held:
                chosen = draw(
                    held, roles, size, is_classifier(self), self.categorical_features, rng, ranks
                )
                x, outcome = read(held.sample(roles.columns, chosen, ranks))
                run.add_eval_set(x, outcome)
                facts["eval_set"] = str(digest(0, x.numpy(), *outcome))
            shares = ranks.gather(lambda: run.fill(file, data, roles, rows, read))
            run.n_rows, hashed = map(sum, zip(*shares, strict=True))
            facts["rows"] = str(hashed % 2**64)
            if checkpoints:
                estimator = getattr(self, "estimator", None)
                if estimator is not None and ensembles.is_frozen(estimator):
                    forest = ensembles.read_frozen(estimator, X)[0]
                    facts["estimator"] = model_file.checksum("", forest.state())
                checkpoints.insist(
                    "data", {k: model_file.checksum(v, {}) for k, v in facts.items()}
                )
            self._train(run)
        return self

    def _settings(self, roles: Roles, sample_rows: int) -> dict[str, str]:
        values = saving.parameters(self, deep=True) | roles._asdict()
        values |= {"model": type(self).__name__, "sample_rows": sample_rows}
        # These only say when to stop, so a resumed fit may go further than first planned.
        values |= dict.fromkeys(["max_epochs", "patience", "n_networks", "verbose"])
        return {name: json.dumps(value) for name, value in values.items()}


@dataclass(kw_only=True, eq=False)
class Streaming(Fitting):
    """A fit whose `table` is only a sample. Training adds every row that the sample lacks."""

    checkpoints: Checkpoints | None

    def __post_init__(self) -> None:
        # Sums may round differently on other machines, so the first rank's results hold.
        self.target, normal = self.ranks.lead(
            lambda: (self.target, self.design.normalizer.state_dict())
        )
        self.design.normalizer.load_state_dict(normal)
        super().__post_init__()
        self.n_rows = 0
        self._places: dict[torch.nn.Module, tuple[int, dict[str, Any] | None]] = {}

    def fill(
        self,
        file: IO[bytes],
        data: Source,
        roles: Roles,
        sampled: np.ndarray,
        read: Callable[[Any], tuple[Tensor, Outcome]],
    ) -> tuple[int, int]:
        """Write this rank's rows to `file`. Returns how many have weight, and a hash of all."""
        from ..tables.parquet import within

        rng = np.random.default_rng([int(self.rng.integers(2**63)), self.ranks.rank])
        self.spill, total = Spill(file, self.table, rng), 0
        unit = self.outcome.weight[self.rows].mean()
        for first, table in data.chunks(roles.columns, self.ranks):
            with _located(f"the rows of source from {first} on"):
                x, outcome = read(table)
            if self.checkpoints:
                total += digest(first, x.numpy(), *outcome)
            # A row's tag is its place in the sample, or else -1.
            tags, inside = np.full(len(x), -1), within(sampled, first, len(x))
            tags[sampled[inside] - first] = np.arange(inside.start, inside.stop)
            batch, kept = self.prepare(x, self.target.scaled(outcome, unit)), outcome.weight > 0
            if not kept.all():
                batch = batch.take(torch.from_numpy(np.flatnonzero(kept)).to(self.device))
            self.spill.add(batch, tags[kept])
        self.spill.flush()
        return sum(self.spill.blocks), total

    def build(self, architecture: dict[str, Any], state: Mapping[str, Tensor]) -> Member:
        index = len(self._places)
        saved = self.checkpoints.read(index) if self.checkpoints else None
        # Trees grown again, or on another rank, might differ from those that the weights are for.
        if saved:
            architecture, state = saved["architecture"], {**state, **saved["trainer"]["network"]}
        else:
            architecture, state = self.ranks.lead(lambda: (architecture, _on_cpu(state)))
        member = super().build(architecture, state)
        self._places[member.network] = index, saved
        return member

    def train(
        self, member: Member, rows: np.ndarray, validation_rows: np.ndarray, recipe: Recipe
    ) -> None:
        trainer, network = self.trainer(member, recipe), member.network
        index, saved = self._places[network]
        if saved:
            trainer.load_state_dict(saved.pop("trainer"))
        if trainer.epoch > recipe.max_epochs:
            raise ValueError(
                f"the checkpoint has {trainer.epoch} epochs, and max_epochs is "
                f"{recipe.max_epochs}. Raise it, or choose another checkpoint_dir."
            )

        def save(history: list[dict[str, Any]]) -> None:
            if self.checkpoints:
                state = {"trainer": trainer.state_dict(), "history": history}
                self.checkpoints.write(index, state | {"architecture": member.architecture})

        skip = np.ones(len(self.outcome.y) + 1, bool)
        skip[rows] = skip[-1] = False
        total = self.n_rows - len(self.rows) + len(rows)
        count = -(-total // recipe.batch_size)
        mean_rows = total / count / self.ranks.size
        batches = SpillBatches(self.spill, skip, count, mean_rows, trainer.generator)
        earlier = saved["history"] if saved else []
        self.run(member, trainer, batches, self.batches(validation_rows) or None, earlier, save)
        # The same steps may round differently on other machines.
        network.load_state_dict(self.ranks.lead(lambda: _on_cpu(network.state_dict())))


def _on_cpu(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in state.items()}


def _own_device(device: Any) -> Any:
    """Under `torchrun`, a GPU without an index is the one that goes with this process."""
    wants_gpu = str(settings.device(device) if device == "auto" else device) == "cuda"
    return (
        f"cuda:{os.environ['LOCAL_RANK']}" if wants_gpu and "LOCAL_RANK" in os.environ else device
    )


@contextmanager
def _located(where: str) -> Iterator[None]:
    """The checks count rows from the start of what they are given, so say what that was."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {where}: {error}") from None
