"""`partial_fit`: a fitted model takes up a shift in new rows, and then its networks train on them.

A model stores no rows to rehearse. So a network also trains on *anchors*: new rows with some cells
drawn afresh from the fit's own values, for which it must keep the output that it had.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..networks.columns import KNOT_RANKS
from ..networks.deeptlf import Bits
from ..tables.readers import matrix
from ..tables.targets import Outcome, largest_weight
from ..training.batches import Batch, DeviceBatches, chunk_rows
from ..training.loop import Recipe, Trainer
from ..training.loss import REACH, Objective
from . import shift
from .booster import MAX_SET_LABELS
from .derived import learned_columns
from .design import Design, TrainingSet
from .fitted import Fitted
from .folds import Fold, make_folds, seed
from .metric import scoring
from .options import FitOptions
from .splitting import Splitting
from .task import Task

# Fewer rows cannot tell whether an epoch did good, nor can fewer with any but the commonest y.
_LEAST_ROWS, _LEAST_EVENTS = 200, 10
_HELD_OUT, _PATIENCE, _MOST_EPOCHS, _RATE_SHARE = 0.2, 3, 20, 0.4
# New rows for each anchor, its weight beside theirs, and the share of its cells that are drawn.
_ROWS_AN_ANCHOR, _ANCHOR_WEIGHT, _DRAWN = 4, 0.5, 0.5
# Of many labels, one in fewer new rows is left to the shift.
_ROWS_A_LABEL = 20
_CPU = torch.device("cpu")


def update(
    fitted: Fitted,
    X: Any,
    task: Task,
    outcome: Outcome,
    recipes: Mapping[str, Recipe],
    options: FitOptions,
    rng: np.random.Generator,
) -> Fitted:
    """A new model, which shares no network with `fitted`. `recipes` are the fit's, by family."""
    kinds = [column.kind for column in getattr(fitted.reader, "columns", ())]
    if kinds and fitted.review and kinds.count("empty") + len(fitted.review.constant) == len(kinds):
        raise ValueError(
            "the model reads no column, since none varied in the rows of its fit, and partial_fit "
            "cannot add one: call fit with more rows"
        )
    largest_weight("sample_weight times class_weight", outcome.weight)
    target, architectures = replace(fitted.target, loss=task.loss), [*fitted.architectures]
    committee = copy.deepcopy(fitted.module).cpu()
    normalizer = copy.deepcopy(committee.normalizer).float()
    design = Design(task, fitted.reader, normalizer, target, _CPU, {}, None, Bits.none())
    features = fitted.offset_columns.drop(X) if fitted.offset_columns else X
    x = matrix(fitted.reader, features, options.owner, outcome)
    output = torch.from_numpy(np.vstack([each for _, each in fitted.margins([x], None)]))
    # If the fit had a row too, these columns give away its y. So what is added cannot read them.
    if learned := learned_columns(fitted.reader, target):
        x[:, learned] = x[:, learned][rng.permutation(len(x))]
    data = TrainingSet(design, x, outcome, None, Splitting(), options.clock, [X])
    networks = [k for k, each in enumerate(architectures) if each.family in recipes]
    share = float(committee.weights[networks].sum())

    # A class's weight must count even where all the new rows are of that class.
    rows = data.take(data.rows)._replace(weight=torch.from_numpy(outcome.weight[data.rows, None]))
    commonest = np.unique(outcome.y[data.rows], axis=0, return_counts=True)[1].max()
    varied = bool(len(data.rows) - commonest >= _LEAST_EVENTS)
    # Without events, a regression cannot tell its noise. A classifier knows its own.
    tested, ranges = varied or task.loss.classifies, share < 0.5
    added, output[data.rows] = shift.fit_shift(design, rows, output[data.rows], tested, ranges)
    earlier = committee.members.pop(-1) if shift.ARCHITECTURE in architectures else None
    committee.members.append(shift.member(design, added, earlier))
    if earlier is None:
        architectures.append(shift.ARCHITECTURE)
        committee.weights = torch.cat([committee.weights, committee.weights.new_ones(1)])

    # Half as many epochs as the fit took, since more are worth their time only where it found much.
    first = [entry.get("network") for entry in fitted.history if "update" not in entry]
    epochs = int(np.clip(math.ceil(len(first) / (2 * len({*first}) or 1)), 2, _MOST_EPOCHS))
    number = 1 + (fitted.history or [{}])[-1].get("update", 0)
    anchored = _Anchored.of(target.objective(options.device), rows, output[data.rows], rng)

    def train(k: int, fold: Fold) -> list[dict[str, Any]]:
        family = architectures[k].family
        rate = _RATE_SHARE * recipes[family].learning_rate
        recipe = recipes[family]._replace(max_epochs=epochs, patience=_PATIENCE, annealed=False)
        recipe = recipe._replace(learning_rate=rate, weight_decay=0)
        moved = _Moved(copy.deepcopy(committee.members[k]), share).to(options.device, torch.float32)
        names = {"update": number, "network": fold.number, "family": family, "fold": fold.number}
        history, is_better = _train(moved.eval(), anchored, fold, output, recipe, options, names)
        if is_better:
            committee.members[k] = moved.network.cpu()
        return history

    history = [*fitted.history]  # in the order of the networks, whichever ends first
    if varied and len(data.rows) >= _LEAST_ROWS:
        x = _without_rare_labels(x, fitted.reader.n_labels, rng)
        data = TrainingSet(design, x, outcome, None, Splitting(), options.clock, [X])
        options.progress.plan(architectures[k].family for k in networks)
        workers = options.threads.workers(len(networks)) if options.concurrent else 1
        with options.threads.pool(workers) as pool:
            try:
                for entries in pool.map(train, networks, make_folds(data, _HELD_OUT, rng)):
                    history += entries
            finally:
                options.clock.cancelled = True
    fitted = replace(fitted, target=target, architectures=architectures, history=history)
    return replace(fitted, committee=committee, lent=None)


