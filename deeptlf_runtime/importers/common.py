"""What the importers share: options, checked conversions of a file's fields, and the last step."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..ensemble import Ensemble, Margin
from ..flatten import SourceTrees, flatten
from ..plan import starts
from ..rules import InputRules

MAX_OUTPUTS = 1 << 20

# One tree's part of each array of `SourceTrees`, and by node, the leaves' "values" (a row each),
# their "cover" and, unless it is the node's place in the tree, the library's "number" for them.
Nodes = dict[str, np.ndarray]
Reader = TypeVar("Reader", bound=Callable[..., Any])

# Each reader takes one of these things, and `Options`.
MODELS: dict[str, Any] = {}  # a fitted instance of "package.Class", which need not be installed
FILES: dict[bytes, Any] = {}  # the bytes of a file whose start matches this regular expression
DOCUMENTS: dict[str, Any] = {}  # the content of a JSON file that has this key at its top


def reads(table: dict[Any, Any], *keys: Any) -> Callable[[Reader], Reader]:
    def enter(reader: Reader) -> Reader:
        table.update(dict.fromkeys(keys, reader))
        return reader

    return enter


class Options(NamedTuple):
    n_rounds: int | None = None
    given_missing: float | None = None
    # None for a live model. That is checked by its answers, so it may have keys that are unknown.
    file_size: int | None = None

    @property
    def missing(self) -> float:
        return np.nan if self.given_missing is None else self.given_missing

    def check_keys(self, part: Iterable[str], where: str, known: str) -> None:
        """A key that is not among the words of `known` could change what a file means."""
        if self.file_size is not None and (others := set(part).difference(known.split())):
            raise unknown(where, "key", min(others))

    def rounds(self, stored: int, default: int | None = None) -> int:
        """How many rounds to read: `n_rounds`, else where the model stops, else all."""
        if stored < 1:
            raise ValueError("the model has no trees")
        if self.n_rounds is None:
            if default is not None and not 1 <= default <= stored:
                raise ValueError(f"the best iteration is outside the model's {stored} rounds")
            return default or stored
        if not 1 <= self.n_rounds <= stored:
            raise ValueError(f"n_rounds must be from 1 to {stored}, got {self.n_rounds}")
        return self.n_rounds


def unknown(where: str, what: str, name: Any) -> ValueError:
    return ValueError(
        f"{where} has the unknown {what} {name!r:.80}. The model may come from a newer release of "
        "its library than this package knows"
    )


def check_values(values: np.ndarray, what: str, count: int) -> np.ndarray:
    """Codes from 0, of which `count` are known."""
    if len(others := values[(values < 0) | (values >= count)]):
        raise unknown("a split", what, int(others[0]))
    return values


def class_array(names: Any) -> np.ndarray:
    if not set(map(type, names)) <= {bool, int, float, str}:
        raise ValueError("a class is neither text nor a number")
    return np.array(names, object if str in map(type, names) else None)


def by_member(**groups: str) -> dict[str, str]:
    """From each word of a group to the group's name."""
    return {word: name for name, words in groups.items() for word in words.split()}


def not_fitted(model: Any) -> Exception:
    from sklearn.exceptions import NotFittedError

    return NotFittedError(f"this {type(model).__name__} is not fitted: fit it first")


def integers(values: Any, name: str, length: int | None = None) -> np.ndarray:
    return _vector(values, name, length, "biu", "integers").astype(np.int64)


def reals(values: Any, name: str, length: int | None = None) -> np.ndarray:
    return _vector(values, name, length, "iuf", "numbers").astype(np.float64)


def _vector(values: Any, name: str, length: int | None, kinds: str, what: str) -> np.ndarray:
    # NumPy would make every item as long as the longest text among them.
    plain = isinstance(values, list) and set(map(type, values)) <= {bool, int, float}
    array = np.asarray(values if plain or isinstance(values, np.ndarray) else None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise ValueError(f"{name} is not a list of {what}")
    if length is not None and len(array) != length:
        raise ValueError(f"{name} has length {len(array)}, where {length} is expected")
    return array


def output_count(count: int) -> int:
    if not 1 <= count <= MAX_OUTPUTS:
        raise ValueError(f"the model must have 1 to {MAX_OUTPUTS} outputs, but states {count}")
    return count


def assembled(
    trees: list[Nodes],
    rules: InputRules,
    margin: dict[str, Any] | str,
    classes: Any = None,
    n_pruned: int | None = 0,
    **routing: Any,
) -> Ensemble:
    """`routing` has the other fields of `SourceTrees`, and `margin` those of `Margin`, if any.

    Trees with a part cut off would still route rows, so only `n_pruned` nodes may be out of reach.
    By default a sum starts at 0, and trees of one output take the outputs in turn.
    """
    nodes: dict[str, Any] = {key: np.concatenate([t[key] for t in trees]) for key in trees[0]}
    start = starts([len(tree["left"]) for tree in trees])
    own_place = np.arange(start[-1]) - np.repeat(start[:-1], np.diff(start))
    values, cover, number = *map(nodes.pop, ("values", "cover")), nodes.pop("number", own_place)
    if "category_node" in nodes:
        nodes["category_node"] += np.repeat(start[:-1], [len(t["category_node"]) for t in trees])
    wide = rules.conventions.keeps_float64
    source = SourceTrees(start, **nodes, **routing, n_features=rules.width, keeps_float64=wide)
    forest, leaf = flatten(source)
    reached, stored = len(forest.feature) + len(leaf), start[-1] - (n_pruned or 0)
    if n_pruned is not None and reached != stored:
        raise ValueError(f"the trees are inconsistent: the roots reach {reached} of {stored} nodes")
    if not isinstance(margin, str):
        base = margin.get("base", np.zeros(values.shape[1]))
        in_turn = np.arange(len(trees)) % (len(base) // values.shape[1])
        margin = {"base": base, "leaf_values": values[leaf], "tree_output": in_turn} | margin
    total = margin if isinstance(margin, str) else Margin(**margin)
    return Ensemble(forest, rules, number[leaf], total, source.inclusive, cover[leaf], classes)
