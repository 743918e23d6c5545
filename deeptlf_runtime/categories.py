"""A model's rules, with what its owner or a frame settles of its labels."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, get_args

from .reading.columns import Column, is_gap
from .reading.labels import as_label, as_text, ask_for_categories, hashed, is_cut_from, may_be_codes
from .reading.names import feature_named
from .rules import InputRules, Labels, Unseen

Categories = Mapping[Any, Iterable[Any]]


def with_categories(
    rules: InputRules, categories: Categories | None, unseen: Unseen | None = None
) -> InputRules:
    """The rules with the caller's `categories=` and `unseen=`."""
    if unseen is not None and unseen not in get_args(Unseen):
        raise ValueError(f'unseen must be None, "missing" or "error", got {unseen!r}')
    if not isinstance(categories, Mapping | None):
        raise TypeError(f"categories must be a dict from column to labels, got {categories!r}")
    if not categories and unseen is None:
        return rules
    given = {
        feature_named(rules, key): _labels(rules, key, v) for key, v in (categories or {}).items()
    }
    for j in [j for j in given if j in rules.ignored or j in rules.known]:
        rules = _with_values(rules, j, given.pop(j))
    kept = rules.labels
    if any(kept.get(j) != given[j] and given[j] in rules.lists for j in given):
        # A list is not where the importer put it, unless it is that of several columns.
        kept = {j: own for j, own in kept.items() if own not in given.values() or not _is_text(own)}
    for j in given.keys() & kept.keys():
        if given[j] != kept[j] and not is_cut_from(given[j], kept[j]):
            raise _disagreement(rules, j, given[j], f"stores {list(kept[j][:10])}")
    rules = replace(
        rules,
        labels={**kept, **given},
        doubtful=tuple(j for j in rules.doubtful if j not in given),
        unseen=unseen or rules.unseen,
    )
    if rules.unplaced and (foreign := [j for j in given if given[j] not in rules.lists]):
        raise ValueError(
            f"the categories of {rules.column_name(foreign[0])} are none of the lists that the "
            f"model stores: {_shown(rules.unplaced)}"
        )
    if rules.unseen == "error" and rules.derived:
        for j in sorted(set(rules.hashed) - rules.derived.own_tables.keys() - rules.known.keys()):
            raise ValueError(
                f"the model does not record which labels of {rules.column_name(j)} it has seen. "
                f'For unseen="error", {ask_for_categories(rules, j)}'
            )
    return rules


def _with_values(rules: InputRules, j: int, labels: Labels) -> InputRules:
    """For a column whose trees or tables take the values of training themselves."""
    if j in rules.ignored:
        if rules.derived and not rules.derived.fits(j, hashed(map(as_text, labels))):
            fault = "has seen others. If it was fitted on codes, pass codes, and no categories"
            raise _disagreement(rules, j, labels, fault)
        return replace(rules, known={**rules.known, j: labels})
    stored = set(rules.known[j])
    if stored <= set(labels):
        return rules
    if not stored <= set(range(len(labels))):
        raise _disagreement(rules, j, labels, f"stores {list(rules.known[j][:10])}")
    return replace(  # It was fitted on codes, which its arrays go on holding.
        rules,
        labels={**rules.labels, j: labels},
        known={k: own for k, own in rules.known.items() if k != j},
        categorical=tuple(k for k in rules.categorical if k != j),
    )


def _disagreement(rules: InputRules, j: int, labels: Labels, fault: str) -> ValueError:
    return ValueError(
        f"categories has {list(labels[:10])} for {rules.column_name(j)}, and the model {fault}"
    )


def _is_text(labels: Labels) -> bool:
    return all(isinstance(label, str) for label in labels)


def _labels(rules: InputRules, key: Any, labels: Any) -> Labels:
    if isinstance(labels, str | bytes | Mapping | set | frozenset) or not hasattr(
        labels, "__len__"
    ):
        raise TypeError(f"categories[{key!r}] must be a list in training order, got {labels!r}")
    cells = labels.to_pylist() if hasattr(labels, "to_pylist") else list(labels)
    plain = tuple(
        c.decode(errors="surrogateescape") if type(c) is bytes else as_label(c) for c in cells
    )
    # LightGBM stores an empty list for a column that had only gaps.
    if not (plain or () in rules.lists) or any(map(is_gap, cells)) or len(set(plain)) < len(plain):
        raise ValueError(f"categories[{key!r}] must list each label once, and no gap")
    return plain


def placed(rules: InputRules, columns: Mapping[int, Column], as_labels: bool) -> InputRules:
    """The rules with each unplaced list given to a category-typed column of a frame, in order."""
    free = {j: column for j, column in columns.items() if j not in rules.labels}
    typed = [j for j, column in free.items() if column.is_category]
    if not rules.unplaced:
        # The model's own text, or a whole list, in another column: the counts agreed by chance.
        known = {label for own in rules.lists if typed and _is_text(own) for label in own}
        whole = any(tuple(free[j].categories) in rules.lists for j in typed)
        if not whole and all(known.isdisjoint(free[j].cells or ()) for j in typed):
            return rules
        return placed(replace(rules, labels={}), columns, as_labels)
    if len(typed) == len(rules.unplaced):
        labels = dict(zip(typed, rules.unplaced, strict=True))
        return replace(rules, labels={**rules.labels, **labels})
    numbers = not as_labels and all(column.cells is None for column in free.values())
    if numbers and all(map(may_be_codes, rules.unplaced)):
        return rules
    raise ValueError(
        f"the model stores {len(rules.unplaced)} lists of labels without their columns, and X has "
        f"{len(typed)} category-typed columns for them: {[free[j].name for j in typed][:10]}. "
        "Give X the types of training, or say whose each list is, as categories={column: labels}. "
        f"The lists begin {_shown(rules.unplaced)}"
    )


def _shown(lists: Iterable[Labels]) -> list[list[Any]]:
    return [list(labels[:5]) for labels in lists][:10]
