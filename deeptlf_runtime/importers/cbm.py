"""The FlatBuffers tables of CatBoost's .cbm format, with every read bounds-checked.

CatBoost's own loader trusts the indexes in a file, so a damaged one can take the process down.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator

import numpy as np

from .common import Options

MAGIC = b"CBM1"


def root(data: bytes) -> Table:
    return _sized(data, len(MAGIC))


def counts(data: bytes) -> Iterator[Table]:
    """The tables for target statistics, which follow the root."""
    at = 8 + len(root(data).data)
    (count,) = struct.unpack_from("<I", data, at)
    at += 4
    for _ in range(count):
        yield (table := _sized(data, at))
        at += 4 + len(table.data)


def _sized(data: bytes, at: int) -> Table:
    (size,) = struct.unpack_from("<I", data, at)
    part = data[at + 4 : at + 4 + size]
    if len(part) != size:
        raise ValueError(f"it is truncated: {len(part)} of a part's {size} bytes are there")
    return Table(part, 0, Counter())


class Table:
    """The table that the offset at `pointer` leads to. Fields are addressed by slot."""

    def __init__(self, data: bytes, pointer: int, read: Counter[str]) -> None:
        self.data, self.read = data, read
        self.start = self._follow(pointer)
        self.layout = self.start - self._read("<i4", self.start)

    def known(self, slots: int, where: str, options: Options) -> Table:
        """The table, unless it has a field beyond its first `slots`. Fields have no names."""
        stored = range(slots, self._read("<u2", self.layout) // 2 - 2)
        options.check_keys((f"field {k}" for k in stored if self._field(k) is not None), where, "")
        return self

    def scalar(self, slot: int, dtype: str, default: float) -> float:
        at = self._field(slot)
        return default if at is None else self._array(dtype, at, 1).item()

    def integer(self, slot: int, default: int) -> int:
        return int(self.scalar(slot, "<i4", default))

    def vector(self, slot: int, dtype: str) -> np.ndarray:
        vector = self._array(dtype, *self._extent(slot))
        # Tables may point at one vector, which lets a small file stand for a huge model.
        self.read["bytes"] += vector.nbytes
        if self.read["bytes"] > len(self.data):
            raise ValueError("it is damaged: its tables overlap")
        return vector

    def text(self, slot: int) -> str:
        return self.vector(slot, "u1").tobytes().decode()

    def table(self, slot: int) -> Table:
        at = self._field(slot)
        if at is None:
            raise ValueError("it is damaged: a table is missing")
        return Table(self.data, at, self.read)

    def tables(self, slot: int) -> list[Table]:
        first, count = self._extent(slot)
        return [Table(self.data, first + 4 * i, self.read) for i in range(count)]

    def _array(self, dtype: str, at: int, count: int) -> np.ndarray:
        if not 0 <= at <= len(self.data) - count * np.dtype(dtype).itemsize:
            raise ValueError("it is damaged: an offset points outside the model")
        return np.frombuffer(self.data, dtype, count, at)

    def _read(self, dtype: str, at: int) -> int:
        return int(self._array(dtype, at, 1)[0])

    def _follow(self, pointer: int) -> int:
        return pointer + self._read("<u4", pointer)

    def _field(self, slot: int) -> int | None:
        entry = 4 + 2 * slot
        if entry >= self._read("<u2", self.layout):
            return None
        offset = self._read("<u2", self.layout + entry)
        return self.start + offset if offset else None

    def _extent(self, slot: int) -> tuple[int, int]:
        at = self._field(slot)
        if at is None:
            return 0, 0
        start = self._follow(at)
        return start + 4, self._read("<u4", start)
