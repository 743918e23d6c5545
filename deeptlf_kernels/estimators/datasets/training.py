"""Training on a whole source, of which the fit's table is only a sample."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..fitting.design import Design, TrainingSet
from ..fitting.members import Member
from ..networks.committee import load_member
from ..networks.weights import Stored
from ..ranks import Ranks
from ..storage.checkpoints import Checkpoints, digest
from ..tables.targets import Outcome
from ..training.batches import chunk_rows
from ..training.spill import Spill, SpillBatches


def spill_rows(
    spill: Spill,
    chunks: Iterable[tuple[int, Tensor, Outcome]],
    design: Design,
    sampled: np.ndarray,
    weight_unit: float,
    hashed: bool,
) -> int:
    """Write the numbered `chunks` but for their rows of no weight, and return a hash of all.

    A row's tag is its place among the `sampled` rows, or else -1.
    """
    from ..tables.parquet import within

    total = 0
    for first, x, outcome in chunks:
        if hashed:
            total += digest(first, x.numpy(), *outcome)
        tags, inside = np.full(len(x), -1), within(sampled, first, len(x))
        tags[sampled[inside] - first] = np.arange(inside.start, inside.stop)
        batch, kept = design.prepare(x, outcome, weight_unit), outcome.weight > 0
        if not kept.all():
            batch = batch.take(torch.from_numpy(np.flatnonzero(kept)).to(design.device))
        spill.add(batch, tags[kept])
    spill.flush()
    return total


@dataclass(frozen=True)
class Streamed:
    """Trains a member on its fold's rows, and on every row that the sample lacks."""

    spill: Spill
    n_rows: int  # in the spills of all ranks
    ranks: Ranks
    checkpoints: Checkpoints | None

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
        size, skip = (
            chunk_rows(data.design.target.n_outputs),
            np.zeros(len(data.strata) + 1, bool),
        )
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
