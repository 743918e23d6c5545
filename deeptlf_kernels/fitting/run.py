"""A fit in progress: the table, read once, and the members trained on it so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..networks.columns import Normalizer
from ..tables.readers import Reader
from ..tables.targets import Outcome, Task, largest_weight
from ..training.batches import Batch, Batches, DeviceBatches
from ..training.loop import Epoch, Recipe, Trainer
from ..training.ranks import ALONE, Ranks
from .splits import rotating_splits
from .target import Target

# Rows run at once outside training. More would only spill out of the cache.
CHUNK_ROWS = 4096


class Design(NamedTuple):
    """All that a fit settles before it trains. `_network` takes the last three."""

    reader: Reader
    x: Tensor
    normalizer: Normalizer
    architecture: dict[str, Any]
    state: dict[str, Tensor]


class Member(NamedTuple):
    """A network, and the JSON from which `_network` builds it again."""

    network: torch.nn.Module
    architecture: dict[str, Any]


@dataclass(kw_only=True, eq=False)
class Fitting:
    """What a family's `_train` works with. The model is made of `members` and `state`.

    `table` is on the device, with the target scaled for the networks. It holds the rows of X, then
    those of any `eval_set`; `rows` and `eval_rows` are the ones of each that have weight.
    """

    design: Design
    target: Target
    task: Task
    outcome: Outcome
    recipe: Recipe
    builder: Callable[[dict[str, Any], Mapping[str, Tensor], int], torch.nn.Module]
    device: torch.device
    rng: np.random.Generator
    verbose: bool
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        self.design.normalizer.to(self.device)
        self.table = self.prepare(self.design.x, self.target.scaled(self.outcome))
        self.rows, self.eval_rows = np.flatnonzero(self.outcome.weight), np.empty(0, np.int64)
        self.members: list[Member] = []
        self.state: dict[str, Tensor] = {}
        self.history: list[dict[str, Any]] = []

    def prepare(self, x: Tensor, scaled: Outcome) -> Batch:
        """Rows as the networks take them, on the device."""
        y, weight, offset = (torch.from_numpy(a).to(self.device) for a in scaled)
        x = x.to(self.device)
        normal = zip(*map(self.design.normalizer, x.split(CHUNK_ROWS)), strict=True)
        return Batch((x, *map(torch.cat, normal)), y, weight[:, None], offset)

    def add_eval_set(self, x: Tensor, outcome: Outcome) -> None:
        largest_weight("eval_set", outcome.weight)
        self.eval_rows = len(self.table.target) + np.flatnonzero(outcome.weight)
        self.table = Batch.join([self.table, self.prepare(x, self.target.scaled(outcome))])

    def splits(self, fraction: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Endless (training, validation) rows: each next `fraction`, or else the `eval_set`."""
        while len(self.eval_rows):
            yield self.rows, self.eval_rows
        strata = self.outcome.y[:, 0] * self.target.loss.classifies
        yield from rotating_splits(strata, self.rows, fraction, self.rng)

    def take(self, rows: np.ndarray) -> Batch:
        return self.table.take(torch.from_numpy(rows).to(self.device))

    def build(self, architecture: dict[str, Any], state: Mapping[str, Tensor]) -> Member:
        """A new member on the device, from the family's `_network`."""
        network = self.builder(architecture, state, int(self.rng.integers(2**63)))
        return Member(network.to(self.device), architecture)

    def train(
        self, member: Member, rows: np.ndarray, validation_rows: np.ndarray, recipe: Recipe
    ) -> None:
        """Train `member` in place, and note its epochs in `history`."""
        trainer = self.trainer(member, recipe)
        batches = self.batches(rows, recipe.batch_size, trainer.generator)
        self.run(member, trainer, batches, self.batches(validation_rows) or None)

    @torch.no_grad()
    def outputs(self, member: Member, rows: np.ndarray) -> Tensor:
        """`[rows, n_outputs]`, to be judged by `target.loss` against `take(rows)`."""
        chunks = zip(*(t.split(CHUNK_ROWS) for t in self.take(rows).inputs), strict=True)
        network = member.network.eval()
        return torch.cat([network(*inputs) for inputs in chunks])

    def batches(
        self, rows: np.ndarray, size: int = CHUNK_ROWS, generator: torch.Generator | None = None
    ) -> DeviceBatches:
        return DeviceBatches(self.table, torch.from_numpy(rows).to(self.device), size, generator)

    def trainer(self, member: Member, recipe: Recipe) -> Trainer:
        generator = torch.Generator(self.device).manual_seed(int(self.rng.integers(2**63)))
        return Trainer(member.network, self.target.loss, recipe, generator, self.ranks)

    def run(
        self,
        member: Member,
        trainer: Trainer,
        batches: Batches,
        validation: Batches | None,
        earlier: Sequence[dict[str, Any]] = (),
        after_epoch: Callable[[list[dict[str, Any]]], None] | None = None,
    ) -> None:
        """`earlier` is the history of a resumed trainer, as `after_epoch` was last given it."""
        first = len(self.history)
        index = self.history[-1]["network"] + 1 if self.history else 0
        name, total = f"network {index + 1}", trainer.recipe.max_epochs
        self.history += earlier
        quiet = not self.verbose or self.ranks.rank > 0
        bar = tqdm(total=total, initial=trainer.epoch, desc=name, unit="epoch", disable=quiet)

        def note(epoch: Epoch) -> None:
            losses = {
                name: self.target.loss.in_units(values, self.target.scale)
                for name in ("train_loss", "valid_loss")
                if (values := getattr(epoch, name)) is not None
            }
            self.history.append({"network": index, "epoch": epoch.number, **losses})
            bar.set_postfix(losses, refresh=False)
            bar.update()
            if after_epoch:
                after_epoch(self.history[first:])

        try:
            trainer.run(batches, validation, note)
        except KeyboardInterrupt:
            # A half-trained network would only spoil the finished ones.
            if self.members:
                del self.history[first:]
            elif trainer.best_epoch:
                self.members.append(member)
            raise
        finally:
            bar.close()
