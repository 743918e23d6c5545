"""What a column is, decided from its values: numbers, dates, durations or labels."""

from __future__ import annotations

import math
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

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


def fit_column(raw: RawColumn, forced: bool, min_count: int, missing: float | None) -> Column:
    """`forced` declares it as labels. A label in fewer than `min_count` rows is left out."""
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
    had_gaps = len(present) < len(found)
    gap_label = "" if had_gaps else min(_WRITTEN_GAPS.intersection(kept), default="")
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
    low, middle, high = _quartiles(levels)
    whole_range = float(levels[-1]) - float(levels[0])
    spread = high - low or whole_range
    # Far from 0, float32 would spend its digits on what all the values share.
    far_from_zero = abs(middle) > 64 * spread
    origin = middle if kind == "date" or far_from_zero else 0.0
    typical_size = max(abs(low - origin), abs(high - origin)) or min(spread, 1e308) or 1.0
    return Column(name, kind, origin=origin, scale=_scale_for(typical_size), decimal=decimal)


def _quartiles(levels: np.ndarray) -> list[float]:
    last = len(levels) - 1
    return [float(levels[last * k // 4]) for k in (1, 2, 3)]


def _scale_for(size: float) -> float:
    """1 well within float32's range, and otherwise a power of two, which divides exactly."""
    if 1e-20 < size < 1e20:
        return 1.0
    _, exponent = math.frexp(size)
    return math.ldexp(0.5, exponent)
