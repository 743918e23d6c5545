"""What the importers share: their options, and checked conversions of a file's fields."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..flatten import SourceTrees, flatten
from ..trees import Trees

MAX_OUTPUTS = 1 << 20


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


def starts(sizes: Iterable[int]) -> np.ndarray:
    return np.cumsum([0, *sizes], dtype=np.int64)


def joined(trees: list[dict[str, np.ndarray]]) -> dict[str, Any]:
    """The trees' arrays end to end. `category_node` comes to count from the first tree."""
    nodes = {key: np.concatenate([tree[key] for tree in trees]) for key in trees[0]}
    nodes["tree_start"] = starts(len(tree["left"]) for tree in trees)
    if "category_node" in nodes:
        listed = [len(tree["category_node"]) for tree in trees]
        nodes["category_node"] += np.repeat(nodes["tree_start"][:-1], listed)
    return nodes


def flatten_all(source: SourceTrees, n_pruned: int = 0) -> tuple[Trees, np.ndarray]:
    """`flatten`, refusing trees with a part cut off, which would still route rows."""
    forest, leaf_node = flatten(source)
    reached, stored = len(forest.feature) + len(leaf_node), len(source.left) - n_pruned
    if reached != stored:
        raise ValueError(f"the trees are inconsistent: the roots reach {reached} of {stored} nodes")
    return forest, leaf_node


def number_in_tree(node: np.ndarray, tree_start: np.ndarray) -> np.ndarray:
    return node - tree_start[np.searchsorted(tree_start, node, side="right") - 1]
