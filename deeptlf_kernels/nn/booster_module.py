"""What the modules that stand for a fitted booster have in common."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

from torch import Tensor

from ..forest import Forest
from ..forest.ensemble import Ensemble, InputRules, Margin
from ..ops.checks import NO_TREES
from .forest_buffers import ForestBuffers
from .forest_module import ForestModule


class Source(NamedTuple):
    """What a booster says of its input and its output. Pickles name this class."""

    rules: InputRules
    margin: Margin  # without its leaf values, which are the module's
    signs: list[int]  # the checksum of the forest that these belong to


class BoosterModule(ForestModule):
    """A module that reads tables as its booster's library does, without that library."""

    _source: Source | None = None

    def _trees(self) -> ForestBuffers:
        return next(child for child in self.children() if isinstance(child, ForestBuffers))

    def _standing_for(self, ensemble: Ensemble) -> Self:
        margin = ensemble.require_margin()
        bare = replace(margin, leaf_values=margin.leaf_values[:0].copy())
        self._source = Source(ensemble.rules, bare, self._trees()._signs)
        return self

    def _require_source(self) -> Source:
        if self._source is None or self._source.signs != self._trees()._signs:
            raise ValueError(
                f"this {type(self).__name__} was built from tensors or loaded from another "
                "model's state_dict, so it does not know its booster's columns, labels and "
                "objective: call it on a tensor, or make it with from_model or from_file"
            )
        return self._source

    def to_tensor(self, X: Any) -> Tensor:
        """X as the module's input, on the module's device.

        X is an array, a sparse matrix or a data frame, as the booster's own `predict` takes it.
        Names, labels and absent entries are read by the rules of its library.
        """
        from ..forest.source_input import to_tensor

        x = to_tensor(self._require_source().rules, X, type(self).__name__)
        return x.to(self._trees().mark.device)


def check_leaf_table(
    forest: Forest, leaves: Tensor, base: Tensor, tree_output: Tensor | None = None
) -> None:
    """Check a constructor's arguments, contents included, which no operator does."""
    if forest.n_trees == 0:
        raise ValueError(NO_TREES)
    width, name = (base.numel(), "outputs") if tree_output is None else (1, "1")
    if base.dim() != 1 or not len(base) or leaves.shape != (forest.n_leaves, width):
        raise ValueError(
            f"leaves and base must have shapes [{forest.n_leaves}, {name}] and [outputs], "
            f"got {list(leaves.shape)} and {list(base.shape)}"
        )
    if tree_output is not None and (
        tree_output.shape != (forest.n_trees,)
        or tree_output.is_floating_point()
        or not (tree_output.is_meta or 0 <= tree_output.min() <= tree_output.max() < len(base))
    ):
        raise ValueError(
            f"tree_output must hold an integer in [0, {len(base)}) for each of "
            f"{forest.n_trees} trees"
        )
