"""Category labels to the codes that XGBoost, LightGBM and histogram boosting split on."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import narwhals as nw
import numpy as np

from ..rules import LIGHTGBM, InputRules, Label
from .containers import is_category, is_gap
from .source_names import column_name

Columns = dict[int, nw.Series[Any]]  # by the model's feature


def settled(rules: InputRules, columns: Columns) -> InputRules:
    """The rules, with what a frame shows of whose labels are whose, and which are sound."""
    labels = by_column(rules, columns)
    if not labels:
        return rules
    sound = {j for j in labels if set(_declared(columns[j])) == set(labels[j])}
    doubtful = tuple(j for j in rules.doubtful if j not in sound)
    if rules.library not in LIGHTGBM:
        labels = rules.labels_by_column() | labels
    return replace(rules, labelled=tuple(labels), labels=tuple(labels.values()), doubtful=doubtful)


def _holds_objects(series: nw.Series[Any]) -> bool:
    if series.implementation.is_pandas_like():
        return str(series.to_native().dtype) == "object"
    return series.dtype == nw.Object


def _declared(series: nw.Series[Any]) -> list[Any]:
    """The categories in the column's own order, where its type fixes one."""
    if series.implementation.is_pandas_like() and hasattr(series.to_native().dtype, "categories"):
        return series.to_native().dtype.categories.tolist()
    return list(series.dtype.categories) if isinstance(series.dtype, nw.Enum) else []


def by_column(rules: InputRules, columns: Columns) -> dict[int, tuple[Label, ...]]:
    """The frame's columns that hold labels, and the labels that the model knows for each."""
    labels = rules.labels_by_column()
    if rules.library == "histogram" or rules.labels is None:
        return labels
    held = [j for j, c in columns.items() if is_category(c) or c.dtype in (nw.String, nw.Object)]
    if rules.library == "xgboost":
        for j in labels.keys() - held:
            if rules.indexed(labels.pop(j)).like_other_codes and not columns[j].is_null().all():
                raise ValueError(
                    f"{column_name(rules, j)} was categorical at fit and now holds numbers, which "
                    "could be its labels or its codes: give it a categorical type"
                )
        for j in labels.keys() & rules.doubtful:
            labels[j] = _mended(rules, j, labels[j], _declared(columns[j]))
        return labels
    held = [j for j in held if not (_holds_objects(columns[j]) and columns[j].is_null().all())]
    if not held and not any(rules.indexed(each).like_other_codes for each in rules.labels):
        return {}
    # LightGBM keeps a list of labels for each categorical column in turn, without its position.
    if len(held) < len(rules.labels):
        # A column of gaps alone has whatever type None or NaN gave it.
        places = set(rules.labelled or range(len(columns))) - set(held)
        blank = [j for j in places if columns[j].is_null().all()]
        if len(held) + len(blank) == len(rules.labels):
            held = sorted(held + blank)
    if len(held) != len(rules.labels):
        raise ValueError(
            f"the model was fitted with {len(rules.labels)} categorical columns, but X has "
            f"{len(held)} of categories or text: {[columns[j].name for j in held][:10]}"
        )
    return dict(zip(held, rules.labels, strict=True))


def _mended(
    rules: InputRules, j: int, stored: tuple[Label, ...], declared: list[Any]
) -> tuple[Label, ...]:
    """The column's categories, if XGBoost before 3.4 would have cut them to the stored labels."""
    text = "".join(map(str, declared)).encode()
    offsets = np.cumsum([0, *(len(str(label)) for label in declared)])
    cut = tuple(text[start:end].decode(errors="replace") for start, end in pairwise(offsets))
    # XGBoost merges categories whose cut labels are equal.
    if cut != stored or len(set(cut)) < len(cut):
        return stored
    warnings.warn(
        f"XGBoost before 3.4 stored the non-ASCII labels of {column_name(rules, j)} cut short. "
        "The column's categories fit what is left, and are taken to be those of training.",
        stacklevel=2,
    )
    return tuple(declared)


def series_codes(
    rules: InputRules, j: int, series: nw.Series[Any], labels: Sequence[Label]
) -> np.ndarray:
    # Labels that XGBoost cut short keep at least one byte that is not ASCII.
    in_question = rules.missing is not None or not rules.indexed(labels).all_ascii
    declared = _declared(series) if rules.library == "xgboost" and in_question else []
    if declared and rules.missing is not None:
        # XGBoost looks for `missing` among the frame's own codes, and only then recodes them.
        code = slice(int(rules.missing), int(rules.missing) + 1)
        if declared[code] != list(labels[code]):
            raise ValueError(
                f"the model has missing={rules.missing:g}, which XGBoost takes for a code of "
                f"{column_name(rules, j)}, and that code now has another label: give the column "
                "the categories of training, in their order"
            )
    return codes(rules, j, series.to_list(), labels, declared)


def codes(
    rules: InputRules,
    j: int,
    cells: list[Any],
    labels: Sequence[Label],
    declared: Sequence[Any] = (),
) -> np.ndarray:
    index, found = rules.indexed(labels), {}
    for cell in dict.fromkeys(cells):
        key = cell.item() if isinstance(cell, np.generic) else cell
        found[cell] = index.code.get(key if isinstance(key, Label) else str(key), np.nan)
    unseen = [cell for cell, code in found.items() if code != code and not is_gap(cell)]
    if rules.library == "xgboost":
        _check_xgboost_labels(rules, j, labels, declared, unseen)
    elif unseen and index.all_text and all(isinstance(c, int | float) for c in unseen):
        raise ValueError(f"{column_name(rules, j)} held text at fit, but now holds {unseen[0]!r}")
    return np.array([found[cell] for cell in cells], dtype=np.float64)


def _check_xgboost_labels(
    rules: InputRules, j: int, labels: Sequence[Label], declared: Sequence[Any], unseen: list[Any]
) -> None:
    name, known = column_name(rules, j), rules.indexed(labels).code
    # A label that was cut short shifts those after it, so it matters even if no row has it.
    foreign = [label for label in declared if label not in known and not str(label).isascii()]
    if j in rules.doubtful and set(declared) != set(labels):
        raise ValueError(
            f"the categories of {name} are not the labels in the model, which may be damaged: "
            "XGBoost before 3.4 cuts non-ASCII labels short. Pass the training codes as numbers, "
            "or train again with ASCII labels or XGBoost 3.4."
        )
    if unseen or foreign:
        raise ValueError(
            f"{name} has labels that the XGBoost model does not hold: {(unseen or foreign)[:5]}. "
            "XGBoost refuses unseen labels; make them missing values to route them as gaps."
        )


def own_codes(rules: InputRules, j: int, series: nw.Series[Any]) -> np.ndarray:
    """What XGBoost and LightGBM do when the model has no labels: trust the column's own order."""
    name = column_name(rules, j)
    if rules.library not in LIGHTGBM and j not in rules.categorical:
        raise ValueError(f"{name} held numbers at fit, but now is categorical")
    position = {label: code for code, label in enumerate(_declared(series))}
    if not position and not series.is_null().all():
        raise ValueError(f"the model stores no labels for {name}: pass its codes, or an Enum")
    warnings.warn(
        f"the model stores no labels for {name}, so its codes are used as they are. They are right "
        "only if its categories are those of training, in the same order.",
        stacklevel=2,
    )
    return np.array([position.get(cell, np.nan) for cell in series.to_list()], dtype=np.float64)
