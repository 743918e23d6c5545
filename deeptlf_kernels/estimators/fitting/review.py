"""What the rows that members never saw say of a fitted model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..tables.targets import Outcome
from ..training.batches import Batch
from ..training.target import Target
from .design import TrainingSet
from .fitted import Fitted, Review
from .importances import importances
from .members import Member
from .metric import scoring
from .options import Metric

# `oof_prediction_` is kept if it has no more values than this, or than so many for each row.
_OOF_VALUES, _OOF_VALUES_A_ROW = 2**24, 16


def reviewed(
    fitted: Fitted,
    data: TrainingSet,
    metric: Metric | None,
    trained: Sequence[Member],
    weights: Mapping[Member, float],
) -> Fitted:
    """`weights` blend the members that the folds trained, and not those of any refit."""
    held = {member: weight for member, weight in weights.items() if member.outputs is not None}
    families: dict[str, list[Member]] = {}
    for member in trained:
        if member.outputs is not None:
            families.setdefault(member.name, []).append(member)

    def score(blend: Mapping[Member, float]) -> float:
        rows, output = averaged(blend)
        if metric:
            return scoring(metric, data, rows, fitted.target)(output)
        return -_loss(fitted.target, Outcome(*(part[rows] for part in data.outcome)), output)

    x = data.batch.inputs[0][: data.n_rows, : len(fitted.reader.names)]
    constant = x.amin(0) == x.amax(0)
    # What stands in a text's own place is only its length.
    constant[[words.column for words in getattr(fitted.reader, "words", ())]] = False
    review = Review(
        metric=metric.name if metric else "negated loss",
        score=score(held) if held else None,
        families={
            name: (len({m.fold for m in own}), score(dict.fromkeys(own, 1 / len(own))))
            for name, own in families.items()
        },
        importances=importances(held or weights).tolist(),
        constant=constant.nonzero()[:, 0].tolist(),
    )
    return replace(fitted, review=review, oof=_out_of_fold(fitted, data, held))


def for_whole_source(fitted: Fitted, sampled: np.ndarray, n_rows: int) -> Fitted:
    """After a fit on a stream. Every member has trained on the rows outside its sample."""
    if fitted.oof is None or n_rows * fitted.oof[0].size > _OOF_VALUES:
        return replace(fitted, oof=None)
    oof = np.full((n_rows, *fitted.oof.shape[1:]), np.nan)
    oof[sampled] = fitted.oof
    return replace(fitted, oof=oof)


def averaged(weights: Mapping[Member, float], whole: bool = False) -> tuple[np.ndarray, Tensor]:
    """The rows of the members' validation samples, or all their validation rows, and the outputs.

    The members that have a row stand in for the whole blend.
    """
    own = {m: m.fold.validation_rows if whole else m.fold.sampled_rows for m in weights}
    rows = np.unique(np.concatenate(list(own.values())))
    total = np.zeros((len(rows), next(iter(own)).fold.design.target.n_outputs))
    share = np.zeros((len(rows), 1))
    for member, weight in weights.items():
        data, output = member.fold.data, member.outputs
        if output is None or len(own[member]) > len(output):
            output = data.outputs(member.network, data.take(own[member]))
        places = rows.searchsorted(own[member])
        total[places] += weight * output.numpy(force=True).astype(np.float64)
        share[places] += weight
    total *= sum(weights.values()) / share
    return rows, torch.from_numpy(total)


def _loss(target: Target, outcome: Outcome, output: Tensor) -> float:
    y, weight, offset = map(torch.from_numpy, target.scaled(outcome))
    values = target.objective(output.device)(output, Batch((), y, weight[:, None], offset))
    return target.in_units(np.average(values.numpy(force=True), 0, weight.numpy()))


def _out_of_fold(
    fitted: Fitted, data: TrainingSet, held: Mapping[Member, float]
) -> np.ndarray | None:
    target, n_rows = fitted.target, data.n_rows
    if n_rows * len(target.center) > max(_OOF_VALUES, _OOF_VALUES_A_ROW * n_rows):
        return None
    margin = np.full((n_rows, len(target.center)), np.nan)
    if held and not len(data.eval_rows):
        rows, output = averaged(held, whole=True)
        margin[rows] = target.margin(output.numpy())
    # No member trained on a row of no weight.
    if len(rows := np.flatnonzero(data.outcome.weight[:n_rows] == 0)):
        runs = fitted.margins([data.take(rows).inputs[0].cpu()], None)
        margin[rows] = np.concatenate([each for each, _ in runs])
    margin += data.outcome.offset[:n_rows]
    prediction: np.ndarray = target.prediction(margin)
    return prediction if target.loss.classifies else prediction.reshape(-1, *fitted.row_shape)
