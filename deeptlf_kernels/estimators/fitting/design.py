"""What a fit settles before it trains: options from the parameters, and a design from the table."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..networks.columns import Normalizer
from ..networks.features import grouped_codes
from ..networks.monotone import BENDS, Steps
from ..tables.readers import Reader
from ..tables.targets import Outcome, largest_weight
from ..training.batches import Batch, DeviceBatches, chunk_rows
from ..training.clock import Clock
from ..training.loop import Recipe
from ..training.loss import Objective
from ..training.target import Target
from ..training.threads import Threads, conditions
from .constraints import make_steps, read_signs
from .splitting import Splitting
from .task import Task


class FitOptions(NamedTuple):
    """The parameters that all estimators share, checked."""

    recipe: Recipe
    n_folds: int
    validation_fraction: float
    embedding_size: int
    device: torch.device
    threads: Threads
    concurrent: bool  # whether members may train at the same time
    verbose: bool
    monotonic_cst: Any  # as it was given, since only the table can check it
    clock: Clock
    stops: Callable[[dict[str, Any]], bool] | None  # the user's callback

    def conditions(self) -> AbstractContextManager[None]:
        return conditions(self.threads.each(1), self.device)


@dataclass(frozen=True, eq=False)
class Design:
    """How rows reach the networks, and what their outputs stand for."""

    task: Task
    reader: Reader
    normalizer: Normalizer
    target: Target
    device: torch.device
    # The constrained columns, and the only way by which they reach a network.
    signs: dict[int, int]
    steps: Steps | None

    @classmethod
    def fit(
        cls,
        reader: Reader,
        x: Tensor,
        task: Task,
        outcome: Outcome,
        options: FitOptions,
        columns: bool = True,
    ) -> Design:
        """Without `columns`, x reaches the networks only through a forest."""
        signs, target = read_signs(options.monotonic_cst, reader), task.target(outcome)
        n_labels, steps = reader.n_labels if columns else [], make_steps(signs, x, target)
        normalizer = Normalizer.fit(x, n_labels, options.embedding_size, unread=signs)
        return cls(
            task, reader, normalizer.to(options.device), target, options.device, signs, steps
        )

    @property
    def network_outputs(self) -> int:
        return self.target.n_outputs + (BENDS if self.steps else 0)

    def prepare(
        self,
        x: Tensor,
        outcome: Outcome,
        weight_unit: float | None = None,
        blocks: np.ndarray | None = None,
        whose: str = "",
    ) -> Batch:
        """Rows as the networks take them, on the device."""
        scaled = self.target.scaled(outcome, weight_unit, whose)
        y, weight, offset = (torch.from_numpy(a).to(self.device) for a in scaled)
        x = x.to(self.device)
        normal = zip(*map(self.normalizer, x.split(chunk_rows())), strict=True)
        dense, codes = map(torch.cat, normal)
        given = None if blocks is None else torch.from_numpy(blocks).to(self.device)
        codes = grouped_codes(codes, self.normalizer.n_codes, x, given)
        return Batch((x, dense, codes), y, weight[:, None], offset)


class TrainingSet:
    """The rows of X, then those of any `eval_set`, on the device.

    `rows` and `eval_rows` are the ones of each that have weight.
    """

    def __init__(
        self,
        design: Design,
        x: Tensor,
        outcome: Outcome,
        held: tuple[Tensor, Outcome] | None,
        splitting: Splitting,
    ) -> None:
        self.design, self.splitting = design, splitting
        self.batch = design.prepare(x, outcome, blocks=splitting.blocks)
        self.objective: Objective = design.target.objective(design.device)
        self.strata = design.task.loss.strata(outcome.y)
        self.rows, self.eval_rows = np.flatnonzero(outcome.weight), np.empty(0, np.int64)
        if held:
            largest_weight("eval_set", held[1].weight)
            self.eval_rows = len(x) + np.flatnonzero(held[1].weight)
            self.batch = Batch.join([self.batch, design.prepare(*held, whose="eval_set's ")])

    def take(self, rows: np.ndarray) -> Batch:
        return self.batch.take(torch.from_numpy(rows).to(self.design.device))

    def batches(
        self, rows: np.ndarray, size: int | None = None, generator: torch.Generator | None = None
    ) -> DeviceBatches:
        size = size or chunk_rows(self.design.target.n_outputs)
        index = torch.from_numpy(rows).to(self.design.device)
        return DeviceBatches(self.batch, index, size, generator)

    @torch.no_grad()
    def outputs(self, network: torch.nn.Module, rows: Batch) -> Tensor:
        chunks = rows.split(chunk_rows(self.design.target.n_outputs))
        return torch.cat([network(*chunk.inputs) for chunk in chunks])
