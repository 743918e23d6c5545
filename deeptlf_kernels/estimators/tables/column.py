"""One fitted column: how its cells become stored numbers."""

import math
import unicodedata
import uuid
import warnings
from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from deeptlf_runtime.reading.columns import Column
from deeptlf_runtime.trees import to_float32

from .. import limits
from . import cells, notation
from .cells import Kind
from .notation import SCALES

# Far enough below float32's limit that a difference of two values is still finite.
LARGEST = 1e37
# Of a column's distinct cells, this share must be numbers or dates for the rest to be strays.
MOSTLY = 0.8
_HOLDS = {"number": "numbers", "date": "dates", "duration": "durations"}


@dataclass(frozen=True)
class FittedColumn:
    """A category is stored as its position in `labels`, and free text as its length.

    Anything else is stored as `(value - origin) / scale`, dates and durations in seconds, so that
    float32 neither merges values with a large offset nor overflows. An "empty" column is NaN.
    """

    name: str
    kind: Kind
    labels: tuple[str, ...] = ()
    origin: float = 0.0
    scale: float = 1.0
    # If the fit read text as numbers or dates: the notations that suit it, the sign or word that
    # went with each number, and the words that were taken as gaps.
    notations: tuple[str, ...] = ()
    unit: str = ""
    strays: tuple[str, ...] = ()
    typed: bool = False  # no label was text, so any spelling of its value stands for it
    # A label such as "nan", if the fit had no gaps: a later gap may be that label, converted.
    gap_label: str = ""
    # Version 0.1 recorded neither of these.
    zoned: bool | None = None  # whether its dates had a time zone
    known: float | None = None  # the share of rows that had a value
    rare: int = 0  # the labels that were left out

    def read(self, column: Column) -> np.ndarray:
        """Codes, or values in their own units, as float64."""
        if self.kind == "category":
            return self._codes(column)
        if column.cells is not None:
            found, rows = column.distinct()
            return np.array([*self._sizes(found), np.nan])[rows]
        kind, sizes = cells.measure_column(column)
        if (kind != self.kind or kind == "date" or self.unit in SCALES) and not np.isnan(
            sizes
        ).all():
            row = np.nanargmax(abs(sizes))
            self._check(column.values[row], kind, sizes[row], column.zone is not None)
        return sizes

    def read_plain(self, cell: Any) -> float | None:
        """`read` for one ordinary cell, without the cost of arrays. None for any other."""
        kind = type(cell)
        if kind is str:
            return self._code_of.get(cell)
        if kind in (float, int, bool):
            if cell == cell and self.kind == "number":
                return cell if -LARGEST < cell < LARGEST and not self.unit else None
            if cell == cell:
                return self._code_of.get(cells.label(cell))
        elif kind.__name__ not in ("NoneType", "NAType"):
            return None
        return None if self.gap_label else math.nan

    def show(self, stored: float) -> str:
        """A stored value, such as a threshold or a code, as the user would write it."""
        if self.kind == "category":
            return self.labels[int(stored)]
        value = float(str(np.float32(stored))) if self.scale == 1 else float(stored)
        return cells.show(self.kind, value * self.scale + self.origin)

    def _sizes(self, found: list[Any]) -> list[float]:
        sizes, strays = list[float](), []
        if self.kind == "text":
            sizes = [len(cells.label(cell).strip()) for cell in found]
            longest = int(max(sizes, default=0))
            limits.check(f"a text of {self.name!r}", longest, "characters", limits.MAX_CHARACTERS)
            return [size or math.nan for size in sizes]
        for cell in found:
            if is_text := cells.is_text(cell):
                text = cells.label(cell).strip()
                if (cell := notation.read(text, self.notations, self.unit)) is None:
                    strays += [text] * (text not in self.strays)
            elif self.known is None and self.kind == "number":
                cell = getattr(cell, "ordinal", cell)  # 0.1 read a period in Parquet as its number
            if type(cell) is float and self.kind == "number" and (is_text or not self.unit):
                sizes.append(cell)
                continue
            kind, size = cells.measure(cell)
            if kind != "empty":
                self._check(cell, kind, size, cells.has_zone(cell))
            sizes.append(size)
        if strays:
            few = len(strays) <= min(most_strays(len(found)), (1 - MOSTLY) * len(found) + 1e-9)
            others = [text for text in strays if notation.is_readable(text)]
            if others or not (few and self.notations):
                raise self._mismatch((others or strays)[0])
            warn_of_strays(self.name, strays)
        return sizes

    def _check(self, value: Any, kind: Kind, size: float, zoned: bool) -> None:
        if kind != self.kind or (self.unit in SCALES and size):
            raise self._mismatch(value)
        if kind == "date" and self.zoned == (not zoned):
            how = "tz_localize(None)" if zoned else "tz_localize(ZONE)"
            raise ValueError(
                f"column {self.name!r} held dates {'without' if zoned else 'with'} a time zone at "
                f"fit, but now they have {'one' if zoned else 'none'}, which would move them by "
                f"hours. Give them as at fit: in pandas, X[{self.name!r}].dt.{how}"
            )

    def _codes(self, column: Column) -> np.ndarray:
        found, rows = column.distinct()
        codes = [self._code_of.get(cells.label(cell)) for cell in found]
        if unseen := [k for k, code in enumerate(codes) if code is None]:
            for k in unseen:
                codes[k] = self._respelled(found[k])
            self._check_unseen(column, [found[k] for k in unseen if codes[k] is None], len(found))
        if self.gap_label and (rows < 0).any():
            self._warn_unseen("a missing value", self.gap_label)
        return np.array([*codes, None], np.float64)[rows]

    def _respelled(self, cell: Any) -> int | None:
        """The code of a cell that is no label as it stands. A CSV reader converts "00501"."""
        if self.known is None and isinstance(cell, uuid.UUID):  # 0.1 read one in Parquet as bytes
            return self._code_of.get(cells.label(cell.bytes))
        label = cells.label(cell)
        form = _loose(label)
        same = self._labels_like.get(form, [])
        if isinstance(form, str) or (cells.is_text(cell) and not self.typed):
            same = [other for other in same if tidy(other) == tidy(label)]
        elif len(same) > 1:
            raise self._ambiguous(label, same)
        return self._code_of[same[0]] if len(same) == 1 else None

    def _check_unseen(self, column: Column, unseen: list[Any], n_distinct: int) -> None:
        """Unseen labels are gaps, unless they show that the column was converted on its way."""
        values = column.values
        if column.cells is None and len(unseen) == n_distinct:
            kind = cells.measure(unseen[0])[0]
            if all(cells.measure(notation.read(label))[0] != kind for label in self.labels):
                raise self._mismatch(unseen[0])
        if values.dtype.kind == "f":
            exact = 2 ** (np.finfo(values.dtype).nmant + 1)
            if rounded := {cell for cell in unseen if abs(cell) >= exact}:
                for label in filter(str.isdecimal, self.labels):
                    if (cell := float(values.dtype.type(label))) in rounded:
                        raise self._ambiguous(cells.label(cell), [label, "its neighbours"])
        labels = [cells.label(cell) for cell in unseen]
        near = [label for label in labels if _loose(label) in self._labels_like]
        # Free text always has a few, among many that are simply new.
        if near and 2 * len(near) >= len(labels):
            self._warn_unseen(repr(near[0][:60]), self._labels_like[_loose(near[0])][0])

    def __getstate__(self) -> dict[str, Any]:
        return without_caches(self)

    @cached_property
    def _code_of(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _labels_like(self) -> dict[Any, list[str]]:
        index: dict[Any, list[str]] = {}
        for label in self.labels:
            index.setdefault(_loose(label), []).append(label)
        return index

    def _warn_unseen(self, what: str, label: str) -> None:
        warnings.warn(
            f"column {self.name!r} holds {what}, which is unseen and so counts as a gap. "
            f"The fit saw {label[:60]!r}.",
            stacklevel=2,
        )

    def _ambiguous(self, found: str, labels: list[str]) -> ValueError:
        return ValueError(
            f"column {self.name!r} holds {found}, which may be any of {labels[:10]}. Its labels "
            "were converted on their way here: read that column as text."
        )

    def _mismatch(self, cell: Any) -> ValueError:
        how = [" or ".join(self.notations), self.unit and f"in {self.unit}"]
        held = _HOLDS.get(self.kind, "text")
        held += f" ({', '.join(filter(None, how))})" if self.notations else ""
        return ValueError(
            f"column {self.name!r} held {held} at fit, but now holds {cells.label(cell)[:60]!r}"
        )


def most_strays(n_distinct: int) -> int:
    return max(10, n_distinct // 100)


def warn_of_strays(name: str, strays: Collection[str]) -> None:
    listed = [text[:60] for text in sorted(strays)[:10]]
    warnings.warn(
        f"column {name!r} holds {listed} among its numbers or dates, and they are read as gaps. "
        "If all its cells are labels, list it in categorical_features.",
        stacklevel=2,
    )


def without_caches(instance: Any) -> dict[str, Any]:
    """What to pickle of a dataclass: its fields alone."""
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def unmarked(values: np.ndarray, missing: float | None) -> np.ndarray:
    """With NaN for the number `missing`, in either precision."""
    if missing is None:
        return values
    return np.where(np.isin(values, [missing, float(to_float32(missing))]), np.nan, values)


def tidy(label: str) -> str:
    """What two spellings of one label have in common."""
    return unicodedata.normalize("NFC", label.strip())


def _loose(label: str) -> Any:
    """What a label has in common with those that it might be taken for."""
    folded = unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".!")
    return cells.value_of(label) or folded
