"""Training on a whole source, of which the fit's table is only a sample."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fitting.design import Design, TrainingSet
from ..fitting.members import Member
from ..fitting.options import FitOptions
from ..networks.committee import load_member
from ..networks.weights import Stored
from ..ranks import Ranks
from ..storage.checkpoints import Checkpoints, digest
from ..storage.model_file import checksum
from ..storage.models import split_columns
from ..tables import cells
from ..tables.parquet import ParquetSource, within
from ..tables.schema import Schema
from ..tables.targets import Outcome
from ..training.batches import chunk_rows
from ..training.losses import OwnLoss
from ..training.spill import Spill, SpillBatches
from .roles import Roles


@dataclass
class Streamed:
    """Trains a member on its fold's rows, and on every row that the sample lacks."""

    spill: Spill
    ranks: Ranks
    checkpoints: Checkpoints | None
    n_rows: int = 0  # in the spills of all ranks
    digest: int = 0  # of the whole source, if there are checkpoints

    def fill(
        self,
        source: ParquetSource,
        roles: Roles,
        sampled: np.ndarray,
        design: Design,
        sample: tuple[Tensor, Outcome],
        owner: str,
    ) -> None:
        """Spill this rank's rows of any weight. A row's tag is its place in `sampled`, or -1."""
        weight_unit = sample[1].weight[sample[1].weight > 0].mean()

        def share() -> tuple[int, int]:
            total = 0
            for first, table in source.chunks(roles.columns, self.ranks):
                with located(f"the rows of source from {first} on"):
                    x, outcome = roles.read(design, source.as_written(table), owner)
                if self.checkpoints:
                    total += _digest(design, first, table, x, outcome)
                tags, inside = np.full(len(x), -1), within(sampled, first, len(x))
                tags[sampled[inside] - first] = np.arange(inside.start, inside.stop)
                # Only in the sample are these rows' learned columns free of their own y.
                x[sampled[inside] - first] = sample[0][inside]
                self.spill.add(design.prepare(x, outcome, weight_unit), tags, outcome.weight > 0)
            self.spill.flush()
            return sum(self.spill.blocks), total

        self.n_rows, self.digest = map(sum, zip(*self.ranks.gather(share), strict=True))

    def __call__(self, member: Member) -> None:
        design, recipe = member.fold.design, member.family.recipe
        assert recipe, "only a network that is trained by gradient descent can stream"
        saved = self.checkpoints.read(member.number) if self.checkpoints else None
        # Trees grown again, or on another rank, might differ from those that the weights are for.
        network = member.start()
        tensors = saved["tensors"] if saved else self.ranks.lead(lambda: _tensors(network))
        network = load_member(
            member.family.architecture, Stored(tensors), design.normalizer, design.target.n_outputs
        )
        member.network = network.to(design.device)
        trainer = member.trainer(recipe, self.ranks)
        if saved:
            trainer.load_state_dict(saved["trainer"])
            if trainer.epoch > recipe.max_epochs:
                raise ValueError(
                    f"the checkpoint has {trainer.epoch} epochs, and max_epochs is "
                    f"{recipe.max_epochs}. Raise it, or choose another checkpoint_dir."
                )
            member.history += saved["history"]

        def save() -> None:
            if self.checkpoints:
                state = {"trainer": trainer.state_dict(), "history": member.history}
                self.checkpoints.write(member.number, state | {"tensors": _tensors(network)})

        member.run(trainer, self._batches(member, recipe.batch_size, trainer.generator), save)
        # The same steps may round differently on other machines.
        own = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
        network.load_state_dict(self.ranks.lead(lambda: own))

    def all_rows(self, data: TrainingSet) -> SpillBatches:
        size, skip = chunk_rows(data.design.target.n_outputs), np.zeros(len(data.strata) + 1, bool)
        count, generator = sum(self.spill.blocks) // size + 1, torch.Generator(data.design.device)
        return SpillBatches(self.spill, skip, count, size, generator)

    def _batches(self, member: Member, size: int, generator: torch.Generator) -> SpillBatches:
        data, rows = member.fold.data, member.fold.rows
        skip = np.ones(len(data.strata) + 1, bool)
        skip[rows] = skip[-1] = False
        total = self.n_rows - len(data.rows) + len(rows)
        count = -(-total // size)
        return SpillBatches(self.spill, skip, count, total / count / self.ranks.size, generator)


def _tensors(network: torch.nn.Module) -> dict[str, Tensor]:
    """With the buffers that only training needs."""
    tensors = dict(network.named_buffers()) | network.state_dict()
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def agreed(design: Design, ranks: Ranks) -> Design:
    """Sums may round differently on other machines, so the first rank's results hold."""
    own = {name: tensor.cpu() for name, tensor in design.normalizer.state_dict().items()}
    shared = design.reader, design.target.center, design.target.scale, own
    reader, center, scale, normal = ranks.lead(lambda: shared)
    design.normalizer.load_state_dict(normal)
    return replace(design, reader=reader, target=replace(design.target, center=center, scale=scale))


def _digest(design: Design, first: int, table: Any, x: Tensor, outcome: Outcome) -> int:
    """With each text itself, since what is learned of it rounds differently on other machines."""
    values, reader = [x.numpy()], design.reader
    if isinstance(reader, Schema) and reader.words:
        values, columns = [x.numpy()[:, : len(reader.columns)]], reader.align(table)
        for found, rows in (columns[words.column].distinct() for words in reader.words):
            sums = [zlib.crc32(cells.label(cell).encode()) for cell in found]
            values.append(np.array([*sums, 0])[rows])
    return digest(first, *values, *outcome)


def facts(
    design: Design, options: FitOptions, held: tuple[Any, Tensor, Outcome] | None, rows_hash: int
) -> dict[str, str]:
    """What a checkpoint must have been made with."""
    columns, tables = split_columns(design.reader.to_json() | {"words": ()})
    found = {
        "columns": checksum(json.dumps(columns), tables),
        "classes": repr(design.task.classes.tolist()),
        "rows": str(rows_hash % 2**64),
    }
    if held:
        found["eval_set"] = str(_digest(design, 0, *held))
    if isinstance(own := design.target.loss, OwnLoss):
        # All lambdas have one name, so a function is known by what it makes of the sample.
        found["loss"] = " ".join(f"{value:.4g}" for value in (own.unit, *design.target.center))
    if options.ensemble and options.ensemble.frozen:
        found["estimator"] = checksum("", design.bits.forest.state())
    return {name: checksum(fact, {}) for name, fact in found.items()}


@contextmanager
def located(where: str) -> Iterator[None]:
    """The checks count rows from the start of what they are given, so say what that was."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {where}: {error}") from None