def _without_rare_labels(x: Tensor, n_labels: list[int], rng: np.random.Generator) -> Tensor:
    """They are shuffled among their rows, whose y the networks may know by them from the fit."""
    x = x.clone()
    for j in np.flatnonzero(np.array(n_labels) > MAX_SET_LABELS):
        _, label, counts = x[:, j].nan_to_num(-1).unique(return_inverse=True, return_counts=True)
        rare = np.flatnonzero(counts[label].numpy() < _ROWS_A_LABEL)
        x[rare, j] = x[rng.permutation(rare), j]
    return x


class _Moved(torch.nn.Module):
    """The committee's output if all its networks, of weight `share`, moved as this one does."""

    def __init__(self, network: torch.nn.Module, share: float) -> None:
        super().__init__()
        self.network, self.share = network, share

    def forward(self, *inputs: Tensor, **options: Any) -> Tensor:
        *own, rest, _ = inputs
        return rest + self.share * self.network(*own, **options)

    @torch.no_grad()
    def batches(self, fold: Fold, rows: np.ndarray, output: Tensor, *how: Any) -> DeviceBatches:
        """Some new rows, for which it now gives `output`, and anchors, for which it gives 0."""
        anchors = _anchors(fold.design, fold.data.take(rows[::_ROWS_AN_ANCHOR]), fold.rng)
        device = next(self.buffers()).device
        table = Batch.of(t.to(device) for t in Batch.join([fold.data.take(rows), anchors]).tensors)
        rest = -self.share * fold.data.outputs(partial(self.network, fused=True), table)
        rest[: len(rows)] += output[rows].to(rest)
        index = torch.arange(len(rest), device=device)
        table = table._replace(inputs=(*table.inputs, rest, index[:, None] >= len(rows)))
        return DeviceBatches(table, index, *how)


@dataclass
class _Anchored:
    """The objective on new rows. An anchor pays for a move about what a new row would."""

    objective: Objective
    curvature: float

    @classmethod
    def of(cls, objective: Objective, rows: Batch, output: Tensor, rng: np.random.Generator) -> Any:
        step = torch.from_numpy(rng.choice([-REACH, REACH], output.shape))
        up, down, level = (objective.mean(output + k * step, rows).item() for k in (1, -1, 0))
        return cls(objective, max(up + down - 2 * level, 0) / REACH**2)

    def __call__(self, output: Tensor, rows: Batch) -> Tensor:
        moved = self.curvature / 2 * output.square().mean(1, keepdim=True)
        return moved.where(rows.inputs[-1], self.objective(output, rows))


def _anchors(design: Design, rows: Batch, rng: np.random.Generator) -> Batch:
    x, n_labels = rows.inputs[0], torch.tensor(design.reader.n_labels)
    normalizer, ranks = design.normalizer, rng.random(x.shape)
    drawn = (torch.from_numpy(ranks) * n_labels).floor().to(x).where(n_labels > 0, x)
    knots = torch.from_numpy(KNOT_RANKS[:-1].searchsorted(ranks))[:, normalizer.numbers]
    drawn[:, normalizer.numbers] = normalizer.knots.T.gather(0, knots).to(x)
    x = drawn.where(torch.from_numpy(rng.random(x.shape) < _DRAWN), x)
    return rows._replace(inputs=(x, *design.normalized(x)), weight=_ANCHOR_WEIGHT * rows.weight)


def _train(
    moved: _Moved,
    anchored: Any,
    fold: Fold,
    output: Tensor,
    recipe: Recipe,
    options: FitOptions,
    names: dict[str, Any],
) -> tuple[list[dict[str, Any]], bool]:
    """Its history, and whether it ends better than it began."""
    history: list[dict[str, Any]] = []
    target, rows, late = fold.design.target, fold.validation_rows, fold.alarm()
    if late() or not len(rows):
        return history, False
    generator = torch.Generator(options.device).manual_seed(seed(fold.rng))
    trainer = Trainer(moved, anchored, recipe, generator)
    batches = moved.batches(fold, fold.rows, output, recipe.batch_size, generator)
    held = moved.batches(fold, rows, output, chunk_rows(target.n_outputs))
    metric = options.metric and scoring(options.metric, fold.data, rows, target)

    def score(network: torch.nn.Module) -> float:
        return metric(fold.data.outputs(network, held.table)[: len(rows)]) if metric else -math.inf

    def losses() -> Tensor:
        values = anchored(fold.data.outputs(moved, held.table), held.table)
        return values.sum(1, keepdim=True) * held.table.weight

    def note(**values: Any) -> bool:
        values |= {name: target.in_units(values[name]) for name in ("train_loss", "valid_loss")}
        history.append(entry := names | {"epoch": trainer.epoch} | values)
        show(trainer.epoch / (recipe.max_epochs + 1))
        return options.callback is not None and options.callback(entry)

    show = partial(options.progress.advance, fold.number, names["family"], text="updating")
    first_score, gains = score(moved), losses()
    trainer.run(batches, held, note, late, score if metric else None)
    show(1)
    # The best of several epochs would often win by chance, so it must gain two standard errors.
    gains -= losses()
    return history, bool(gains.sum() > 2 * gains.norm()) and trainer.best_score >= first_score
