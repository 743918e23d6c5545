"""A readable name for each bit: the condition under which it is 1."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from deeptlf_runtime.rules import InputRules
from deeptlf_runtime.trees import KIND_MASK, LISTED_RIGHT, ZERO_BAND, Kind, Trees

from ..forest import Forest, trees_of

MAX_LISTED = 8
_LARGEST = float(np.finfo(np.float32).max)

# Writes a threshold or a category code of a feature as the user knows it.
Show = Callable[[int, np.floating], str]


def show_number(value: np.floating) -> str:
    """The shortest text that identifies the value in its own precision."""
    if 1e-4 <= abs(value) < 1e16 or value == 0:
        return np.format_float_positional(value + 0, trim="-")
    return np.format_float_scientific(value, trim="-")


def show_labels(rules: InputRules) -> Show:
    """Writes a category as its label, where the model has one that can be trusted."""
    labels = {j: v for j, v in rules.labels.items() if j not in rules.doubtful}

    def show(feature: int, value: np.floating) -> str:
        if feature in labels and value in range(len(labels[feature])):
            return str(labels[feature][int(value)])
        return show_number(value)

    return show


def rule_names(forest: Forest, inclusive: bool, names: Sequence[str], show: Show) -> list[str]:
    """Distinct names. They avoid brackets, commas and `<`, which tree libraries refuse in names."""
    return _distinct(rule_texts(trees_of(forest), inclusive, names, show))


def rule_texts(trees: Trees, inclusive: bool, names: Sequence[str], show: Show) -> list[str]:
    bound = trees.threshold
    if len(trees.bound64):
        bound = trees.bound64.view(np.float64)
    elif inclusive:
        with np.errstate(over="ignore", under="ignore"):
            bound = np.nextafter(bound, np.float32(-np.inf))
    listed = defaultdict(list)
    for node, category in zip(trees.category_node.tolist(), trees.categories(), strict=True):
        listed[node].append(category)

    texts = []
    for node, (feature, rule, default_left) in enumerate(
        zip(trees.feature.tolist(), trees.rules().tolist(), trees.default_left, strict=True)
    ):
        name, kind = names[feature], rule & KIND_MASK
        if kind >= Kind.FLOOR:
            labels = [show(feature, code) for code in sorted(listed[node])[:MAX_LISTED]]
            test = _membership(labels, len(listed[node]), bool(rule & LISTED_RIGHT))
        else:
            test = _comparison(feature, bound[node], inclusive, show)
        texts.append(f"{name} {_with_gaps(test, not default_left, kind == Kind.ZERO_MISSING)}")
    return texts


def _membership(labels: list[str], count: int, listed_right: bool) -> str | bool:
    if not count:
        return not listed_right
    more = [f"{count - len(labels)} more"] if count > len(labels) else []
    return f"{'in' if listed_right else 'not in'} ({' | '.join(labels + more)})"


def _comparison(feature: int, bound: np.floating, inclusive: bool, show: Show) -> str | bool:
    """The test that sends a value right, or a bool if that is the same for all finite values."""
    value = float(bound)
    if value == np.inf or (inclusive and value == _LARGEST):
        return False
    if value in (-np.inf, -_LARGEST):
        return True
    if value == ZERO_BAND:
        return "> 0"
    if value == np.nextafter(-ZERO_BAND, -1):
        return ">= 0"
    return f"{'>' if inclusive else '>='} {show(feature, bound)}"


def _with_gaps(test: str | bool, gaps_right: bool, zero_is_gap: bool) -> str:
    gaps = "missing or 0" if zero_is_gap else "missing"
    if test is True:
        return "is anything" if gaps_right else f"is not {gaps}"
    if test is False:
        return f"is {gaps}" if gaps_right else "is nothing"
    if gaps_right:
        return f"{test} or {gaps}"
    return f"{test} and not 0" if zero_is_gap else test


def _distinct(texts: list[str]) -> list[str]:
    """Number the repeats, as in `age >= 37.5 #2`."""
    uses: Counter[str] = Counter()
    taken = set(texts)
    names = []
    for text in texts:
        name = text
        uses[text] += 1
        while uses[text] > 1 and (name := f"{text} #{uses[text]}") in taken:
            uses[text] += 1
        names.append(name)
    return names
