"""The one way to turn a raw table into a numeric matrix.

`Schema.fit(X)` decides what each column is from its values, so the container and the dtype do not
matter. `schema.transform(X)` then gives float32 with categories as codes, and NaN for gaps and
unseen labels.
"""

from __future__ import annotations

import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from ..forest.source_names import require_names
from ..limits import MAX_LABELS
from . import cells
from .cells import Kind, RawColumn

# Far enough below float32's limit that a difference of two values is still finite.
LARGEST = 1e37
_NUMBER_LIKE = re.compile(r"[\s$€£(+\N{MINUS SIGN}-]*[.,]?\d[\d\s.,']*([eE][+-]?\d+)?[\s$€£%)-]*")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_LIKE = re.compile(
    rf"\s*(\d{{1,4}}([-/.])\d\d?\2|\d{{1,4}}[-/. ]+{_MONTH}[-/., ]+|{_MONTH} \d\d?,? )"
    r"\d{1,4}([ T].*)?"
)
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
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

    def transform(self, raw: RawColumn, missing: float | None = None) -> np.ndarray:
        """The stored values, as float32. The number `missing` is a gap, in either precision."""
        values = self.read(raw)
        with np.errstate(over="ignore"):
            if missing is not None and self.kind == "number":
                marks = [missing, float(np.float32(missing))]
                values = np.where(np.isin(values, marks), np.nan, values)
            values = (values - self.origin) / self.scale
        return values.clip(-LARGEST, LARGEST).astype(np.float32)

    def show(self, stored: float) -> str:
        """A stored value, such as a threshold or a code, as the user would write it."""
        if self.kind == "category":
            return self.labels[int(stored)]
        value = float(str(np.float32(stored))) if self.scale == 1 else float(stored)
        return cells.show(self.kind, value * self.scale + self.origin)

    def _codes(self, raw: RawColumn) -> np.ndarray:
        found, rows = cells.distinct(raw)
        position = {label: code for code, label in enumerate(self.labels)}

        def code(cell: Any) -> float:
            label = cells.label(cell)
            if label in position:
                return position[label]
            key = _tidy if isinstance(cell, str | bytes) else cells.value_of
            return self._other_forms.get(key(label), np.nan)

        codes = np.array([np.nan if cells.is_gap(c) else code(c) for c in found], dtype=np.float64)
        present = [cell for cell in found if not cells.is_gap(cell)]
        if present and raw.values.dtype.kind in "biufmM" and np.isnan(codes).all():
            kind = cells.measure(present[0])[0]
            if all(cells.measure(label)[0] != kind for label in self.labels):
                raise self._mismatch(present[0])
        self._warn_of_respellings(found, codes)
        return codes[rows]

    def _warn_of_respellings(self, found: list[Any], codes: np.ndarray) -> None:
        """Case can tell labels apart, so a near match is reported and not taken."""
        unseen = [k for k in np.flatnonzero(np.isnan(codes)) if isinstance(found[k], str)]
        near = [k for k in unseen if _loose(found[k]) in self._loose_forms]
        # Free text always has a few, among many that are simply new.
        if near and 2 * len(near) >= len(unseen):
            cell = str(found[near[0]])
            warnings.warn(
                f"column {self.name!r} holds {cell[:60]!r}, which is unseen and so counts as a "
                f"gap. The fit saw {self._loose_forms[_loose(cell)][:60]!r}.",
                stacklevel=2,
            )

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


