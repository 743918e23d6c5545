"""`monotonic_cst`: which columns it names, and the steps by which they reach a network."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...forest import Forest
from ..networks.deeptlf import Bits
from ..networks.monotone import Steps
from ..tables.readers import Reader, SourceReader
from ..tables.schema import Schema, column_position
from ..training.target import Target

# A column's steps lie at so many even ranks, and at as many even normal scores, for its tails.
_RANKS = 64
# The first rise over a column's whole range, in the network's units.
_FIRST_RISE = 1.0


def read_signs(value: Any, names: list[str]) -> dict[int, int]:
    """1 or -1 for the position of each constrained column."""
    if value is None:
        return {}
    if hasattr(value, "items"):
        given = [
            (column_position("monotonic_cst", key, names), sign) for key, sign in value.items()
        ]
    elif np.ndim(value) == 1 and len(value) == len(names):
        given = list(enumerate(value))
    else:
        raise ValueError(
            "monotonic_cst must be a dict from column to 1 or -1, or have an entry for each of the "
            f"{len(names)} columns of X, got {value!r}"
        )
    signs: dict[int, int] = {}
    for j, sign in given:
        if isinstance(sign, bool) or not isinstance(sign, Real) or sign not in (1, 0, -1):
            raise ValueError(f"monotonic_cst must be 1, -1 or 0, got {sign!r} for {names[j]!r}")
        if signs.setdefault(j, int(float(sign))) != sign:
            raise ValueError(f"monotonic_cst gives column {names[j]!r} two signs")
    return {j: sign for j, sign in sorted(signs.items()) if sign}


def require_ordered(j: int, reader: Reader) -> None:
    name, rules = reader.names[j], reader.rules if isinstance(reader, SourceReader) else None
    is_text = isinstance(reader, Schema) and reader.columns[j].kind == "text"
    if is_text or reader.n_labels[j] or (rules and j in rules.categorical):
        raise ValueError(
            f"monotonic_cst names column {name!r}, which holds labels, and those have no order. "
            "Give it as numbers."
        )
    if rules and rules.derived and j in rules.derived.parts[:, 0]:
        raise ValueError(
            f"monotonic_cst names column {name!r}, which the frozen ensemble combines with "
            "categories. Fit CatBoost with max_ctr_complexity=1."
        )


def make_steps(signs: Mapping[int, int], x: Tensor, target: Target) -> Steps | None:
    """None if no constrained column has two values."""
    if signs and target.loss.link == "softmax":
        raise ValueError(
            f"monotonic_cst needs two classes, but y has {len(target.center)}: the probabilities "
            "of all cannot rise together"
        )
    parts = [(np.full(len(c), j), c, m) for j in signs for c, m in [_cuts(x[:, j].numpy())]]
    if not sum(len(cuts) for _, cuts, _ in parts):
        return None
    rise = _FIRST_RISE / len(signs) ** 0.5
    heights = np.concatenate(
        [[signs[j] * rise / len(columns) for j in columns] for columns, *_ in parts]
    )
    columns, cuts, means = map(np.concatenate, zip(*parts, strict=True))
    # A gap stands at the median, from where the network moves it by its flag.
    forest = Forest.from_arrays(columns, cuts, means <= 0.5)
    ordered = torch.arange(target.n_outputs) < len(target.center)
    return Steps(
        forest, torch.tensor(heights).float(), torch.tensor(means).float(), ordered.float()
    )


def _cuts(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds between neighbouring values, and the share of the rows above each."""
    values = np.sort(column[~np.isnan(column)]).astype(np.float32)
    levels = np.unique(values)
    above = np.arange(1, len(levels))
    if len(levels) > 2 * _RANKS:
        tails = torch.special.ndtr(torch.linspace(-3.3, 3.3, _RANKS)).numpy()
        ranks = np.concatenate([np.arange(1, _RANKS) / _RANKS, tails])
        found = np.searchsorted(levels, values[(ranks * len(values)).astype(int)])
        # A value that many rows share gets a step on each side.
        found, counts = np.unique(found, return_counts=True)
        above = np.intersect1d(above, np.union1d(found, found[counts > 1] + 1))
    middle = levels[above - 1] / 2 + levels[above] / 2
    cuts = np.where(middle > levels[above - 1], middle, levels[above])
    return cuts, 1 - np.searchsorted(values, cuts) / max(len(values), 1)


def blinded(bits: Bits, signs: Mapping[int, int]) -> Bits:
    """Without the nodes that test a constrained column."""
    constrained = torch.isin(bits.forest.feature, bits.forest.feature.new_tensor(list(signs)))
    return bits._replace(scales=bits.scales.masked_fill(constrained, 0))
