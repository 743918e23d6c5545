from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

class Forest:
    def __init__(self, trees: Any, plan: Any) -> None: ...

class Derived:
    def __init__(self, arrays: dict[str, NDArray], part_column: NDArray) -> None: ...
    def fill(self, x: NDArray, hashes: NDArray, missing: float, threads: int) -> None: ...

class TreeShap:
    def __init__(
        self,
        forest: Forest,
        leaves: NDArray,
        bias: NDArray,
        tree_output: NDArray | None,
        player: NDArray | None,
        players: int,
        cover: NDArray | None,
        background: NDArray | None,
        pairs: bool,
    ) -> None: ...
    def run(
        self, x: NDArray, out: NDArray, progress: Callable[[float], None], threads: int, keep: bool
    ) -> None: ...

def hard_forest(
    forest: Forest,
    x: NDArray,
    leaves: NDArray,
    bias: NDArray,
    tree_output: NDArray | None,
    threads: int,
) -> NDArray: ...
def leaf_index(forest: Forest, x: NDArray, threads: int) -> NDArray: ...
def label_hash(text: str | bytes) -> int: ...
def read_records(
    records: list[Any], keys: tuple[Any, ...], ways: tuple[Any, ...], x: NDArray, hashes: NDArray
) -> bool: ...
def breadth_first(
    tree_start: NDArray, left: NDArray, right: NDArray
) -> tuple[NDArray, NDArray, NDArray, NDArray]: ...
def distinct(objects: list[Any]) -> tuple[list[Any], NDArray]: ...
def renumbered(codes: NDArray) -> tuple[NDArray, NDArray]: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str) -> None: ...