@dataclass(frozen=True)
class Schema:
    """The fitted columns of a table. `named` says whether the table gave them their names."""

    columns: tuple[Column, ...]
    named: bool

    @classmethod
    def fit(
        cls, X: Any, categorical: Iterable[str | int] | None = None, min_count: int = 1
    ) -> Schema:
        """Learn the columns of X.

        `categorical` lists further categories, by name or position. A label in fewer than
        `min_count` rows counts as unseen.
        """
        raw, named = cells.split_columns(X)
        if len(raw[0].values) == 0:
            raise ValueError(
                f"X has 0 sample(s) (shape=(0, {len(raw)})) while a minimum of 1 is required."
            )
        names = [column.name for column in raw]
        if len(set(names)) < len(names):
            raise ValueError(f"X has two columns named {Counter(names).most_common(1)[0][0]!r}")
        forced = _positions(categorical, names)
        return cls(tuple(_fit_column(c, j in forced, min_count) for j, c in enumerate(raw)), named)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def n_labels(self) -> list[int]:
        """For each column, how many codes it has: 0 unless it is a category."""
        return [len(column.labels) for column in self.columns]

    def transform(
        self, X: Any, owner: str = "the model", missing: float | None = None
    ) -> np.ndarray:
        """X as float32 `[rows, columns]`. `owner` is who the error messages speak for."""
        raw = self.align(X, owner)
        matrix = np.empty((len(raw[0].values), len(raw)), dtype=np.float32)
        for j, column in enumerate(self.columns):
            matrix[:, j] = column.transform(raw[j], missing)
        return matrix

    def align(self, X: Any, owner: str = "the model") -> list[RawColumn]:
        """The fitted columns of X in fitted order: by name where both have names."""
        raw, named = cells.split_columns(X, set(self.names) if self.named else None)
        if named and self.named:
            by_name = {column.name: column for column in raw}
            require_names(self.names, list(by_name), owner)
            return [by_name[name] for name in self.names]
        if len(raw) != len(self.columns):
            raise ValueError(
                f"X has {len(raw)} features, but {owner} is expecting {len(self.columns)} "
                "features as input" + (f": {self.names}" if self.named else ".")
            )
        if self.named and not all(name.isdigit() for name in self.names):
            warnings.warn(
                f"X does not have valid feature names, but {owner} was fitted with feature "
                "names: its columns are taken in the fitted order",
                stacklevel=2,
            )
        elif named and not all(column.name.isdigit() for column in raw):
            warnings.warn(
                f"X has feature names, but {owner} was fitted without feature names: its columns "
                "are taken in their order",
                stacklevel=2,
            )
        return raw

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Schema:
        columns = tuple(Column(**{**c, "labels": tuple(c["labels"])}) for c in data["columns"])
        for column in columns:
            usable = math.isfinite(column.origin) and 0 < float(column.scale) < math.inf
            usable &= all(isinstance(text, str) for text in (column.name, *column.labels))
            if column.kind not in get_args(Kind) or not usable:
                raise ValueError(f"column {column.name!r} has an invalid description")
        return cls(columns, bool(data["named"]))


def _tidy(label: str) -> str:
    return unicodedata.normalize("NFC", label.strip())


def _loose(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".!")


def _positions(wanted: Iterable[str | int] | None, names: list[str]) -> set[int]:
    positions = set()
    for item in cells.listed(wanted):
        if isinstance(item, str) and item in names:
            positions.add(names.index(item))
        elif np.issubdtype(type(item), np.integer) and 0 <= int(item) < len(names):
            if str(item) in names and names[int(item)] != str(item):
                raise ValueError(
                    f"categorical_features lists {item}, which is the name of one column and the "
                    f"position of another: give the name as text, '{item}' or {names[int(item)]!r}"
                )
            positions.add(int(item))
        else:
            raise ValueError(
                f"categorical_features lists {item!r}, which is neither the name nor the "
                "position of a column of X"
            )
    return positions


