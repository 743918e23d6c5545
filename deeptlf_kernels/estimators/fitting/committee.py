"""From a training set to a fitted model: folds, members, blend, any refit, and the balance."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import as_completed
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ..networks.committee import Committee
from ..ranks import ALONE, Ranks
from ..training.batches import Batch
from ..training.clock import Clock, OutOfTime
from ..training.margins import Margins
from .balance import balanced
from .blend import blend, contenders, refined
from .design import TrainingSet
from .families import Family
from .fitted import Fitted
from .folds import TREES_SHARE, Fold, branch, make_folds
from .members import Member, as_long_as, train_in_memory
from .metric import scoring
from .options import FitOptions
from .pruning import shape_of
from .review import reviewed

# Of the time that is left, what the folds leave for a refit, whose every epoch has more rows.
_REFIT_SHARE = 0.6

Weights = dict[Member, float]


def fit_committee(
    data: TrainingSet,
    families: Sequence[Family],
    options: FitOptions,
    rng: np.random.Generator,
    train: Callable[[Member], None] = train_in_memory,
    all_rows: Iterable[Batch] | None = None,
    ranks: Ranks = ALONE,
) -> tuple[Fitted, KeyboardInterrupt | None]:
    """After Ctrl-C, the model of the members so far, and the interrupt for the caller to raise."""
    clock, refit = options.clock, data.splitting.refit
    folds, last = [], clock.used + TREES_SHARE * (clock.limit - clock.used)
    for fold in itertools.islice(
        make_folds(data, options.validation_fraction, rng), options.n_folds
    ):
        folds.append(fold)
        if clock.used > last:  # each learns any text, and fits any ensemble of the user's, anew
            break
    members: list[Member] = []
    try:
        data.book_losses(len(data.rows) * data.design.task.loss.balance_passes)
        _set_scores(data, folds, options)
        with clock.keeping(_REFIT_SHARE * refit):
            _train_folds(data, members, folds, families, options, train)
        weights = validated = _weights(data, _in_time(members, clock), options)
        if refit:
            numbers = range(len(folds), 2 * len(folds))
            whole = [Fold(data, data.rows, data.rows[:0], branch(rng), k) for k in numbers]
            shares, first = _refit_shares(validated), len(members)
            _train_folds(data, members, whole, list(shares), options, train)
            weights = _shared_out(shares, _in_time(members[first:], clock))
        options.progress.stage("balancing")
        fitted = _result(data, options, members, weights)
        fitted.place(options.device)
        margins = Margins(lambda: clock.used > clock.limit, ranks)
        fitted = balanced(fitted, margins, all_rows or data.batches(data.rows), validated)
    except KeyboardInterrupt as interrupt:
        # A half-trained network would only spoil the finished ones.
        kept = [m for m in members if m.finished] or [m for m in members if m.history][:1]
        if not kept:
            raise
        if refit:  # and so would one that saw less of the past
            kept = [m for m in kept if len(m.fold.rows) == max(len(k.fold.rows) for k in kept)]
        weights = _equal([m for m in kept if not m.given_up])
        return _result(data, options, members, weights), interrupt
    try:
        options.progress.stage("scores and importances")
        return reviewed(fitted, data, options.metric, members, validated), None
    except KeyboardInterrupt as interrupt:
        return fitted, interrupt


def _set_scores(data: TrainingSet, folds: Sequence[Fold], options: FitOptions) -> None:
    target, held = data.design.target, [fold for fold in folds if len(fold.sampled_rows)]
    if options.metric and held:
        rows = np.concatenate([fold.sampled_rows for fold in held])
        score = scoring(options.metric, data, rows, target, strict=True)
        trial = torch.randn(len(rows), target.n_outputs, generator=torch.Generator()) / 100
        options.clock.book(lambda: score(trial), 12 if options.blended else 4)
        for fold in held:
            fold.score = scoring(options.metric, data, fold.sampled_rows, target)


def _train_folds(
    data: TrainingSet,
    members: list[Member],
    folds: Sequence[Fold],
    families: Sequence[Family],
    options: FitOptions,
    train: Callable[[Member], None],
) -> None:
    """Add to `members`. Rival families go a fold at a time, so that a useless one is given up."""
    numbers, first = itertools.count(sum(m.number >= 0 for m in members)), len(members)
    while folds:
        # Until a refit's members are known, they are taken to be those of the folds.
        to_come = len(folds) + options.n_folds * (data.splitting.refit and not first)
        options.progress.plan([family.architecture.family for family in families] * to_come)
        count = 1 if len(families) > 1 else len(folds)
        group = [
            Member(family, fold, branch(fold.rng), options, next(numbers) if family.recipe else -1)
            for fold in folds[:count]
            for family in families
        ]
        folds = folds[count:]
        members += group
        _train_together(group, options, train)
        if any(member.fold.hurried for member in group):
            return
        if folds and len(families) > 1 and (held := _out_of_fold(members[first:])):
            outputs, rows = held
            kept = contenders(data.objective, outputs, data.take(rows).outcome_on_cpu())
            if options.metric:  # whose best may have a poor loss
                score = scoring(options.metric, data, rows, data.design.target)
                kept[np.argmax([*map(score, outputs.unbind(2))])] = True
            families = list(itertools.compress(families, kept))
            for member in members:
                member.given_up = member.family not in families


def _train_together(
    group: Sequence[Member], options: FitOptions, train: Callable[[Member], None]
) -> None:
    def work(member: Member) -> None:
        fold = member.fold
        if not (fold.alarm()() or any(m.fold.hurried and m.fold is not fold for m in group)):
            with suppress(OutOfTime):
                member.show(0)
                train(member)
                if rows := fold.validation_sample():
                    member.outputs = fold.data.outputs(member.network, rows)
                member.finished = True
                member.show(1)
        if not member.finished:
            fold.hurried = True

    workers = options.threads.workers(len(group)) if options.concurrent else 1
    if workers == 1:
        for member in group:
            work(member)
        return
    with options.threads.pool(workers) as pool:
        try:
            for future in as_completed([pool.submit(work, member) for member in group]):
                future.result()
        except BaseException:
            options.clock.cancelled = True
            raise


def _in_time(members: Sequence[Member], clock: Clock) -> list[Member]:
    """The folds that had all the time they wanted, which a hurried one would only spoil."""
    finished = [member for member in members if member.finished]
    if not finished:
        raise clock.too_short()
    return [member for member in finished if not member.fold.hurried] or finished


def _out_of_fold(members: Sequence[Member]) -> tuple[Tensor, np.ndarray] | None:
    """The outputs of the families still in the running, and the rows that they are for."""
    outputs: dict[Fold, list[Tensor]] = {}
    for member in members:
        if member.outputs is not None and not member.given_up:
            outputs.setdefault(member.fold, []).append(member.outputs)
    if not outputs:
        return None
    rows = np.concatenate([fold.sampled_rows for fold in outputs])
    return torch.cat([torch.stack(each, dim=2) for each in outputs.values()]).cpu().double(), rows


def _weights(data: TrainingSet, members: Sequence[Member], options: FitOptions) -> Weights:
    kept = [member for member in members if not member.given_up]
    if not (options.blended and (held := _out_of_fold(kept))):
        return _equal(kept)
    options.progress.stage("blending", 0)
    outputs, rows = held
    shares = blend(data.objective, outputs, data.take(rows).outcome_on_cpu())
    if options.metric:
        score = scoring(options.metric, data, rows, data.design.target)
        shares = refined(shares, outputs, score, lambda: options.clock.left < 0)
    n_folds = len(kept) // len(shares)
    weights = np.tile(shares, n_folds) / n_folds
    return {member: weight for member, weight in zip(kept, weights, strict=True) if weight}


def _equal(members: Sequence[Member]) -> Weights:
    """The same weight for each name of a family, however many members have it."""
    counts = Counter(member.name for member in members)
    return {member: 1 / len(counts) / counts[member.name] for member in members}


def _refit_shares(weights: Weights) -> dict[Family, float]:
    """Each family's part of the blend, with the length of training that its members chose."""
    families = dict.fromkeys(member.family for member in weights)
    own = ([member for member in weights if member.family is family] for family in families)
    return {as_long_as(members): sum(map(weights.__getitem__, members)) for members in own}


def _shared_out(shares: dict[Family, float], members: Sequence[Member]) -> Weights:
    """They sum to 1. What the folds added to that made up for the rows that each had not seen."""
    counts = Counter(member.family for member in members)
    total = sum(shares[family] for family in counts)
    return {m: shares[m.family] / total / counts[m.family] for m in members}


def _result(
    data: TrainingSet, options: FitOptions, trained: Sequence[Member], weights: Weights
) -> Fitted:
    design = data.design
    shares = torch.tensor(list(weights.values()), dtype=torch.float64)
    module = Committee(design.normalizer, (member.network for member in weights), shares)
    architectures = [shape_of(member.network, member.family.architecture) for member in weights]
    return Fitted(
        reader=design.reader,
        target=design.target,
        architectures=architectures,
        committee=Committee.copy_of(module, architectures, design.target.n_outputs),
        history=[epoch for member in trained for epoch in member.history],
        classes=design.task.classes,
        row_shape=design.task.row_shape,
        offset_columns=options.offset_columns,
    )
