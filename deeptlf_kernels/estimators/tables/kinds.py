"""What a column is, decided from its values: numbers, dates, durations, labels or text."""

import math
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from deeptlf_runtime.reading.columns import Column

from ..limits import MAX_LABELS
from . import cells, notation
from .cells import Kind
from .column import MOSTLY, FittedColumn, most_strays, tidy, unmarked, warn_of_strays
from .words import is_free_text

# What a gap becomes as text, and what a CSV reader turns into a gap.
_WRITTEN_GAPS = {"nan", "NaN", "None", "<NA>", "NaT", "null", "NULL", "NA", "N/A", "n/a"}
_FEW_LABELS, _ROWS_OF_A_CODE, _TRIED_FIRST = 32, 10, 200
_LONGEST_SHORT_YEARS = 75


class _Reading(NamedTuple):
    """One way to read a column's texts."""

    notations: tuple[str, ...]
    unit: str
    values: dict[str, Any]  # without the strays


def fit_column(
    column: Column, forced: bool, min_count: int, missing: float | None, text: bool | None
) -> FittedColumn:
    """`forced` declares it as labels. A label in fewer than `min_count` rows is left out.

    `text` says whether it is free text, or is None to go by its cells.
    """
    name, declared = column.name, forced or column.is_category
    if text and (forced or (column.cells is None and not column.is_gap().all())):
        reason = "is in categorical_features too" if forced else "holds no text"
        raise ValueError(f"text_features lists column {name!r}, which {reason}")
    if column.cells is None and not declared:
        kind, sizes = cells.measure_column(column)
        return _measured_column(name, kind, sizes, missing, column.zone is not None)
    found, rows = column.distinct()
    if not (declared or text) and (fitted := _parsed_column(name, found, rows, missing)):
        return fitted
    counts: Counter[str] = Counter()
    for cell, count in zip(found, np.bincount(rows[rows >= 0]).tolist(), strict=True):
        # One reader gives an empty cell as a gap, and another as blank text.
        if (label := cells.label(cell)).strip():
            counts[label] += count
    if counts and (text or (text is None and not declared and is_free_text(counts))):
        return FittedColumn(name, "text", known=round(counts.total() / len(rows), 3))
    if missing is not None:
        counts.pop(cells.label(missing), None)
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        if (usual := spellings.setdefault(tidy(label), label)) != label:
            counts[usual] += counts.pop(label)
    common = [label for label, count in counts.items() if count >= min_count]
    if len(common) > MAX_LABELS:
        warnings.warn(
            f"column {name!r} has {len(common):,} labels, and the limit is {MAX_LABELS:,}: "
            "the rarest are taken as unseen",
            stacklevel=2,
        )
    kept = sorted(common, key=lambda label: (-counts[label], label))[:MAX_LABELS]
    return FittedColumn(
        name,
        "category" if kept else "empty",
        tuple(sorted(kept)),
        typed=not any(map(cells.is_text, found)),
        gap_label="" if (rows < 0).any() else min(_WRITTEN_GAPS.intersection(kept), default=""),
        known=round(sum(counts[label] for label in kept) / len(rows), 3),
        rare=len(counts) - len(kept),
    )


def _parsed_column(
    name: str, found: list[Any], rows: np.ndarray, missing: float | None
) -> FittedColumn | None:
    """The column, if its cells are of one measurable kind, but for a few stray words."""
    found = [cells.label(cell).strip() if cells.is_text(cell) else cell for cell in found]
    words = dict.fromkeys(cell for cell in found if type(cell) is str)
    texts = [text for text in words if text.lower() not in notation.GAP_WORDS]
    n_others = sum(type(cell) is not str for cell in found)
    reading: _Reading | None = _Reading((), "", {})
    if texts:
        reading = _only_reading(name, texts, n_others, int((rows >= 0).sum()))
    if reading is None:
        return None
    values = [reading.values.get(cell) if type(cell) is str else cell for cell in found]
    measured = [cells.measure(value) for value in values]
    kinds = {kind for kind, _ in measured} - {"empty"}
    if len(kinds) != 1 or (kind := kinds.pop()) == "category":
        return None
    zones = {cells.has_zone(value) for value in values if value is not None}
    if kind == "date" and len(zones) > 1:
        raise ValueError(
            f"column {name!r} holds dates with a time zone and dates without one. If those are in "
            f"UTC, convert it with pd.to_datetime(X[{name!r}], format='mixed', utc=True)"
        )
    if strays := tuple(sorted(set(texts) - reading.values.keys())):
        warn_of_strays(name, strays)
    elif kind == "number" and words:
        gaps = sorted(words.keys() - set(texts))
        warnings.warn(
            f"column {name!r} holds numbers as text. It is read as numbers"
            + " with decimal commas" * (reading.notations == ("decimal comma",))
            + (f", taking {gaps} as gaps" if gaps else "")
            + ". If they are labels, list it in categorical_features.",
            stacklevel=2,
        )
    sizes = np.array([*(size for _, size in measured), np.nan])[rows]
    fitted = _measured_column(name, kind, sizes, missing, zones.pop())
    return replace(fitted, notations=reading.notations, unit=reading.unit, strays=strays)


