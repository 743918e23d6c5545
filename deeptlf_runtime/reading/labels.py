"""A column's labels as the codes or hashes that a model takes. Each distinct label is read once."""

import numbers
import re
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ..rules import InputRules, Label, Labels
from .columns import Column

_NUMBER, _TEXT = numbers.Number | np.bool_, str | bytes
_SPELLS_INTEGER = re.compile(r"\s*\d+(\.0*)?\s*")


class Index(NamedTuple):
    """What reading a cell needs of a column's labels, in a time that does not grow with them."""

    code: dict[Any, int]
    all_text: bool
    all_numbers: bool
    all_ascii: bool
    may_be_codes: bool


def index_of(rules: InputRules, j: int) -> Index:
    if (index := rules.memo.get(j)) is None:
        labels = rules.labels[j] if j in rules.labels else rules.known[j]
        kinds = {isinstance(label, str) for label in labels if label is not None}
        index = rules.memo[j] = Index(
            {label: code for code, label in enumerate(labels)},
            all_text=kinds == {True},
            all_numbers=kinds == {False},
            all_ascii=all(str(label).isascii() for label in labels),
            may_be_codes=may_be_codes(labels),
        )
    return index


def as_label(cell: Any) -> Label:
    """The form in which a model stores it."""
    cell = cell.item() if isinstance(cell, np.generic) and cell.dtype.kind not in "mM" else cell
    return cell if isinstance(cell, Label) else str(cell)


def may_be_codes(labels: Labels) -> bool:
    """Whether a column of numbers can have only one meaning beside these labels: their codes."""
    # A reader of CSV turns the label "101" into a number.
    read = (float(s) if isinstance(s, str) and _SPELLS_INTEGER.fullmatch(s) else s for s in labels)
    return all(isinstance(label, str | None) or label == code for code, label in enumerate(read))


def holds_codes(rules: InputRules, j: int, column: Column) -> bool:
    """Whether a frame's plain column of numbers is the codes of labels that are text."""
    if column.values.dtype.kind == "b" or not index_of(rules, j).may_be_codes:
        return False
    return not (column.values >= len(rules.labels[j])).any()


def ask_for_categories(rules: InputRules, j: int) -> str:
    return f"give the labels in training order, as categories={{{rules.key(j)!r}: [...]}}"


def held(column: Column, places: Iterable[int]) -> list[Any]:
    """Those of the cells at `places` that some row holds. A type may declare others."""
    chosen = np.fromiter(places, np.int64)
    if not len(chosen):
        return []
    return [(column.cells or [])[k] for k in chosen[np.isin(chosen, column.values)][:5].tolist()]


def by_cell(column: Column) -> Column:
    """The column as distinct cells, also where it has numbers."""
    if column.cells is not None:
        return column
    cells, places = column.distinct()
    return Column(column.name, places, cells)


