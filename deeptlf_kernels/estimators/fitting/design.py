"""From a raw table to what the members train on: a design, and the rows prepared by it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..networks.columns import Normalizer
from ..networks.deeptlf import Bits
from ..networks.features import grouped_codes
from ..networks.monotone import BENDS, Steps
from ..tables.readers import Reader, matrix
from ..tables.schema import Schema
from ..tables.targets import Outcome, largest_weight
from ..training.batches import Batch, DeviceBatches, chunk_rows
from ..training.clock import Clock
from ..training.loss import Objective
from ..training.target import Target
from . import ensembles, priors
from .booster import Grown
from .constraints import make_steps, read_signs, require_ordered
from .cross_fitting import Learned
from .derived import derive
from .options import FitOptions
from .splitting import Splitting
from .task import Task

# The rows on which a pass is timed.
_TRIAL_ROWS = 2048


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
    bits: Bits  # of a frozen ensemble, if any
    learned: Learned | None = None
    # Those of an ensemble that is to be fitted, from the numbers of the rows that it may learn.
    cloned: Callable[[np.ndarray], Bits] | None = None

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
        dense, codes = self.normalized(x)
        given = None if blocks is None else torch.from_numpy(blocks).to(self.device)
        codes = grouped_codes(codes, self.normalizer.n_codes, x, given)
        return Batch((x, dense, codes), y, weight[:, None], offset)

    def normalized(self, x: Tensor) -> list[Tensor]:
        return [*map(torch.cat, zip(*map(self.normalizer, x.split(chunk_rows())), strict=True))]


def fit_design(
    X: Any,
    task: Task,
    outcome: Outcome,
    options: FitOptions,
    rng: np.random.Generator,
    blocks: np.ndarray | None = None,
) -> tuple[Design, Tensor]:
    """The design, and X as a tensor. `blocks` are those of a `Splitting`."""
    given, forest, leaking = options.ensemble, None, list[int]()
    reader: Reader
    if given and given.frozen:
        forest, reader, leaking = ensembles.read_frozen(given, X)
    else:
        # A label seen once cannot be learned. Taking it as unseen also disarms identifiers.
        missing = ensembles.missing_of(given.estimator) if given else None
        reader = Schema.fit(X, options.categorical_features, 2, missing, options.text_features)
    signs = read_signs(options.monotonic_cst, reader.names)
    for j in signs:
        require_ordered(j, reader)
    # An ensemble's own settings may have an entry for each column of X, and no more. And through
    # its weekday, a constrained date could move the prediction either way.
    if isinstance(reader, Schema) and not given:
        reader = reader.with_calendar(X, outcome.y, but=signs)
    x, bits, cloned = matrix(reader, X, options.owner, outcome), Bits.none(), None
    if given and forest is not None:
        bits = priors.bits(Grown(forest), x, given.unique, given.normalize)
    elif given:
        cloned = _cloned(given, x, task, outcome, int(rng.integers(2**31)))

    target, learned = task.target(outcome, options.has_offset), None
    if isinstance(reader, Schema):
        reader, x, learned = derive(reader, X, x, outcome, target, blocks, signs, options)
    n_labels = reader.n_labels if options.use_columns else []
    steps, device = make_steps(signs, x, target), options.device
    normalizer = Normalizer.fit(x, n_labels, options.embedding_size, unread={*signs, *leaking})
    normalizer.to(device)
    return Design(task, reader, normalizer, target, device, signs, steps, bits, learned, cloned), x


def _cloned(
    given: ensembles.GivenEnsemble, x: Tensor, task: Task, outcome: Outcome, seed: int
) -> Callable[[np.ndarray], Bits]:
    """Splits that were chosen on validation rows would flatter. Equal rows share one fit."""

    @cache
    def fitted(mask: bytes) -> Bits:
        used, y = np.frombuffer(mask, bool), outcome.y[:, 0]
        # A class that these rows lack keeps its code, by rows of no weight.
        kept = used | ~np.isin(y, y[used]) if task.loss.classifies else used
        own = Outcome(*(part[kept] for part in outcome._replace(weight=outcome.weight * used)))
        forest = ensembles.fit_clone(given.estimator, x.numpy()[kept], task, own, seed)
        return priors.bits(Grown(forest), x, given.unique, given.normalize)

    return lambda rows: fitted(np.isin(np.arange(len(x)), rows).tobytes())


class TrainingSet:
    """The rows of X, then those of any `eval_set`, on the device.

    `rows` and `eval_rows` are the ones of each that have weight. `outcome` is not scaled, and
    `tables` are the one or two as they were given, for a scorer.
    """

    def __init__(
        self,
        design: Design,
        x: Tensor,
        outcome: Outcome,
        held: tuple[Tensor, Outcome] | None,
        splitting: Splitting,
        clock: Clock,
        tables: Sequence[Any] = (),
    ) -> None:
        self.outcome, self.tables, self.n_rows = outcome, tables, len(x)
        self.design, self.splitting, self.clock = design, splitting, clock
        self.batch = design.prepare(x, outcome, blocks=splitting.blocks)
        self.combined = design.reader.combined if isinstance(design.reader, Schema) else None
        self.objective: Objective = design.target.objective(design.device)
        self.strata = design.task.loss.strata(outcome.y)
        self.rows, self.eval_rows = np.flatnonzero(outcome.weight), np.empty(0, np.int64)
        if held:
            largest_weight("eval_set", held[1].weight)
            self.outcome = Outcome(*map(_joined, outcome, held[1]))
            self.eval_rows = len(x) + np.flatnonzero(held[1].weight)
            self.batch = Batch.join([self.batch, design.prepare(*held, whose="eval_set's ")])
        self.trial = self.take(self.rows[: min(_TRIAL_ROWS, chunk_rows(design.target.n_outputs))])

    def learned_from(self, rows: np.ndarray) -> TrainingSet:
        """The same, with the columns that were learned from y now learned from `rows` alone."""
        learned, (x, _, codes) = self.design.learned, self.batch.inputs
        if learned is None or np.isin(self.rows, rows).all():
            return self
        own, x, seen = copy.copy(self), x.clone(), learned.evidence.of(rows)
        stored, values = zip(*(learn(seen) for learn in learned.learners), strict=True)
        x[: self.n_rows, learned.columns] = torch.from_numpy(np.hstack(values)).to(x)
        if self.combined and self.combined.crosses:
            own.combined = replace(self.combined, table=stored[-1])
        own.batch = self.batch._replace(inputs=(x, self.design.normalized(x)[0], codes))
        return own

    def book_losses(self, n_rows: int) -> None:
        """Set aside the time to work out the loss of so many rows, in float64."""
        rows = self.trial.outcome_on_cpu()
        output = torch.zeros(len(rows.weight), self.design.target.n_outputs, dtype=torch.float64)
        self.clock.book(lambda: self.objective.mean(output, rows), n_rows / len(output))

    def take(self, rows: np.ndarray) -> Batch:
        return self.batch.take(torch.from_numpy(rows).to(self.design.device))

    def batches(
        self, rows: np.ndarray, size: int | None = None, generator: torch.Generator | None = None
    ) -> DeviceBatches:
        size = size or chunk_rows(self.design.target.n_outputs)
        index = torch.from_numpy(rows).to(self.design.device)
        return DeviceBatches(self.batch, index, size, generator)

    @torch.no_grad()
    def outputs(self, network: Callable[..., Tensor], rows: Batch) -> Tensor:
        chunks = rows.split(chunk_rows(self.design.target.n_outputs))
        return torch.cat([network(*chunk.inputs) for chunk in chunks])


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One of two offsets may be a single column that stands for all."""
    shape = max(first.shape[1:], second.shape[1:])
    return np.concatenate([np.broadcast_to(part, (len(part), *shape)) for part in (first, second)])
