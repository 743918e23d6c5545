"""One family on one fold, from its start to its outputs on the rows that it never saw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..networks.monotone import Monotone
from ..networks.weights import Drawn
from ..ranks import ALONE, Ranks
from ..training.batches import Batches
from ..training.loop import Recipe, Trainer
from .families import Booster, Family, NeuroTree
from .folds import Fold, seed
from .hybrid_booster import Stopped
from .options import FitOptions
from .pruning import pruned

# About how often the blend works out the loss, for each family.
_BLEND_PASSES = 20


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
    # On `fold.validation_sample()`.
    outputs: Tensor | None = None
    best_epoch: int = 0
    finished: bool = False
    given_up: bool = False

    @property
    def name(self) -> str:
        """Its family's, which the Hybrid's two boosters share."""
        return self.family.architecture.family

    def show(self, share: float) -> None:
        """Tell the progress bar that this share of the training is done."""
        refit, fold = divmod(self.fold.number, self.options.n_folds)
        text = f"{'refit' if refit else 'fold'} {fold + 1}/{self.options.n_folds}, {self.name}"
        for entry in self.history[-1:]:
            last, value = [*entry.items()][-1]
            text += f", epoch {entry['epoch']}, {last}={value:.4g}"
        self.options.progress.advance(id(self), self.name, share, text)

    def start(self) -> torch.nn.Module:
        """The untrained network, on the CPU."""
        network: torch.nn.Module = self.family.start(self.fold, self.rng)
        if self.family.recipe and (steps := self.fold.design.steps):
            network = Monotone(network, steps, Drawn(seed(self.rng)))
        return network.to("cpu", torch.float32)

    def trainer(self, recipe: Recipe, ranks: Ranks = ALONE) -> Trainer:
        device = self.fold.design.device
        generator = torch.Generator(device).manual_seed(seed(self.rng))
        return Trainer(self.network, self.fold.data.objective, recipe, generator, ranks)

    def run(
        self, trainer: Trainer, batches: Batches, after_epoch: Callable[[], None] | None = None
    ) -> None:
        fold, recipe, lead = self.fold, trainer.recipe, trainer.ranks.lead
        names = {"network": self.number, "family": self.name, "fold": fold.number}
        rows, metric = fold.score and fold.validation_sample(), fold.score

        def score(network: torch.nn.Module) -> float:
            assert rows and metric
            return lead(lambda: metric(fold.data.outputs(network, rows)))

        def note(valid_score: float = 0, **scaled: np.ndarray | None) -> bool:
            values = {k: fold.design.target.in_units(v) for k, v in scaled.items() if v is not None}
            values |= {"valid_score": valid_score} if rows else {}
            self.history.append({**names, "epoch": trainer.epoch, **values})
            # It will end between the last epoch that patience allows and the last of all.
            ends = recipe.last_epoch(trainer.best_epoch) + min(recipe.max_epochs, recipe.stop_epoch)
            self.show(min(2 * trainer.epoch / ends, 0.99))
            if after_epoch:
                after_epoch()
            callback = self.options.callback
            return callback is not None and lead(lambda: callback(self.history[-1]))

        validation = fold.data.batches(fold.validation_rows) or None
        trainer.run(batches, validation, note, fold.alarm(), score if rows else None)
        self.best_epoch = trainer.best_epoch


def train_in_memory(member: Member) -> None:
    fold, recipe = member.fold, member.family.recipe
    member.network = member.start().to(fold.design.device).eval()
    _book_passes(member)
    if recipe:
        trainer = member.trainer(recipe)
        member.run(trainer, fold.data.batches(fold.rows, recipe.batch_size, trainer.generator))
    if isinstance(member.family, NeuroTree):
        member.network = pruned(member.network, member.family.architecture, fold)


def as_long_as(members: Sequence[Member]) -> Family:
    """Their family, set to train as long as they did. One of more rows has more say in that."""
    first, rows = members[0], [len(member.fold.rows) for member in members]
    if isinstance(first.family, Booster):
        boosters: list[Any] = [member.network for member in members]
        trees = np.average([len(booster.tree_output) for booster in boosters], weights=rows)
        rounds = round(trees / first.fold.design.task.width)
        return replace(first.family, stopped=Stopped(rounds, boosters[0].bias))
    epochs = round(np.average([member.best_epoch for member in members], weights=rows))
    return replace(first.family, recipe=first.family.recipe._replace(stop_epoch=epochs))


def _book_passes(member: Member) -> None:
    """After training it is validated twice and blended, and serves the balance and the review."""
    fold, data = member.fold, member.fold.data
    n_held = len(fold.validation_rows)
    if member.options.blended:
        data.book_losses(_BLEND_PASSES * n_held)
    balanced = fold.design.task.loss.balanced_on == "training" and not (
        data.splitting.refit and n_held
    )
    n_rows = 2 * ((n_held or len(fold.rows)) + balanced * len(data.rows))
    shuffled = min(fold.n_shuffled, (n_held or len(fold.rows)) * len(fold.design.reader.names))
    data.book_losses(2 * (shuffled + n_held))
    n_rows += 2 * shuffled
    data.clock.book(
        lambda: data.outputs(member.network, data.trial).cpu(), n_rows / len(data.trial.weight)
    )