def codes(rules: InputRules, j: int, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The code of each distinct cell and then that of a gap; and each row's place among those."""
    index, column, name = index_of(rules, j), by_cell(column), rules.column_name(j)
    cells = column.cells or []
    _check_undamaged(rules, j, index, column)
    found = [index.code.get(cell) for cell in cells]
    for k in (k for k, code in enumerate(found) if code is None):
        found[k] = index.code.get(as_label(cells[k]))
        if found[k] is None and isinstance(cells[k], bytes):
            found[k] = index.code.get(cells[k].decode(errors="surrogateescape"))
    unseen = [k for k, code in enumerate(found) if code is None]
    # Every label of another type is unseen, and to read them all as gaps would hide the mistake.
    if index.all_text or index.all_numbers:
        own = _TEXT if index.all_text else _NUMBER
        other = (k for k in unseen if not isinstance(cells[k], own))
        if column.is_category:  # its labels may be intervals, which a model stores as text
            other = (k for k in other if isinstance(cells[k], _NUMBER | _TEXT))
        if wrong := held(column, other):
            raise ValueError(
                f"{name} holds {wrong[0]!r}, and the model's labels are "
                f"{'text' if index.all_text else 'numbers'}, such as {next(iter(index.code))!r}"
            )
    if rules.unseen == "error":
        refuse_unseen(name, held(column, unseen))
    return np.array([*found, None], dtype=np.float64), column.values


def refuse_unseen(name: str, labels: list[Any]) -> None:
    if labels:
        raise ValueError(
            f"{name} has labels that the model does not hold: {labels}. "
            'To read unseen labels as gaps, import the model with unseen="missing".'
        )


def is_cut_from(whole: Labels, stored: Labels) -> bool:
    """Whether XGBoost before 3.4 made `stored` of `whole`.

    It took characters for bytes. Where the labels were bytes, it cut their `repr` to their length.
    """

    def encoded(labels: Labels) -> list[bytes]:
        return [str(label).encode(errors="surrogateescape") for label in labels]

    def gives_stored(text: bytes, sizes: Iterable[int]) -> bool:
        cut = (text[start:end] for start, end in pairwise(accumulate(sizes, initial=0)))
        # Earlier releases of this package kept nothing of a character that was cut.
        left, kept = ([b.decode(errors="replace") for b in own] for own in (cut, encoded(stored)))
        return left == kept

    raw = encoded(whole)
    return whole != stored and (
        gives_stored(b"".join(raw), (len(str(label)) for label in whole))
        or gives_stored("".join(map(repr, raw)).encode(), map(len, raw))
    )


def _check_undamaged(rules: InputRules, j: int, index: Index, column: Column) -> None:
    # Text that was cut short keeps at least one byte that is not ASCII.
    if (index.all_ascii and j not in rules.doubtful) or not rules.conventions.cuts_labels:
        return
    declared = set(column.categories)
    if j in rules.doubtful:
        damaged = declared != index.code.keys() and not column.is_gap().all()
    else:  # a cut label shifts those after it, so it matters even if no row has it
        damaged = is_cut_from(tuple(column.categories), rules.labels[j])
    if damaged:
        raise ValueError(
            f"the model's labels for {rules.column_name(j)} may be damaged, since XGBoost before "
            f"3.4 cuts non-ASCII text and bytes short: {ask_for_categories(rules, j)}"
        )


def check_not_codes(rules: InputRules, j: int, column: Column) -> None:
    """Refuse a number of a frame's plain column that could be the code of another label."""
    labels, code = rules.labels[j], index_of(rules, j).code
    for cell in column.cells or ():
        if 0 <= cell < len(labels) and cell % 1 == 0 and code.get(cell) != cell:
            raise ValueError(
                f"{rules.column_name(j)} was categorical at fit and now holds numbers such as "
                f"{cell!r}, which could be its labels or its codes: give it a categorical type"
            )


def hashes(rules: InputRules, j: int, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct label's hash, and each row's place. As in CatBoost, 7 is the same as "7"."""
    column, name = by_cell(column), rules.column_name(j)
    texts = list(map(as_text, column.cells or ()))
    wrong = held(column, (k for k, text in enumerate(texts) if text is None))
    if wrong or column.values.min(initial=0) < 0:
        raise ValueError(
            f"{name} holds {repr(wrong[0]) if wrong else 'a gap'}, and CatBoost takes only text "
            "and integers as labels: convert gaps and other values as for training"
        )
    found = hashed(texts)
    if rules.unseen == "error" and rules.derived:
        if j not in rules.known:
            seen = rules.derived.has_seen(j, found)
        else:
            if ("texts", j) not in rules.memo:
                rules.memo["texts", j] = set(map(as_text, rules.known[j]))
            seen = np.array([text in rules.memo["texts", j] for text in texts], bool)
        refuse_unseen(name, held(column, np.flatnonzero(~seen)))
    return found, column.values


def hashed(texts: Iterable[bytes | None]) -> np.ndarray:
    return np.array([_native.label_hash(text or b"") for text in texts], np.int32)


def as_text(cell: Any) -> bytes | None:
    if isinstance(cell, str):
        return cell.encode(errors="surrogatepass")
    if isinstance(cell, numbers.Integral | np.bool_):
        return b"%d" % int(cell)
    return cell if isinstance(cell, bytes) else None
