"""The last step of a fit: the intercept that the loss asks for, such as one with true totals.

Early stopping leaves the intercept wherever it was, and a mean on the link scale is below the mean
of the predictions. A GLM has neither fault, and those who price by one check for both.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace

import torch

from ..training.batches import Batch
from ..training.margins import Margins
from .fitted import Fitted
from .members import Member
from .review import averaged


def balanced(
    fitted: Fitted, margins: Margins, rows: Iterable[Batch], validated: Mapping[Member, float]
) -> Fitted:
    """`rows` are all of this rank's, and `validated` the members that the folds trained."""
    target = fitted.target
    held = {m: weight for m, weight in validated.items() if len(m.fold.validation_rows)}
    with closing(margins):
        if target.loss.balanced_on == "training":
            margins.ranks.gather(lambda: _add_training(margins, fitted, rows))
        elif target.loss.balanced_on == "validation" and held:
            (numbers, output), data = averaged(held), next(iter(held)).fold.data
            known = data.take(numbers).outcome_on_cpu()
            margins.add(output + data.objective.offset(known), known.target, known.weight)
        else:
            return fitted
        return replace(fitted, target=target.shifted(target.loss.balance(margins)))


def _add_training(margins: Margins, fitted: Fitted, rows: Iterable[Batch]) -> None:
    objective, width = fitted.target.objective(torch.device("cpu")), len(fitted.target.center)
    for batch in rows:
        outputs = [torch.from_numpy(out) for _, out in fitted.margins([batch.inputs[0]], None)]
        margin = torch.cat(outputs)[:, :width] + objective.offset(batch).cpu()
        margins.add(margin, batch.target, batch.weight)
