"""The parts of a date that recur, such as its weekday, and which of them are worth a column."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

_HOUR, _DAY = 3600, 86_400
# With this many rows an idle column costs nothing, and a part may matter only beside another.
_ROWS_THAT_NEED_NO_TEST = 5000
_CHANCE, _CLASSES_TESTED = 0.02, 8
_FURTHEST = 1e15  # seconds from 1970, so that days fit an integer


class Part(NamedTuple):
    period: float  # in seconds
    of: Callable[[np.ndarray], np.ndarray]  # from seconds since 1970
    level: int  # how many of its units make one level, when it is tested against y


def _day_within(unit: str) -> Callable[[np.ndarray], np.ndarray]:
    def of(seconds: np.ndarray) -> np.ndarray:
        day = (seconds // _DAY).astype(np.int64).astype("datetime64[D]")
        return (day - day.astype(f"datetime64[{unit}]")).astype(np.int64) + 1

    return of


# Saved models name these.
PARTS = {
    "hour": Part(_DAY, lambda seconds: seconds % _DAY / _HOUR, 2),
    "weekday": Part(7 * _DAY, lambda seconds: (seconds // _DAY + 3) % 7, 1),  # 0 is Monday
    "day_of_month": Part(30.44 * _DAY, _day_within("M"), 3),
    "day_of_year": Part(365.25 * _DAY, _day_within("Y"), 31),
}


def part_of(seconds: np.ndarray, part: str) -> np.ndarray:
    known = abs(seconds) < _FURTHEST
    return np.where(known, PARTS[part].of(np.where(known, seconds, 0)), np.nan)


def useful_parts(seconds: np.ndarray, y: np.ndarray) -> list[str]:
    """The parts that vary and come round again and, in a small table, that y depends on.

    `y` is `[rows, targets]`. One column of integers holds classes.
    """
    known = abs(seconds) < _FURTHEST
    seconds, y = seconds[known], y[known]
    span = np.ptp(seconds) if len(seconds) else 0
    useful = []
    for name, part in PARTS.items():
        values = part.of(seconds)
        if span < 1.5 * part.period or np.ptp(values) == 0:
            continue
        if len(y) >= _ROWS_THAT_NEED_NO_TEST or _depends(y, values // part.level, seconds):
            useful.append(name)
    return useful


def _depends(y: np.ndarray, levels: np.ndarray, seconds: np.ndarray) -> bool:
    """Whether y's mean or spread differs between levels, beyond chance and a steady trend."""
    if y.dtype.kind == "i" and y.shape[1] == 1:
        classes, counts = np.unique(y, return_counts=True)
        y = y == classes[np.argsort(-counts, kind="stable")[:_CLASSES_TESTED]]
    time = (seconds - seconds.mean()) / seconds.std()
    y = y.astype(np.float64)
    y = y / np.maximum(abs(y).max(axis=0), 1e-300)
    y = y - y.mean(axis=0)
    y = y - np.outer(time, time @ y / len(y))
    measures = [*y.T, *abs(y).T]
    _, level = np.unique(levels, return_inverse=True)
    return min(_chance(values, level) for values in measures) < _CHANCE / len(measures)


def _chance(values: np.ndarray, level: np.ndarray) -> float:
    """The p-value of a one-way analysis of variance."""
    counts = np.bincount(level)
    means = np.bincount(level, values) / counts
    between = counts @ (means - values.mean()) ** 2
    within = ((values - means[level]) ** 2).sum()
    free_between, free_within = len(counts) - 1, len(values) - len(counts)
    if min(free_between, free_within) < 1 or between < 1e-20:
        return 1.0
    return float(
        scipy.special.betainc(free_within / 2, free_between / 2, within / (within + between))
    )
