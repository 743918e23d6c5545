"""The training loop."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batches import Batch, Batches
from .losses import Loss
from .optimizers import Stepper

# Averaging reads every weight twice, and neighbouring steps differ too little to repay that.
_AVERAGE_EVERY = 4


class Schedule(NamedTuple):
    """`averaging` is the memory, in epochs, of the moving average of the weights; 0 for none."""

    max_epochs: int
    patience: int
    averaging: float


class Epoch(NamedTuple):
    """One finished epoch, counted from 1, with its mean losses per target."""

    number: int
    train_loss: np.ndarray
    valid_loss: np.ndarray | None


def train(
    network: torch.nn.Module,
    loss: Loss,
    stepper: Stepper,
    batches: Batches,
    validation: Batches | None,
    schedule: Schedule,
    generator: torch.Generator,
    on_epoch: Callable[[Epoch], None],
) -> None:
    """Train `network(*inputs, generator=generator)`, and leave it with its best epoch's weights.

    The best epoch has the lowest loss on `validation`, or is the last if there is none. Its weights
    are restored however training ends, so they survive Ctrl-C.
    """
    weights: list[Tensor] = list(network.parameters())
    judged = copy.deepcopy(network) if schedule.averaging else network
    averages: list[Tensor] = list(judged.parameters())
    best = [weight.detach().clone() for weight in weights]
    best_loss, best_epoch, steps = math.inf, 0, 0
    start = float(evaluate(network, loss, batches if validation is None else validation).mean())
    try:
        for epoch in range(1, schedule.max_epochs + 1):
            network.train()
            running = _Mean()
            for i, batch in enumerate(batches):
                stepper.step(lambda b=batch, m=running: m.add(loss, network, b, generator))  # type: ignore[misc]
                steps += 1
                if schedule.averaging and (len(batches) - 1 - i) % _AVERAGE_EVERY == 0:
                    # A short memory at first, so that the random start is soon forgotten.
                    memory = min(schedule.averaging * len(batches), steps / 3)
                    stride = min(_AVERAGE_EVERY, i + 1)
                    with torch.no_grad():
                        torch._foreach_lerp_(averages, weights, -math.expm1(-stride / memory))
            train_loss = running.result()
            valid_loss = None if validation is None else evaluate(judged, loss, validation)
            if not np.isfinite(train_loss).all():
                raise _diverged(f"is {train_loss.mean()} in epoch {epoch}")
            if valid_loss is None or valid_loss.mean() < best_loss:
                # One assignment, so that an interrupt cannot leave a mix of two epochs.
                best = [average.detach().clone() for average in averages]
                best_loss, best_epoch = math.inf if valid_loss is None else valid_loss.mean(), epoch
            on_epoch(Epoch(epoch, train_loss, valid_loss))
            if epoch - best_epoch >= schedule.patience:
                break
    finally:
        with torch.no_grad():
            torch._foreach_copy_(weights, best)
        network.zero_grad()
        network.eval()
    if validation is None:
        best_loss = evaluate(network, loss, batches).mean()
    # Adam's steps are bounded, so it can lose its way without ever reaching infinity.
    if not best_loss < 10 * (1 + abs(start)):
        raise _diverged(f"went from {start:.3g} to {best_loss:.3g}")


@torch.no_grad()
def evaluate(network: torch.nn.Module, loss: Loss, batches: Batches) -> np.ndarray:
    """The weighted mean loss of each target."""
    network.eval()
    running = _Mean()
    for batch in batches:
        running.add(loss, network, batch, None)
    return running.result()


class _Mean:
    """Sums stay on the device, so that only the end of an epoch waits for a GPU."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.weights: list[Tensor] = []

    def add(
        self, loss: Loss, network: torch.nn.Module, batch: Batch, generator: torch.Generator | None
    ) -> Tensor:
        """Count the batch, and return the objective to descend."""
        output = network(*batch.inputs, generator=generator)
        values = loss(output, batch.target, batch.offset) * batch.weight
        self.losses.append(values.detach().sum(0))
        self.weights.append(batch.weight.sum())
        return values.mean()

    def result(self) -> np.ndarray:
        mean = torch.stack(self.losses).sum(0) / torch.stack(self.weights).sum()
        return mean.numpy(force=True).astype(np.float64)


def _diverged(how: str) -> ValueError:
    return ValueError(
        f"training diverged: the loss {how}. Lower learning_rate, and check that any offset is on "
        "the link scale (the log of an exposure, for example)."
    )
