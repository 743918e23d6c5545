"""The training loop."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ranks import ALONE, Ranks
from .batches import Batch, Batches
from .loss import Objective
from .optimizers import Stepper

# Averaging reads every weight twice, and neighbouring steps differ too little to repay that.
_AVERAGE_EVERY = 4
_PROGRESS = ("epoch", "best_epoch", "start_loss", "best_loss", "best_score")


class Recipe(NamedTuple):
    """How one network is trained."""

    max_epochs: int
    patience: int
    # The memory, in epochs, of the moving average of the weights; 0 for none.
    averaging: float
    batch_size: int
    optimizer: Callable[..., torch.optim.Optimizer]
    learning_rate: float
    weight_decay: float
    optimizer_params: Mapping[str, Any]
    # Whether the learning rate falls in the second half of `max_epochs`, on a line to zero.
    annealed: bool = False
    # Further patience, as a share of the epochs that the best weights took. Late gains are rarer.
    lenience: float = 0.0
    # Where validation rows of another fit said to stop. The rate still falls as it did there.
    stop_epoch: float = math.inf

    def rate_factor(self, done: int) -> float:
        """The share of the learning rate for the epoch that follows so many."""
        return min(2 * (1 - done / self.max_epochs), 1) if self.annealed else 1

    def last_epoch(self, best_epoch: int) -> float:
        """Unless a later one is better."""
        patient = int(best_epoch * (1 + self.lenience)) + self.patience
        return min(patient, self.max_epochs, self.stop_epoch)


class Trainer:
    """Trains `network(*inputs, generator, fused)`, and leaves it with its best epoch's weights.

    The best epoch has the highest score and then the lowest validation loss, or is the last if
    there are no such rows.
    `generator` is seeded afresh for each epoch and rank, so a resumed run draws the same numbers.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        objective: Objective,
        recipe: Recipe,
        generator: torch.Generator,
        ranks: Ranks = ALONE,
    ) -> None:
        self.network, self.objective, self.recipe = network, objective, recipe
        self.generator, self.seed, self.ranks = generator, generator.initial_seed(), ranks
        self.parallel = ranks.parallel(network)
        self.stepper = Stepper(
            network.named_parameters(),
            recipe.optimizer,
            recipe.learning_rate,
            recipe.weight_decay,
            recipe.optimizer_params,
        )
        self.averaged = copy.deepcopy(network) if recipe.averaging else network
        self.weights = [weight.detach() for weight in network.parameters()]
        self.averages = [weight.detach() for weight in self.averaged.parameters()]
        self.best = [weight.clone() for weight in self.weights]
        self.epoch, self.best_epoch, self.start_loss, self.best_loss = 0, 0, math.inf, math.inf
        self.best_score = -math.inf

    def run(
        self,
        batches: Batches,
        validation: Batches | None,
        on_epoch: Callable[..., object],
        late: Callable[[], bool],
        score: Callable[[torch.nn.Module], float] | None = None,
    ) -> None:
        """The best weights are restored however this ends, so they survive Ctrl-C.

        It also ends once it is `late`, even within an epoch, and on a true result of `on_epoch`,
        which is given the mean `train_loss` and `valid_loss` of each target, and any `valid_score`.
        """
        recipe, monitored = self.recipe, validation or batches
        if not self.epoch:
            self.start_loss = float(self._evaluate(self.network, monitored).mean())
        try:
            while self.epoch < recipe.last_epoch(self.best_epoch):
                train_loss = self._train_epoch(batches, late)
                self.epoch += 1
                if not np.isfinite(train_loss).all():
                    raise _diverged(f"is {train_loss.mean()} in epoch {self.epoch}")
                valid_loss = (
                    None if validation is None else self._evaluate(self.averaged, validation)
                )
                value = score(self.averaged) if score else -math.inf
                loss = math.inf if valid_loss is None else float(valid_loss.mean())
                if valid_loss is None or (value, -loss) > (self.best_score, -self.best_loss):
                    # One assignment, so that an interrupt cannot leave a mix of two epochs.
                    self.best = [average.clone() for average in self.averages]
                    self.best_epoch, self.best_loss, self.best_score = self.epoch, loss, value
                scored = {"valid_score": value} if score else {}
                if on_epoch(train_loss=train_loss, valid_loss=valid_loss, **scored) or late():
                    break
        finally:
            for weight, best in zip(self.weights, self.best, strict=True):
                weight.copy_(best)
            self.network.zero_grad()
            self.network.eval()
        end = self.best_loss if validation else self._evaluate(self.network, monitored).mean()
        # Adam's steps are bounded, so it can lose its way without ever reaching infinity.
        if not end < 10 * (1 + abs(self.start_loss)):
            raise _diverged(f"went from {self.start_loss:.3g} to {end:.3g}")

    def state_dict(self) -> dict[str, Any]:
        """With the network itself, all that `run` needs to go on from the end of an epoch."""
        return {
            "averages": self.averages,
            "best": self.best,
            "optimizers": [optimizer.state_dict() for optimizer in self.stepper.optimizers],
            **{name: getattr(self, name) for name in _PROGRESS},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for own, saved in zip(
            self.averages + self.best, state["averages"] + state["best"], strict=True
        ):
            own.copy_(saved)
        for optimizer, saved in zip(self.stepper.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        vars(self).update({name: state[name] for name in _PROGRESS})

    def _train_epoch(self, batches: Batches, late: Callable[[], bool]) -> np.ndarray:
        self.parallel.train()
        entropy = np.random.SeedSequence([self.seed, self.epoch, self.ranks.rank])
        self.generator.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))
        recipe, count, running = self.recipe, len(batches), _Mean()
        self.stepper.set_rate_factor(recipe.rate_factor(self.epoch))
        for i, batch in enumerate(batches):
            running.add(*self._step(batch, batches.mean_rows))
            if recipe.averaging and (count - 1 - i) % _AVERAGE_EVERY == 0:
                # A short memory at first, so that the random start is soon forgotten.
                memory = min(recipe.averaging * count, (self.epoch * count + i + 1) / 3)
                share = -math.expm1(-min(_AVERAGE_EVERY, i + 1) / memory)
                for average, weight in zip(self.averages, self.weights, strict=True):
                    average.lerp_(weight, share)
            if i + 1 >= _AVERAGE_EVERY and late():
                break
        return running.result(self.ranks)

    def _step(self, batch: Batch, mean_rows: float) -> tuple[Tensor, Tensor]:
        """Returns each row's loss before the step, and its share of the batch's objective."""
        share = batch.weight / (mean_rows * batch.target.shape[1])
        # An optimizer that evaluates several times must see the same dropout each time.
        noise = None if self.stepper.fused else self.generator.get_state()
        evaluations: list[Tensor] = []

        def backward() -> Tensor | None:
            if evaluations and noise is not None:
                self.generator.set_state(noise)
            values = self.objective(
                self.parallel(*batch.inputs, generator=self.generator, fused=True), batch
            )
            # Handing `backward` the shares would import SymPy, which no `time_limit` can cut short.
            (values * share).sum().backward()
            evaluations.append(values.detach())
            if self.stepper.fused:
                return None
            # An optimizer that reads the objective must decide alike on all ranks.
            return self.ranks.sum((evaluations[-1] * share).sum()) / self.ranks.size

        self.stepper.step(backward)
        return evaluations[0], share

    @torch.no_grad()
    def _evaluate(self, network: torch.nn.Module, batches: Batches) -> np.ndarray:
        network.eval()
        running = _Mean()
        for batch in batches:
            # In float32, one wild target's loss would hide what all the other rows gained.
            dtype = torch.float32 if batch.target.is_mps else torch.float64
            output = network(*batch.inputs, generator=self.generator, fused=True)
            values = self.objective(output.to(dtype), batch)
            running.add(values, batch.weight.to(dtype))
        return running.result(self.ranks)


class _Mean:
    """A weighted mean per target. Sums stay on the device, so only `result` waits for a GPU."""

    def __init__(self) -> None:
        self.loss: Any = 0
        self.weight: Any = 0

    def add(self, values: Tensor, weight: Tensor) -> None:
        self.loss += (values * weight).sum(0)
        self.weight += weight.sum(0)

    def result(self, ranks: Ranks) -> np.ndarray:
        sums = ranks.sum(torch.cat([self.loss, self.weight]))
        return (sums[:-1] / sums[-1]).numpy(force=True).astype(np.float64)


def _diverged(how: str) -> ValueError:
    return ValueError(
        f"training diverged: the loss {how}. Lower learning_rate, and check that any offset is on "
        "the link scale (the log of an exposure, for example), and that a loss of your own is "
        "finite for every prediction."
    )
