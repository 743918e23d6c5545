"""scikit-learn's categories. Its trees split on a label's place in an encoder's sorted list."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..reading.labels import as_label
from ..rules import Label

Encoded = dict[int, list[Any]]  # by column, an encoder's labels without the gap


def encoded(encoder: Any, columns: Iterable[int]) -> Encoded:
    """None is a label to scikit-learn; NaN is not."""
    if any(labels.dtype.kind in "mM" for labels in encoder.categories_):
        raise ValueError("dates as category labels are not supported: convert them to text")
    lists = ([c for c in labels.tolist() if c == c] for labels in encoder.categories_)
    return dict(zip(map(int, columns), lists, strict=True))


class Coding:
    """The numbers that stand for labels in the matrix, for one encoder or for each member's own.

    Numeric labels stand for themselves, so that a numeric matrix routes as in scikit-learn.
    """

    def __init__(self, columns: Iterable[tuple[int, list[Any]]]) -> None:
        self.cells: dict[int, dict[Any, int]] = {}
        for j, labels in columns:
            code = self.cells.setdefault(j, {})
            for label in labels:
                code.setdefault(label, len(code))
        self.coded = {j for j, code in self.cells.items() if not all(map(_fits_float64, code))}

    def values(self, j: int, labels: list[Any]) -> np.ndarray:
        return np.array([self.cells[j][c] for c in labels] if j in self.coded else labels, float)

    def rules(self) -> dict[str, Any]:
        """The fields of `InputRules` that concern labels."""
        stored = {j: tuple(map(as_label, self.cells[j])) for j in sorted(self.cells)}
        return {
            "categorical": tuple(stored),
            "labels": {j: own for j, own in stored.items() if j in self.coded},
            "known": {j: own for j, own in stored.items() if j not in self.coded},
        }

    def decoded(self, rows: np.ndarray) -> np.ndarray:
        """A matrix of these numbers as scikit-learn takes it."""
        table = rows.astype(object) if self.cells else rows
        for j in self.coded:
            label = dict(enumerate(self.cells[j]))
            table[:, j] = np.fromiter((label.get(code, np.nan) for code in rows[:, j]), object)
        return table


def _fits_float64(label: Label) -> bool:
    return isinstance(label, numbers.Real) and float(label) == label


def listed(
    feature: np.ndarray,
    default_left: np.ndarray,
    values: dict[int, np.ndarray],
    goes_left: Callable[[np.ndarray, int], np.ndarray],
) -> dict[str, np.ndarray]:
    """A tree's routes for gaps and labels. `feature` is -1 wherever there is no categorical split.

    Unknown labels go the way of gaps, so only those that go the other way need listing.
    """
    nodes, categories = [np.zeros(0, np.int64)], [np.zeros(0)]
    for j in np.unique(feature[feature >= 0]).tolist():
        own = np.flatnonzero(feature == j)
        node, place = np.nonzero(goes_left(own, len(values[j])) != default_left[own, None])
        nodes.append(own[node])
        categories.append(values[j][place])
    return {
        "default_left": default_left,
        "categorical": feature >= 0,
        "listed_right": default_left,
        "category_node": np.concatenate(nodes),
        "category": np.concatenate(categories),
    }


def bits(words: np.ndarray, count: int) -> np.ndarray:
    """The first `count` bits of each row's set."""
    octets = np.ascontiguousarray(words, "<u4").view(np.uint8)
    return np.unpackbits(octets, axis=1, count=count, bitorder="little") != 0


def hashed_bits(seeds: np.ndarray, count: int) -> np.ndarray:
    """An extra tree sends a label left by one bit of the lowbias32 hash of its place and a seed."""
    mixed = seeds.astype(np.uint32)[:, None] ^ np.arange(count, dtype=np.uint32)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return mixed & 1 == 1
