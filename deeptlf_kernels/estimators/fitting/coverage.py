"""Quantiles, moved so that each covers its share of the rows that its networks never saw.

A network fits its training rows more closely than new ones, so its intervals are too narrow.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .fitted import Fitted
from .members import Member
from .target import weighted_quantiles


def covering(fitted: Fitted, weights: Mapping[Member, float]) -> Fitted:
    """Unchanged, if it predicts no quantiles or had no validation rows."""
    target, errors, row_weights = fitted.target, [], []
    if not target.loss.quantiles:
        return fitted
    for fold in dict.fromkeys(member.fold for member in weights):
        if rows := fold.judged():
            own = {member: weight for member, weight in weights.items() if member.fold is fold}
            output = sum(weight * fold.table.outputs(m.network, rows) for m, weight in own.items())
            errors.append(rows.target - output * (sum(weights.values()) / sum(own.values())))
            row_weights.append(rows.weight[:, 0])
    if not errors:
        return fitted
    shift = weighted_quantiles(_array(errors), _array(row_weights), target.loss.quantiles)
    return replace(fitted, target=replace(target, center=target.center + shift * target.scale))


def _array(parts: list[Tensor]) -> np.ndarray:
    return torch.cat(parts).cpu().double().numpy()
