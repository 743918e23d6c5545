"""Columns that are worked out from several of a table's own. An ONNX graph can hold them too."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..limits import MAX_LABELS
from .column import LARGEST

OPERATIONS = {"-": operator.sub, "/": operator.truediv, "+": operator.add, "*": operator.mul}
MEASURED = "number", "date", "duration"  # the kinds of column that they take
# Within these, a key is a whole number that float64 holds exactly.
MAX_CROSSES, MAX_CROSSED = 64, 3

Pair = tuple[int, str, int]
Cross = tuple[int, ...]


def arithmetic(x: Any, pair: Pair, xp: Any = np) -> Any:
    """Of an array or a tensor, as all here."""
    first, second = x[:, pair[0]], x[:, pair[2]]
    second = xp.where(second == 0, abs(second), second)  # a ratio would take the sign of -0.0
    with np.errstate(all="ignore"):
        return OPERATIONS[pair[1]](first, second).clip(-LARGEST, LARGEST)


def keys_of(x: Any, crosses: Sequence[Cross], xp: Any = np) -> Any:
    """`[rows, crosses]`: a number for each cross and combination of labels. A gap is a label."""
    used = sorted({j for cross in crosses for j in cross})
    strides = np.zeros((len(used), len(crosses)))
    for k, cross in enumerate(crosses):
        strides[np.searchsorted(used, cross), k] = (MAX_LABELS + 1) ** np.arange(len(cross))
    codes = x[:, used] + 1
    codes = xp.where(codes == codes, codes, 0)
    keys = (codes if xp is np else codes.double()) @ xp.asarray(strides * MAX_CROSSES)
    return keys + xp.asarray(np.arange(len(crosses), dtype=np.float64))


@dataclass(frozen=True, eq=False)
class Combined:
    """Arithmetic on `pairs` of numbers, and then a row of `table` for each of the `crosses`."""

    pairs: tuple[Pair, ...]
    crosses: tuple[Cross, ...]
    keys: np.ndarray  # ascending. The last is infinity, and its row is for all that are not listed.
    table: np.ndarray  # [keys, statistics]: means of the target, and then a count

    @property
    def sources(self) -> list[tuple[int, ...]]:
        crossed = (cross for cross in self.crosses for _ in range(self.table.shape[1]))
        return [*((i, j) for i, _, j in self.pairs), *crossed]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Combined:
        pairs = tuple((int(i), sign, int(j)) for i, sign, j in data["pairs"])
        crosses = tuple(tuple(map(int, cross)) for cross in data["crosses"])
        keys, table = data["keys"], data["table"]
        if not (
            all(sign in OPERATIONS for _, sign, _ in pairs)
            and all(0 < len(cross) <= MAX_CROSSED for cross in crosses)
            and len(crosses) <= MAX_CROSSES
            and keys.shape == table.shape[:-1] == (len(keys),)
            and keys[-1:].tolist() == [np.inf]
            and (keys[:-1] < keys[1:]).all()
            and np.isfinite(table).all()
        ):
            raise ValueError("its combined columns have an invalid description")
        return cls(pairs, crosses, keys, table)

    def places(self, x: Any, xp: Any = np) -> Any:
        """`[rows, crosses]`, of rows of `table`."""
        keys, wanted = xp.asarray(self.keys), keys_of(x, self.crosses, xp)
        places = xp.searchsorted(keys, wanted)
        return xp.where(keys[places] == wanted, places, len(keys) - 1)

    def columns(self, x: Any, xp: Any = np) -> list[Any]:
        """In blocks of `[rows, some]`."""
        found = [arithmetic(x, pair, xp)[:, None] for pair in self.pairs]
        if self.crosses:
            width = len(self.crosses) * self.table.shape[1]
            found.append(xp.asarray(self.table)[self.places(x, xp)].reshape(-1, width))
        return found