def _only_reading(name: str, texts: list[str], n_others: int, n_rows: int) -> _Reading | None:
    """None if the texts are labels, and an error if they are numbers or dates that are unclear.

    `n_others` counts the column's distinct cells that are not text.
    """
    n_distinct, tried = len(texts) + n_others, texts[:: len(texts) // _TRIED_FIRST + 1]
    unit = Counter(map(notation.unit_of, tried)).most_common(1)[0][0]
    # A word after a number is a unit only if most of them have it: "12A" and "14C" are seats.
    like = [text for text in tried if notation.is_readable(text, [unit])]
    if len(like) / len(tried) * len(texts) + n_others < MOSTLY * n_distinct:
        return None
    few_labels = n_distinct <= _FEW_LABELS and n_rows >= 2 * n_distinct
    if few_labels and unit.isalpha():  # "2 rooms" and "3 rooms" may be followed by "studio"
        return None
    readings = _readings(texts, unit, most_strays(n_distinct))
    if len(readings) == 1 and not (few_labels and len(readings[0].values) < len(texts)):
        _check_century(name, readings[0])
        return readings[0]
    # Such as diagnoses, of which most are numbers and many begin with a letter.
    codes = not readings and len(like) < len(tried) and n_rows >= _ROWS_OF_A_CODE * n_distinct
    if few_labels or codes:
        return None
    raise ValueError(
        (_ambiguity(name, *readings) if readings else _mixture(name, texts, unit))
        + "\nIf its cells are labels, list it in categorical_features."
    )


def _readings(texts: list[str], unit: str, most: int) -> list[_Reading]:
    """Those that leave no more than `most` stray words, and no number or date unread."""
    readings: list[_Reading] = []
    for name in notation.MARKS | notation.ORDERS:
        own_unit = unit if name in notation.MARKS else ""
        values = {}
        for k, text in enumerate(texts):
            if (value := notation.read(text, (name,), own_unit)) is not None:
                values[text] = value
            elif k - len(values) >= most or notation.is_readable(text):
                break
        else:
            if readings and readings[-1].values == values:
                readings[-1] = readings[-1]._replace(notations=(*readings[-1].notations, name))
            else:
                readings.append(_Reading((name,), own_unit, values))
    readings = [reading for reading in readings if reading.values] or readings
    if [reading.notations for reading in readings] == [(name,) for name in notation.MARKS]:
        point = readings[0].values
        if all("." in text or not point[text] for text in point):
            return [readings[0]._replace(notations=(notation.DOTTED,))]
        if unit in ("$", "£") and not any("." in text for text in point):  # cents have two digits
            return readings[:1]
    return readings


def _ambiguity(name: str, *readings: _Reading) -> str:
    values = [reading.values for reading in readings]
    text = next(text for text in values[0] if any(v.get(text) != values[0][text] for v in values))
    ways = [
        f"\n  {how}, {text!r} is {cells.label(found[text])}: "
        + notation.conversion(name, found, text, how)
        for (how, *_), _, found in readings
    ]
    return f"column {name!r} can be read in {len(ways)} ways. Convert it yourself:{''.join(ways)}"


def _mixture(name: str, texts: Collection[str], unit: str) -> str:
    unread = (
        [text[:60] for text in texts if notation.read(text, (how,), unit) is None]
        for how in notation.MARKS | notation.ORDERS
    )
    return (
        f"column {name!r} is mostly numbers or dates, but no one notation reads all of it: it also "
        f"holds {min(unread, key=len)[:5]}. Mend those cells, or convert it yourself, as with "
        f"pd.to_numeric(X[{name!r}], errors='coerce') or pd.to_datetime."
    )


def _check_century(name: str, reading: _Reading) -> None:
    """`strptime` puts a year of two digits between 1969 and 2068."""
    dates = {text: value for text, value in reading.values.items() if hasattr(value, "year")}
    short = {date.year: text for text, date in dates.items() if f"{date.year:04}" not in text}
    if short and max(short) - min(short) > _LONGEST_SHORT_YEARS:
        raise ValueError(
            f"column {name!r} has years of two digits, whose century is unclear: "
            f"{short[max(short)]!r} would be in {max(short)}, and {short[min(short)]!r} in "
            f"{min(short)}. Convert it to dates yourself."
        )


def _measured_column(
    name: str, kind: Kind, values: np.ndarray, missing: float | None, zoned: bool
) -> FittedColumn:
    values = unmarked(values, missing) if kind == "number" else values
    if not (known := np.mean(values == values)):
        return FittedColumn(name, "empty", known=0.0)
    levels = np.unique(values[np.isfinite(values)])
    if len(levels) < 2:
        levels = np.union1d(levels, [0.0])
    low, middle, high = (float(levels[(len(levels) - 1) * k // 4]) for k in (1, 2, 3))
    whole_range = float(levels[-1]) - float(levels[0])
    spread = high - low or whole_range
    # Far from 0, float32 would spend its digits on what all the values share.
    far_from_zero = abs(middle) > 64 * spread
    origin = middle if kind == "date" or far_from_zero else 0.0
    typical_size = max(abs(low - origin), abs(high - origin)) or min(spread, 1e308) or 1.0
    return FittedColumn(
        name,
        kind,
        origin=origin,
        scale=_scale_for(typical_size),
        zoned=zoned if kind == "date" else None,
        known=round(float(known), 3),
    )


def _scale_for(size: float) -> float:
    """1 well within float32's range, and otherwise a power of two, which divides exactly."""
    if 1e-20 < size < 1e20:
        return 1.0
    _, exponent = math.frexp(size)
    return math.ldexp(0.5, exponent)
