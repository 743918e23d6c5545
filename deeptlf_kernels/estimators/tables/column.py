"""One fitted column: how its cells become stored numbers."""

from __future__ import annotations

import math
import re
import unicodedata
import warnings
from collections import Counter
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from deeptlf_runtime.trees import to_float32

from . import cells
from .cells import Kind, RawColumn

# Far enough below float32's limit that a difference of two values is still finite.
LARGEST = 1e37
_MONTH = re.compile(r"\d{4}-\d\d")
# A time or a duration, as Python and pandas write them.
_SPAN = re.compile(r"(?=.)(?:(-?\d+) days?,? ?\+?)?(?:(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?)?")
_HOLDS = {"number": "numbers", "date": "dates", "duration": "durations", "category": "text"}


@dataclass(frozen=True)
class Column:
    """One fitted column.

    A category is stored as its position in `labels`. Anything else is stored as
    `(value - origin) / scale`, dates and durations in seconds, so that float32 neither merges
    values with a large offset nor overflows. An "empty" column is always NaN.
    """

    name: str
    kind: Kind
    labels: tuple[str, ...] = ()
    origin: float = 0.0
    scale: float = 1.0
    decimal: str = "."
    # A label such as "nan", if the fit had no gaps: a later gap may be that label, converted.
    gap_label: str = ""

    def read(self, raw: RawColumn) -> np.ndarray:
        """Codes, or values in their own units, as float64."""
        if self.kind == "empty":
            return np.full(len(raw.values), np.nan)
        if self.kind == "category":
            return self._codes(raw)
        if typed := cells.measure_array(raw):
            kind, values = typed
            if kind != self.kind and not np.isnan(values).all():
                raise self._mismatch(raw.values[~np.isnan(values)][0])
            return values
        found, rows = cells.distinct(raw)
        measured = [cells.measure(cell, self.decimal) for cell in found]
        for cell, (kind, _) in zip(found, measured, strict=True):
            if kind not in (self.kind, "empty"):
                raise self._mismatch(cell)
        return np.array([size for _, size in measured], dtype=np.float64)[rows]

    def read_plain(self, found: list[Any]) -> list[float] | None:
        """`read` for a few ordinary cells, without the cost of arrays. None if one is not."""
        values: list[Any] = [self._plain_value(cell) for cell in found]
        return None if None in values else values

    def _plain_value(self, cell: Any) -> float | None:
        kind = type(cell)
        if kind is str:
            return self._code_of.get(cell)
        if kind in (float, int, bool):
            if cell == cell and self.kind == "number":
                return cell if abs(cell) < LARGEST else None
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

    def _codes(self, raw: RawColumn) -> np.ndarray:
        found, rows = cells.distinct(raw)
        codes = np.array([self._code(cell) for cell in found], dtype=np.float64)
        unseen = [cell for cell, code in zip(found, codes.tolist(), strict=True) if code != code]
        if len(unseen) == len(found) and raw.values.dtype.kind in "biufmM":
            first = next((cell for cell in found if not cells.is_gap(cell)), None)
            if first is not None and cells.measure(first)[0] not in self._label_kinds:
                raise self._mismatch(first)
        if near := self._near_miss(unseen):
            warnings.warn(
                f"column {self.name!r} holds {near[0]}, which is unseen and so counts as a gap. "
                f"The fit saw {near[1][:60]!r}.",
                stacklevel=2,
            )
        return codes[rows]

    def _code(self, cell: Any) -> float:
        if cells.is_gap(cell):
            return math.nan
        label = cells.label(cell)
        if label in self._code_of:
            return self._code_of[label]
        other_form = _tidy(label) if isinstance(cell, str | bytes) else cells.value_of(label)
        return self._other_forms.get(other_form, math.nan)

    def _near_miss(self, unseen: list[Any]) -> tuple[str, str] | None:
        """A cell, and the label that it may have been. Spelling can tell labels apart."""
        labels = [cells.label(cell) for cell in unseen if not cells.is_gap(cell)]
        if self.gap_label and len(labels) < len(unseen):
            return "a missing value", self.gap_label
        for cell in unseen if labels and self._by_value else ():
            if twin := self._same_value(cell):
                return repr(cells.label(cell)[:60]), twin
        near = [label for label in labels if _loose(label) in self._loose_forms]
        # Free text always has a few, among many that are simply new.
        if near and 2 * len(near) >= len(labels):
            return repr(near[0][:60]), self._loose_forms[_loose(near[0])]
        return None

    def _same_value(self, cell: Any) -> str | None:
        """A label with the cell's value, also after either has been through float32."""
        value = None if cells.is_gap(cell) else _rough_value(cells.label(cell))
        if value in self._by_value:
            return self._by_value[value]
        if isinstance(cell, float | np.floating) and value in self._by_float32:
            return self._by_float32[value]
        return self._by_value.get(_narrowed(value)) if self._all_float32 else None

    def __getstate__(self) -> dict[str, Any]:
        return without_caches(self)

    @cached_property
    def _code_of(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _label_kinds(self) -> set[Kind]:
        return {cells.measure(label)[0] for label in self.labels}

    @cached_property
    def _by_value(self) -> dict[Any, str]:
        return {value: label for label in self.labels if (value := _rough_value(label)) is not None}

    @cached_property
    def _by_float32(self) -> dict[Any, str]:
        return {_narrowed(value): label for value, label in self._by_value.items()}

    @cached_property
    def _all_float32(self) -> bool:
        return self._by_float32.keys() == self._by_value.keys()

    @cached_property
    def _loose_forms(self) -> dict[str, str]:
        return {form: label for label in self.labels if (form := _loose(label))}

    @cached_property
    def _other_forms(self) -> dict[Any, int]:
        """Codes by tidied text, and by value, since a CSV reader converts "00501" and "True"."""
        forms = [
            (form, code)
            for code, label in enumerate(self.labels)
            for form in (_tidy(label), cells.value_of(label))
        ]
        counts = Counter(form for form, _ in forms)
        return {form: code for form, code in forms if form is not None and counts[form] == 1}

    def _mismatch(self, cell: Any) -> ValueError:
        return ValueError(
            f"column {self.name!r} held {_HOLDS[self.kind]} at fit, "
            f"but now holds {cells.label(cell)[:60]!r}"
        )


def without_caches(instance: Any) -> dict[str, Any]:
    """What to pickle of a dataclass: its fields alone."""
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def unmarked(values: np.ndarray, missing: float | None) -> np.ndarray:
    """With NaN for the number `missing`, in either precision."""
    if missing is None:
        return values
    return np.where(np.isin(values, [missing, float(to_float32(missing))]), np.nan, values)


def _rough_value(label: str) -> Any:
    """`value_of`, for more spellings, and for a long number what float64 leaves of it."""
    text = label.strip()
    if span := _SPAN.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in span.groups())
        return "duration", ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    text += "-01" if _MONTH.fullmatch(text) else ""
    text = text.replace(",", ".")
    kind, size = cells.measure(text)
    return size if kind == "number" and abs(size) >= 2**53 else cells.value_of(text)


def _narrowed(value: Any) -> Any:
    return float(to_float32(value)) if isinstance(value, float) else value


def _tidy(label: str) -> str:
    return unicodedata.normalize("NFC", label.strip())


def _loose(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".!")
