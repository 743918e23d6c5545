"""`cv` and `groups`: what the user knows of which rows are alike."""

import itertools
import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ..tables.targets import read_groups

Split = tuple[np.ndarray, np.ndarray]

_MAX_SPLITS = 1000
# With fewer, a fold's training rows would be one block, with no other to take label means from.
_LEAST_BLOCKS = 3


class Splitting(NamedTuple):
    """Each row's group, and the splits of `cv`, if they were given.

    Rows of one block tell too much about each other, so none reads label means of its own block.
    """

    groups: np.ndarray | None = None
    splits: Sequence[Split] = ()
    blocks: np.ndarray | None = None
    # Whether some split validates on rows that none trains on, as the last of a time series does.
    # The splits then only choose how to train, and the model is trained again on every row.
    refit: bool = False


def read_splitting(
    cv: Any, X: Any, y: Any, groups: Any, weight: np.ndarray, n_folds: int
) -> Splitting:
    """The last splits come first, since those of a time series train on the most rows."""
    codes = None if groups is None else read_groups(groups, len(weight))
    if codes is not None and not np.ptp(codes[weight > 0]):
        # No error, since a search's own split may leave one, and routes the groups unasked.
        warnings.warn("groups has 1 group, so the fit splits its rows as without it", stacklevel=3)
        codes = None
    if cv is None or isinstance(cv, Integral):
        return Splitting(codes, (), codes)
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise ValueError(
            "cv must be a scikit-learn splitter, a number of folds, or a list of (training, "
            f"validation) row numbers, got {cv!r}"
        )
    splits: deque[Split] = deque(maxlen=n_folds)
    blocks, trained = np.zeros(len(weight), np.int64), np.zeros(len(weight), bool)
    given = iter(cv.split(X, y, groups) if hasattr(cv, "split") else cv)
    for number, pair in enumerate(itertools.islice(given, _MAX_SPLITS), 1):
        splits.appendleft(_checked(pair, number, weight))
        trained[splits[0][0]], blocks[splits[0][1]] = True, number
    if not splits or next(given, None) is not None:
        count = "more" if splits else "none. A generator can be used only once"
        raise ValueError(f"cv must give from 1 to {_MAX_SPLITS:,} splits, but gave {count}")
    refit = bool(np.setdiff1d(blocks[blocks > 0], blocks[trained]).size)
    if codes is None and len(np.unique(blocks)) >= _LEAST_BLOCKS:
        return Splitting(None, list(splits), blocks, refit)
    return Splitting(codes, list(splits), codes, refit)


def _checked(pair: Any, number: int, weight: np.ndarray) -> Split:
    """Without the rows of no weight."""
    try:
        training, validation = (np.arange(len(weight))[np.asarray(side)] for side in pair)
        training, validation = (rows[weight[rows] > 0] for rows in (training, validation))
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"split {number} of cv must be two arrays of row numbers below {len(weight)}: {error}"
        ) from None
    if not (len(training) and len(validation)):
        raise ValueError(f"split {number} of cv has a side with no row of non-zero weight")
    if len(both := training[np.isin(training, validation)]):
        raise ValueError(f"split {number} of cv both trains and validates on row {both[0]}")
    return training, validation
