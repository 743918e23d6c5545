"""The columns that CatBoost derives from labels: one-hot tests and target statistics.

Each looks a row up in a table of counts, and is `((count + a) / (total + b) + shift) * scale` in
float32. A table's key is a hash of a few *parts* of the row: labels, and outcomes of tests.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from . import _native

MAX_PARTS = 64
# CatBoost's own, in the order of its files, and then ours for a one-hot test.
KINDS = (
    *("Borders", "Buckets", "BinarizedTargetMeanValue", "FloatTargetMeanValue"),
    *("Counter", "FeatureFreq", "OneHot"),
)
_MULTIPLIER = np.uint64(0x4906BA494954CB65)
_TABLE_SALT = np.uint64(0x9E3779B97F4A7C15)  # lets all tables share one sorted array of keys


class Reads(IntEnum):
    LABEL = 0
    LABEL_IS = 1
    ABOVE = 2
    ABOVE_OR_MISSING = 3


class Part(NamedTuple):
    column: int
    reads: Reads
    operand: float = 0.0  # a label's hash, or a border


class Table(NamedTuple):
    kind: str
    parts: tuple[Part, ...]
    hashes: np.ndarray  # uint64 [keys]
    counts: np.ndarray  # [keys + 1, 1 + slots]: a total, then counts; the last row is for the rest


class Column(NamedTuple):
    table: int
    slot: int
    formula: tuple[float, ...]  # a, b, shift and scale


def one_hot(column: int, label: int) -> Table:
    """A table whose count is 1 for the label with this hash, and otherwise 0. Its total is 0."""
    part = Part(column, Reads.LABEL_IS, label)
    key = _extended(np.zeros(1, np.uint64), np.ones(1, np.uint64))
    return Table("OneHot", (part,), key, np.array([[0, 1], [0, 0]]))


@dataclass(frozen=True, eq=False, repr=False)
class Derived:
    """All of a model's derived columns, in flat arrays so that a single row is cheap too."""

    # With each array's type and shape. A letter is a size that must be the same throughout.
    parts: Annotated[np.ndarray, "<f8", ("P", 3)]  # a `Part` a row
    # A key's parts, counted from 1. It is padded in front with 0, which leaves a hash at 0.
    table_parts: Annotated[np.ndarray, "<i4", ("T", "L")]
    table_kind: Annotated[np.ndarray, "u1", ("T",)]
    # Where in `counts` the row for any other key starts.
    table_rest: Annotated[np.ndarray, "<i8", ("T",)]
    keys: Annotated[np.ndarray, "<u8", ("K",)]  # sorted
    key_row: Annotated[np.ndarray, "<i8", ("K",)]
    counts: Annotated[np.ndarray, "<f4", ("N",)]
    column_table: Annotated[np.ndarray, "<i4", ("C",)]
    column_slot: Annotated[np.ndarray, "<i4", ("C",)]
    formula: Annotated[np.ndarray, "<f4", (4, "C")]

    def __post_init__(self) -> None:
        sizes: dict[str | int, int] = {3: 3, 4: 4}
        for name, (dtype, shape) in LAYOUT.items():
            array = np.require(getattr(self, name), dtype, ["C", "A"])
            object.__setattr__(self, name, array)
            found = array.shape
            if len(found) != len(shape) or found != tuple(map(sizes.setdefault, shape, found)):
                raise ValueError(f"the derived columns are inconsistent: {name} has shape {found}")
        limits = [
            (self.parts[:, 1], len(Reads)),
            (self.table_parts, sizes["P"] + 1),
            (self.table_kind, len(KINDS)),
            (self.column_table, sizes["T"]),
            (self.column_slot, sizes["N"]),
            (np.append(self.key_row, self.table_rest), sizes["N"]),
        ]
        within = all(a.size and a.min() >= 0 and a.max() < limit for a, limit in limits)
        if not within or not sizes["K"] or (self.keys[1:] < self.keys[:-1]).any():
            raise ValueError("the derived columns are inconsistent: an index is out of range")

    @classmethod
    def of(cls, tables: Sequence[Table], columns: Sequence[Column]) -> Self:
        longest = max(len(table.parts) for table in tables)
        if longest > MAX_PARTS:
            raise ValueError(f"a statistic combines {longest} features; the limit is {MAX_PARTS}")
        if not all(0 <= c.slot < tables[c.table].counts.shape[1] - 1 for c in columns):
            raise ValueError("the model is inconsistent: a statistic's class is out of range")
        number: dict[Part, int] = {}
        table_parts = [
            [0] * (longest - len(t.parts))
            + [number.setdefault(p, len(number) + 1) for p in t.parts]
            for t in tables
        ]
        ends = np.cumsum([table.counts.size for table in tables])
        rows = [
            np.arange(end - table.counts.size, end, table.counts.shape[1])
            for table, end in zip(tables, ends, strict=True)
        ]
        salts = _salts(len(tables))
        keys = np.concatenate([t.hashes + salt for t, salt in zip(tables, salts, strict=True)])
        order = np.argsort(keys)
        arrays: dict[str, Any] = {
            "parts": list(number),
            "table_parts": table_parts,
            "table_kind": [KINDS.index(table.kind) for table in tables],
            "table_rest": [own[-1] for own in rows],
            "keys": keys[order],
            "key_row": np.concatenate([own[:-1] for own in rows])[order],
            "counts": np.concatenate([table.counts.ravel() for table in tables]),
            "column_table": [column.table for column in columns],
            "column_slot": [column.slot for column in columns],
            "formula": np.transpose([column.formula for column in columns]),
        }
        with np.errstate(over="ignore"):
            return cls(**arrays)

    def __len__(self) -> int:
        return len(self.column_table)

    def __eq__(self, other: object) -> bool:
        same = (np.array_equal(a, getattr(other, name)) for name, a in self.arrays().items())
        return isinstance(other, Derived) and all(same)

    def __reduce__(self) -> tuple[Any, ...]:
        return Derived, tuple(self.arrays().values())

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in LAYOUT}

    @cached_property
    def labelled(self) -> list[int]:
        """The columns of X whose labels are read."""
        column, reads, _ = self.parts.T
        return np.unique(column[reads <= Reads.LABEL_IS]).astype(int).tolist()

    def names(self, columns: Sequence[str]) -> list[str]:
        """A name for each, from those of X's `columns`. A label shows as its hash."""
        parts = [_describe(columns[int(j)], reads, operand) for j, reads, operand in self.parts]
        names = []
        for table, slot, (a, b, _, _) in zip(
            self.column_table, self.column_slot, self.formula.T, strict=True
        ):
            kind = KINDS[self.table_kind[table]]
            key = " & ".join(parts[part - 1] for part in self.table_parts[table] if part)
            details = f"{key}; class {slot}" if slot else key
            names.append(
                f"({key})" if kind == "OneHot" else f"{kind}({details}; prior {a:g}/{b:g})"
            )
        return names

    @cached_property
    def native(self) -> _native.Derived:
        column, reads = self.parts[:, 0].astype(np.int64), self.parts[:, 1]
        among_labelled = np.searchsorted(self.labelled, column)
        return _native.Derived(
            self.arrays(), np.where(reads <= Reads.LABEL_IS, among_labelled, column)
        )

    @cached_property
    def own_tables(self) -> dict[int, int]:
        """For each column that has one, a table whose keys are all the labels of training."""
        alone = np.flatnonzero(np.count_nonzero(self.table_parts, axis=1) == 1)
        parts = self.parts[self.table_parts[alone, -1] - 1]
        return {
            int(j): int(t)
            for t, (j, reads, _) in zip(alone, parts, strict=True)
            if reads == Reads.LABEL
        }

    def fits(self, column: int, hashes: np.ndarray) -> bool:
        """Whether these labels include all that the column's one-hot tests and own table hold."""
        read, reads, operand = self.parts.T
        tested = operand[(read == column) & (reads == Reads.LABEL_IS)]
        if (table := self.own_tables.get(column)) is not None:
            before, rest = np.append(-1, self.table_rest)[table : table + 2]
            n_labels = np.count_nonzero((before < self.key_row) & (self.key_row < rest))
            if self.has_seen(column, np.unique(hashes)).sum() < n_labels:
                return False
        return bool(np.isin(tested, hashes).all())

    def has_seen(self, column: int, hashes: np.ndarray) -> np.ndarray:
        """Whether each label is in the column's own table."""
        keys = _extended(np.zeros(1, np.uint64), hashes.astype(np.int64).view(np.uint64))
        keys += _salts(len(self.table_kind))[self.own_tables[column]]
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys


LAYOUT = {name: hint.__metadata__ for name, hint in Derived.__annotations__.items()}


def _extended(key: np.ndarray, part: np.ndarray) -> np.ndarray:
    return _MULTIPLIER * (key + _MULTIPLIER * part)


def _salts(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint64) * _TABLE_SALT


def _describe(name: str, reads: float, operand: float) -> str:
    if reads == Reads.LABEL:
        return name
    if reads == Reads.LABEL_IS:
        return f"{name} is #{int(operand) % 2**32:08x}"
    return f"{name} > {operand:g}"
