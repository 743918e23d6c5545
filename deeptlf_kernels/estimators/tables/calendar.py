"""The parts of a date that recur, such as its weekday, and which of them are worth a column."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.special

_MINUTE, _HOUR, _DAY = 60.0, 3600.0, 86_400.0
_MARCH_2000, _YEAR_2001 = 11_017.0, 11_323.0  # their first days, counted from 1970
# With this many rows an idle column costs nothing, and a part may matter only beside another.
_ROWS_THAT_NEED_NO_TEST = 5000
_CHANCE, _CLASSES_TESTED = 0.02, 8
_FURTHEST = 1e15  # seconds from 1970


class CalendarPart(NamedTuple):
    period: float  # in seconds
    of: Callable[[Any, Any], Any]  # from float64 seconds since 1970, and `numpy` or `torch`
    level: int  # how many of its units make one level, when it is tested against y


def _rest(value: Any, period: float, xp: Any) -> Any:
    return value - xp.floor(value / period) * period


def _days_into_year(seconds: Any, start: float, xp: Any) -> Any:
    """Years begin as on day `start`, which opens four centuries whose leap years come last."""
    days = xp.floor(seconds / _DAY) - start
    for mean_length in (36_524.25, 365.25):
        days = xp.floor(_rest(days + 0.75, mean_length, xp))
    return days


def _day_of_month(seconds: Any, xp: Any) -> Any:
    """From March on, every five months have 153 days."""
    days = _days_into_year(seconds, _MARCH_2000, xp)
    return xp.floor(_rest(5.0 * days + 2.0, 153.0, xp) / 5.0) + 1.0


# Saved models name these. They are plain arithmetic, so that an ONNX graph can hold them too.
PARTS = {
    "hour": CalendarPart(_DAY, lambda s, xp: _rest(s, _DAY, xp) / _HOUR, 2),
    "weekday": CalendarPart(7 * _DAY, lambda s, xp: _rest(xp.floor(s / _DAY) + 3.0, 7.0, xp), 1),
    "day_of_month": CalendarPart(30.44 * _DAY, _day_of_month, 3),
    "day_of_year": CalendarPart(
        365.25 * _DAY, lambda s, xp: _days_into_year(s, _YEAR_2001, xp) + 1.0, 31
    ),
}


def restored(stored: Any, origin: float, scale: float, xp: Any) -> Any:
    """The seconds of a date from its float32 value, given as float64.

    A whole minute or hour within the rounding error is taken as meant. Midnight would otherwise
    fall on the day before half of the time.
    """
    since = stored * scale
    seconds = meant = since + origin
    error = abs(since) * 2.0**-24 + 1.0
    for unit in (_MINUTE, _HOUR):
        whole = xp.floor(seconds / unit + 0.5) * unit
        meant = xp.where(abs(seconds - whole) <= error, whole, meant)
    return meant


def useful_parts(seconds: np.ndarray, y: np.ndarray) -> list[str]:
    """The parts that vary and come round again and, in a small table, that y depends on.

    `y` is `[rows, targets]`. One column of integers holds classes.
    """
    known = abs(seconds) < _FURTHEST
    seconds, y = seconds[known], y[known]
    span = np.ptp(seconds) if len(seconds) else 0
    useful = []
    for name, part in PARTS.items():
        values = part.of(seconds, np)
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
