"""Which of a table's columns is which of a model's features."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..rules import InputRules
from .table import require_names

Places = Sequence[int | None]  # of each feature among the columns; None for one that was dropped


def find_columns(rules: InputRules, names: Sequence[Any] | None, width: int, owner: str) -> Places:
    """By name where both have names, in any order and among others; otherwise by position."""
    if names is not None and rules.names is not None:
        # A server sends the same names with every request.
        last, places = rules.memo.get("names", (None, None))
        if last != (names := tuple(names)):
            places = _by_name(rules, names, owner)
            rules.memo["names"] = names, places
        return places
    _require_width(rules, width, owner)
    return range(width)


def _require_width(rules: InputRules, width: int, owner: str) -> None:
    if width != rules.n_features:
        raise ValueError(
            f"X has {width} features, but {owner} is expecting {rules.n_features} features as input"
        )


def _by_name(rules: InputRules, names: Sequence[Any], owner: str) -> Places:
    stored = _spelled(rules, rules.names or ())
    found = _spelled(rules, names)
    if not set(stored) <= set(found):  # XGBoost joins the levels of a MultiIndex
        joined = (" ".join(map(str, name)) if isinstance(name, tuple) else name for name in names)
        found = _spelled(rules, list(joined))
    if found == stored:
        return range(len(stored))
    unread = set(rules.ignored).difference(rules.hashed)
    wanted = {j: name for j, name in enumerate(stored) if name or j not in unread}
    if list(wanted.values()).count("") > found.count(""):
        _require_width(rules, len(found), owner)
        if moved := [name for j, name in wanted.items() if name and name != found[j]]:
            raise ValueError(
                f"{owner} has no name for some columns, so X must have the order of training, "
                f"and {moved[0]!r} is not in its place"
            )
        return range(len(stored))
    require_names(list(wanted.values()), found, owner)
    uses, place = Counter(found), {name: j for j, name in enumerate(found)}
    if repeated := [name for name in wanted.values() if uses[name] > 1]:
        raise ValueError(f"X has several columns whose name reads {repeated[0]!r}")
    return [place[wanted[j]] if j in wanted else None for j in range(rules.n_features)]


def _spelled(rules: InputRules, names: Sequence[Any]) -> list[str]:
    """Names as the library stores them."""
    texts = [str(name) for name in names]
    return [re.sub(r"\s", "_", text) for text in texts] if rules.conventions.underscores else texts


def feature_named(rules: InputRules, key: Any) -> int:
    """The feature that a name or a position stands for."""
    names, (name,) = _spelled(rules, rules.names or ()), _spelled(rules, [key])
    if name in names:
        return names.index(name)
    if not isinstance(key, str | bool) and key in range(rules.n_features):
        return int(key)
    has = f"the columns {list(rules.names[:20])}" if rules.names else "no names: give positions"
    raise ValueError(f"categories has the key {key!r}, and the model has {has}")
