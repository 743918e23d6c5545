"""From a prepared table to a fitted model: folds, members, blend, result."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...forest import Forest
from ..networks.committee import Committee
from ..serving.predictor import Predictor
from ..training.batches import Batch
from ..training.clock import Clock
from ..training.margins import Margins
from ..training.ranks import ALONE, Ranks
from ..training.threads import run_all
from .balance import balanced
from .blend import blend, contenders
from .design import FitOptions, TrainingSet
from .families import Family
from .fitted import Fitted
from .folds import Fold, branch, make_folds
from .members import Member, train_in_memory


class Lineup(NamedTuple):
    """The families that train on each fold. Unless they are `blended`, all count equally."""

    families: Sequence[Family]
    blended: bool = False
    # The user's own forest, if it was taken as it is.
    frozen: Forest | None = None


def fit_committee(
    table: TrainingSet,
    lineup: Lineup,
    options: FitOptions,
    rng: np.random.Generator,
    train: Callable[[Member], None] = train_in_memory,
    all_rows: Any = None,
    ranks: Ranks = ALONE,
) -> tuple[Fitted, KeyboardInterrupt | None]:
    """After Ctrl-C, the model of the members so far, and the interrupt for the caller to raise."""
    folds = list(
        itertools.islice(make_folds(table, options.validation_fraction, rng), options.n_folds)
    )
    members: list[Member] = []
    try:
        for group in _groups(folds, lineup, options):
            members += group
            _train(group, lineup, options, train)
            if any(member.turn.hurried for member in group):
                break
        weights = _weights(_in_time(members, options.clock))
        fitted = _result(table, members, weights)
        fitted.place(options.device)
        validated = {m: w for m, w in weights.items() if len(m.fold.validation_rows)}
        margins = Margins(lambda: False, ranks)
        return balanced(fitted, margins, all_rows or table.batches(table.rows), validated), None
    except KeyboardInterrupt as interrupt:
        # A half-trained network would only spoil the finished ones.
        kept = [m for m in members if m.finished] or [m for m in members if m.history][:1]
        if not kept:
            raise
        return _result(table, kept, _equal([m for m in kept if not m.given_up])), interrupt


def _groups(folds: Sequence[Fold], lineup: Lineup, options: FitOptions) -> Iterator[list[Member]]:
    """Members that can train at the same time. Each group is trained before the next is made.

    Rival families go a fold at a time, so that one that adds nothing can be given up.
    """
    families, numbers = lineup.families, itertools.count()
    members: list[Member] = []
    while folds:
        count = 1 if len(families) > 1 else len(folds)
        group = [
            Member(family, fold, branch(fold.rng), options, next(numbers) if family.recipe else -1)
            for fold in folds[:count]
            for family in families
        ]
        yield group
        folds, members = folds[count:], members + group
        if folds and len(families) > 1 and (held := _out_of_fold(members)):
            kept = contenders(group[0].fold.table.objective, *held)
            families = list(itertools.compress(families, kept))
            for member in members:
                member.given_up = all(member.family is not family for family in families)


def _train(
    group: Sequence[Member], lineup: Lineup, options: FitOptions, train: Callable[[Member], None]
) -> None:
    def work(member: Member) -> None:
        others_hurried = any(m.turn.hurried and m.fold is not member.fold for m in group)
        if others_hurried or options.clock.left <= 0:
            member.turn.hurried = True
            return
        with member.turn.taken():
            train(member)
        if lineup.blended and (rows := member.fold.validation_sample()):
            member.outputs = member.fold.table.outputs(member.network, rows)
        member.finished = True

    workers = options.threads.workers(len(group)) if options.concurrent else 1
    run_all(work, group, workers, options.threads.each(workers))


def _in_time(members: Sequence[Member], clock: Clock) -> list[Member]:
    """The folds that had all the time they wanted, which a hurried one would only spoil."""
    hurried = {member.fold for member in members if member.turn.hurried}
    finished = [member for member in members if member.finished]
    if not finished:
        raise ValueError(
            f"time_limit={clock.limit:g} is too short for any model: reading the table and "
            f"preparing to train took {clock.used:.2g} seconds"
        )
    return [member for member in finished if member.fold not in hurried] or finished


def _out_of_fold(members: Sequence[Member]) -> tuple[Tensor, Batch] | None:
    """The outputs of the families still in the running, and the rows that they are for."""
    outputs: dict[Fold, list[Tensor]] = {}
    for member in members:
        if member.outputs is not None and not member.given_up:
            outputs.setdefault(member.fold, []).append(member.outputs)
    if not outputs:
        return None
    rows = Batch.join(
        batch._replace(inputs=()) for fold in outputs if (batch := fold.validation_sample())
    )
    return torch.cat([torch.stack(each, dim=2) for each in outputs.values()]), rows


def _weights(members: Sequence[Member]) -> dict[Member, float]:
    kept = [member for member in members if not member.given_up]
    if not (held := _out_of_fold(kept)):
        return _equal(kept)
    shares = blend(kept[0].fold.table.objective, *held)
    n_folds = len(kept) // len(shares)
    weights = np.tile(shares, n_folds) / n_folds
    return {member: weight for member, weight in zip(kept, weights, strict=True) if weight}


def _equal(members: Sequence[Member]) -> dict[Member, float]:
    """The same weight for each name of a family, however many members have it."""
    names = {member: member.family.architecture.family for member in members}
    counts = Counter(names.values())
    return {member: 1 / len(counts) / counts[name] for member, name in names.items()}


def _result(table: TrainingSet, trained: Sequence[Member], weights: dict[Member, float]) -> Fitted:
    design = table.design
    shares = torch.tensor(list(weights.values()), dtype=torch.float64)
    module = Committee(design.normalizer, (member.network for member in weights), shares)
    return Fitted(
        reader=design.reader,
        target=design.target,
        architectures=[member.family.architecture for member in weights],
        # A copy, which nothing that is left of the fit still holds.
        predictor=Predictor(copy.deepcopy(module), design.target.unit),
        history=[epoch for member in trained for epoch in member.history],
        classes=design.task.classes,
        row_shape=design.task.row_shape,
    )
