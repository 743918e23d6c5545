"""One family on one fold, from its start to its outputs on the rows that it never saw."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..networks.monotone import Monotone
from ..networks.weights import Drawn
from ..training.batches import Batches
from ..training.clock import Turn
from ..training.loop import Epoch, Recipe, Trainer
from ..training.ranks import ALONE, Ranks
from .design import FitOptions
from .families import Family
from .folds import Fold

_TRIAL_ROWS = 2048


@dataclass(eq=False)
class Member:
    """Training fills in `network`, `history` and `outputs`, so Ctrl-C loses none of them."""

    family: Family
    fold: Fold
    rng: np.random.Generator
    options: FitOptions
    # Its place among the networks that are trained by gradient descent.
    number: int
    network: torch.nn.Module = field(init=False)
    history: list[dict[str, Any]] = field(default_factory=list)
    # On `fold.validation_sample()`, where there is a blend to fit.
    outputs: Tensor | None = None
    finished: bool = False
    given_up: bool = False
    turn: Turn = field(init=False)

    def __post_init__(self) -> None:
        self.turn = Turn(self.options.clock)

    def start(self) -> torch.nn.Module:
        """The untrained network, on the CPU."""
        network: torch.nn.Module = self.family.start(self.fold, self.rng)
        if self.family.recipe and (steps := self.fold.design.steps):
            network = Monotone(network, steps, Drawn(int(self.rng.integers(2**63))))
        return network.to("cpu", torch.float32)

    def trainer(self, recipe: Recipe, ranks: Ranks = ALONE) -> Trainer:
        device = self.fold.design.device
        generator = torch.Generator(device).manual_seed(int(self.rng.integers(2**63)))
        return Trainer(self.network, self.fold.table.objective, recipe, generator, ranks)

    def run(
        self, trainer: Trainer, batches: Batches, after_epoch: Callable[[], None] | None = None
    ) -> None:
        target, validation = self.fold.design.target, self.fold.validation_rows
        bar = tqdm(
            total=trainer.recipe.max_epochs,
            initial=trainer.epoch,
            desc=f"network {self.number + 1}",
            unit="epoch",
            disable=not self.options.verbose or trainer.ranks.rank > 0,
        )

        def note(epoch: Epoch) -> bool:
            losses = {
                name: target.in_units(values)
                for name in ("train_loss", "valid_loss")
                if (values := getattr(epoch, name)) is not None
            }
            self.history.append({"network": self.number, "epoch": epoch.number, **losses})
            bar.set_postfix(losses, refresh=False)
            bar.update()
            if after_epoch:
                after_epoch()
            stops = self.options.stops
            return stops is not None and trainer.ranks.lead(lambda: stops(self.history[-1]))

        with bar:
            trainer.run(batches, self.fold.table.batches(validation) or None, note)


def train_in_memory(member: Member) -> None:
    fold, recipe = member.fold, member.family.recipe
    member.network = member.start().to(fold.design.device).eval()
    _book_predictions(member)
    if recipe:
        trainer = member.trainer(recipe)
        member.run(trainer, fold.table.batches(fold.rows, recipe.batch_size, trainer.generator))


def _book_predictions(member: Member) -> None:
    """After training, a member is validated twice, and predicts every row for the balance."""
    fold, table = member.fold, member.fold.table
    trial, held = fold.rows[:_TRIAL_ROWS], len(fold.validation_rows) or len(fold.rows)
    times = (
        2
        * (held + len(table.rows) * (fold.design.task.loss.balanced_on == "training"))
        / len(trial)
    )
    member.options.clock.book(lambda: table.outputs(member.network, table.take(trial)).cpu(), times)
