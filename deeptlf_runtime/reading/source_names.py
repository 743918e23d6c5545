"""Which of a table's columns is which of a model's features."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..rules import LIGHTGBM, InputRules


def match_names(
    rules: InputRules, columns: Sequence[Any], owner: str = "the model"
) -> list[int | None]:
    """Where each of the model's features stands among `columns`; None for one that it dropped."""
    if rules.names is None:
        check_width(rules, len(columns), owner)
    elif rules.library == "catboost":
        return _match_any_order(rules, [str(name) for name in columns], owner)
    elif tuple(columns) != rules.names:
        _require_same(_spelled(rules, rules.names), _spelled(rules, columns), owner)
    return list(range(rules.n_features))


def _require_same(expected: list[str], found: list[str], owner: str) -> None:
    require_names(expected, found, owner)
    if others := list(Counter(found) - Counter(expected)):
        raise ValueError(f"X has columns that {owner} was not fitted with: {others[:10]}")
    for j, (name, wanted) in enumerate(zip(found, expected, strict=True)):
        if name != wanted:
            raise ValueError(
                f"the columns of X are not in the order that {owner} was fitted with: "
                f"column {j} is {name!r}, not {wanted!r}"
            )


def _match_any_order(rules: InputRules, found: list[str], owner: str) -> list[int | None]:
    """CatBoost goes by name, unless a feature has none: then the named ones must be in place."""
    unread = set(rules.ignored).difference(rules.derived.labelled if rules.derived else ())
    wanted = {j: name for j, name in enumerate(rules.names or ()) if name or j not in unread}
    blanks = list(wanted.values()).count("")
    if blanks > found.count(""):
        check_width(rules, len(found), owner)
        found = found[: rules.n_features]
        _require_same([wanted.get(j) or name for j, name in enumerate(found)], found, owner)
        return list(range(rules.n_features))
    require_names(list(wanted.values()), found, owner)
    uses, place = Counter(found), {name: j for j, name in enumerate(found)}
    if repeated := [name for name in wanted.values() if uses[name] > 1]:
        raise ValueError(f"X has several columns whose name reads {repeated[0]!r}")
    return [place[wanted[j]] if j in wanted else None for j in range(rules.n_features)]


def require_names(expected: Sequence[str], found: Sequence[str], owner: str) -> None:
    if absent := list(Counter(expected) - Counter(found)):
        others = list(Counter(found) - Counter(expected))
        raise ValueError(
            f"X lacks columns that {owner} was fitted with: {absent[:10]}"
            + (f" and {len(absent) - 10} more" if len(absent) > 10 else "")
            + (f". It has these instead: {others[:10]}" if others else "")
        )


def check_width(rules: InputRules, width: int, owner: str) -> None:
    if width > rules.n_features and rules.open_ended:
        warnings.warn(
            f"X has {width} features, and {owner} knows {rules.n_features}. As in CatBoost, the "
            "last ones are ignored, which is right only after drop_unused_features().",
            stacklevel=2,
        )
    elif width != rules.n_features:
        raise ValueError(
            f"X has {width} features, but {owner} is expecting {rules.n_features} features as input"
        )


def column_name(rules: InputRules, j: int) -> str:
    return f"column {rules.names[j]!r}" if rules.names and rules.names[j] else f"column {j}"


def _spelled(rules: InputRules, names: Sequence[Any]) -> list[str]:
    """Names as the library stores them."""
    texts = [str(name) for name in names]
    if rules.library in LIGHTGBM:
        return [re.sub(r"\s", "_", text) for text in texts]
    if rules.library == "xgboost" and not set(texts) <= set(rules.names or ()):
        # It joins the levels of a MultiIndex.
        return [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in names]
    return texts