def _fit_column(raw: RawColumn, forced: bool, min_count: int) -> Column:
    typed = cells.measure_array(raw)
    if typed and not (forced or raw.declared_category):
        return _measured_column(raw.name, *typed)
    found, rows = cells.distinct(raw)
    present = [cell for cell in found if not cells.is_gap(cell)]
    # Text and booleans are read alike in every dtype, so a category dtype decides only the rest.
    alike = any(isinstance(cell, str | bytes | bool | np.bool_) for cell in present)
    parsed = not forced and (alike or not raw.declared_category)
    if parsed and (column := _parsed_column(raw.name, present)):
        return column
    counts: Counter[str] = Counter()
    for cell, count in zip(found, np.bincount(rows).tolist(), strict=True):
        # One reader gives an empty cell as a gap, and another as blank text.
        if not cells.is_gap(cell) and (label := cells.label(cell)).strip():
            counts[label] += count
    if parsed:
        _warn_of_lookalikes(raw.name, counts)
    common = [label for label, count in counts.items() if count >= min_count]
    if len(common) > MAX_LABELS:
        warnings.warn(
            f"column {raw.name!r} has {len(common):,} labels, and the limit is {MAX_LABELS:,}: "
            "the rarest are taken as unseen",
            stacklevel=2,
        )
    kept = sorted(common, key=lambda label: (-counts[label], label))[:MAX_LABELS]
    return Column(raw.name, "category" if kept else "empty", tuple(sorted(kept)))


def _parsed_column(name: str, present: Sequence[Any]) -> Column | None:
    """The column, if all its cells are of one measurable kind."""
    texts = [cell for cell in present if isinstance(cell, str)]
    # "1,500" alone could be either notation; one "1,5" settles it.
    comma = any("," in text and not _THOUSANDS.fullmatch(text) for text in texts)
    decimal = "," if comma else "."
    measured = []
    for cell in present:
        measured.append(cells.measure(cell, decimal))
        if measured[-1][0] == "category":
            return None
    kinds = {kind for kind, _ in measured} - {"empty"}
    if len(kinds) != 1:
        return None
    kind = kinds.pop()
    if kind == "number" and any(isinstance(cell, str | bytes) for cell in present):
        gaps = [str(c) for c, (k, _) in zip(present, measured, strict=True) if k == "empty"]
        warnings.warn(
            f"column {name!r} holds numbers as text. It is read as numbers"
            + (" with decimal commas" if comma else "")
            + (f", taking {sorted(gaps)} as gaps" if gaps else "")
            + ". If they are labels, make it a category of integers, or list it in a classifier's "
            "or regressor's categorical_features.",
            stacklevel=2,
        )
    return _measured_column(name, kind, np.array([size for _, size in measured]), decimal)


def _warn_of_lookalikes(name: str, counts: Counter[str]) -> None:
    """Warn where most labels, or most rows, were probably meant as dates or numbers."""
    labels = [label for label in counts if label.strip().lower() not in cells.GAP_WORDS]
    if not labels:
        return
    rows = [counts[label] for label in labels]
    for kind, pattern in (("date", _DATE_LIKE), ("number", _NUMBER_LIKE)):
        like = [len(label) < 64 and bool(pattern.fullmatch(label)) for label in labels]
        if np.mean(like) >= 0.8 or np.average(like, weights=rows) >= 0.95:
            odd = min(labels, key=lambda label: (cells.measure(label)[0] == kind, label))
            warnings.warn(
                f"column {name!r} looks like {kind}s, but holds text such as {odd[:60]!r}, so it "
                f"is read as categories. Convert it to {kind}s, or list it in "
                "categorical_features.",
                stacklevel=2,
            )
            return


def _measured_column(name: str, kind: Kind, values: np.ndarray, decimal: str = ".") -> Column:
    if np.isnan(values).all():
        return Column(name, "empty")
    levels = np.unique(values[np.isfinite(values)])
    if len(levels) < 2:
        levels = np.union1d(levels, [0.0])
    low, middle, high = (float(levels[(len(levels) - 1) * k // 4]) for k in (1, 2, 3))
    spread = high - low or float(levels[-1]) - float(levels[0])
    origin = middle if kind == "date" or abs(middle) > 64 * spread else 0.0
    size = max(abs(low - origin), abs(high - origin)) or min(spread, 1e308) or 1.0
    # A power of two divides without rounding.
    scale = 1.0 if 1e-20 < size < 1e20 else math.ldexp(0.5, math.frexp(size)[1])
    return Column(name, kind, origin=origin, scale=scale, decimal=decimal)
