"""The one way to turn a raw table into a numeric matrix.

`Schema.fit(X)` decides what each column is from its values, unless it is declared as
categories. `schema.transform(X)` then gives float32 with categories as codes, and NaN for gaps and
unseen labels.
"""

from __future__ import annotations

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

import numpy as np

from ..forest.source_names import require_names
from ..limits import MAX_LABELS
from . import cells
from .cells import Kind, RawColumn
from .column import Column, unmarked

_NUMBER_LIKE = re.compile(r"[\s$€£(+\N{MINUS SIGN}-]*[.,]?\d[\d\s.,']*([eE][+-]?\d+)?[\s$€£%)-]*")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_LIKE = re.compile(
    rf"\s*(\d{{1,4}}([-/.])\d\d?\2|\d{{1,4}}[-/. ]+{_MONTH}[-/., ]+|{_MONTH} \d\d?,? )"
    r"\d{1,4}([ T].*)?"
)
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
# What a gap becomes as text, and what a CSV reader turns into a gap.
_WRITTEN_GAPS = {"nan", "NaN", "None", "<NA>", "NaT", "null", "NULL", "NA", "N/A", "n/a"}


@dataclass(frozen=True)
class Schema:
    """The fitted columns of a table. `named` says whether the table gave them their names."""

    columns: tuple[Column, ...]
    named: bool
    missing: float | None = None  # a number that stands for a gap

    @classmethod
    def fit(
        cls,
        X: Any,
        categorical: Iterable[str | int] | None = None,
        min_count: int = 1,
        missing: float | None = None,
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
        columns = tuple(_fit_column(c, j in forced, min_count, missing) for j, c in enumerate(raw))
        if dropped := [column.name for column in columns if column.kind == "empty"]:
            more = f" and {len(dropped) - 10:,} more" if len(dropped) > 10 else ""
            rare = ", or labels too rare to learn from, as an identifier does" * (min_count > 1)
            warnings.warn(
                f"the columns {dropped[:10]}{more} are ignored: they hold only gaps{rare}",
                stacklevel=2,
            )
        return cls(columns, named, missing)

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
            matrix[:, j] = column.transform(raw[j], self.missing if missing is None else missing)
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
        return asdict(self, dict_factory=_without_unused)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Schema:
        columns = tuple(Column(**{**c, "labels": tuple(c["labels"])}) for c in data["columns"])
        for column in columns:
            usable = math.isfinite(column.origin) and 0 < float(column.scale) < math.inf
            usable &= all(
                isinstance(text, str) for text in (column.name, column.gap_label, *column.labels)
            )
            if column.kind not in get_args(Kind) or not usable:
                raise ValueError(f"column {column.name!r} has an invalid description")
        missing = float(data["missing"]) if "missing" in data else None
        return cls(columns, bool(data["named"]), missing)


def _without_unused(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Fields that model format 1 lacks are left out where they say nothing."""
    return {key: v for key, v in fields if (key, v) not in (("missing", None), ("gap_label", ""))}


def _positions(wanted: Iterable[str | int] | None, names: list[str]) -> set[int]:
    return {column_position("categorical_features", item, names) for item in cells.listed(wanted)}


def column_position(parameter: str, item: Any, names: list[str]) -> int:
    """The column that `parameter` gives by its name or position."""
    if isinstance(item, str) and item in names:
        return names.index(item)
    if not (np.issubdtype(type(item), np.integer) and 0 <= int(item) < len(names)):
        raise ValueError(
            f"{parameter} lists {item!r}, which is neither the name nor the position of a column "
            "of X"
        )
    if str(item) in names and names[int(item)] != str(item):
        raise ValueError(
            f"{parameter} lists {item}, which is the name of one column and the position of "
            f"another: give the name as text, '{item}' or {names[int(item)]!r}"
        )
    return int(item)


def _fit_column(raw: RawColumn, forced: bool, min_count: int, missing: float | None) -> Column:
    declared = forced or raw.declared_category
    if not declared and (typed := cells.measure_array(raw)):
        return _measured_column(raw.name, *typed, missing)
    found, rows = cells.distinct(raw)
    present = [cell for cell in found if not cells.is_gap(cell)]
    if not declared and (column := _parsed_column(raw.name, present, missing)):
        return column
    counts: Counter[str] = Counter()
    for cell, count in zip(found, np.bincount(rows).tolist(), strict=True):
        # One reader gives an empty cell as a gap, and another as blank text.
        if not cells.is_gap(cell) and (label := cells.label(cell)).strip():
            counts[label] += count
    if missing is not None:
        counts.pop(cells.label(missing), None)
    if not declared:
        _warn_of_lookalikes(raw.name, counts, min_count)
    common = [label for label, count in counts.items() if count >= min_count]
    if len(common) > MAX_LABELS:
        warnings.warn(
            f"column {raw.name!r} has {len(common):,} labels, and the limit is {MAX_LABELS:,}: "
            "the rarest are taken as unseen",
            stacklevel=2,
        )
    kept = sorted(common, key=lambda label: (-counts[label], label))[:MAX_LABELS]
    gap_label = min(_WRITTEN_GAPS.intersection(kept), default="") * (len(present) == len(found))
    return Column(
        raw.name, "category" if kept else "empty", tuple(sorted(kept)), gap_label=gap_label
    )


def _parsed_column(name: str, present: Sequence[Any], missing: float | None) -> Column | None:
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
            + ". If they are labels, give it a category dtype.",
            stacklevel=2,
        )
    return _measured_column(name, kind, np.array([size for _, size in measured]), missing, decimal)


def _warn_of_lookalikes(name: str, counts: Counter[str], min_count: int) -> None:
    """Warn where most labels, or most rows, were probably meant as dates or numbers."""
    labels = [label for label in counts if label.strip().lower() not in cells.GAP_WORDS]
    if not labels:
        return
    rows = [counts[label] for label in labels]
    for kind, pattern in (("date", _DATE_LIKE), ("number", _NUMBER_LIKE)):
        like = [len(label) < 64 and bool(pattern.fullmatch(label)) for label in labels]
        if np.mean(like) >= 0.8 or np.average(like, weights=rows) >= 0.95:
            odd = min(labels, key=lambda label: (cells.measure(label)[0] == kind, label))
            lost = sum(count for count in counts.values() if count < min_count)
            fate = "it is dropped" if lost == counts.total() else "it is read as categories"
            if 0 < lost < counts.total():
                fate += f", and {lost:,} rows whose label is too rare as gaps"
            warnings.warn(
                f"column {name!r} looks like {kind}s, but holds text such as {odd[:60]!r}, so "
                f"{fate}. Convert it to {kind}s or, if they are labels, to a category dtype.",
                stacklevel=2,
            )
            return


def _measured_column(
    name: str, kind: Kind, values: np.ndarray, missing: float | None, decimal: str = "."
) -> Column:
    values = unmarked(values, missing) if kind == "number" else values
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
