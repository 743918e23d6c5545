"""`tree_shap`: the exact Shapley values of a sum of leaves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..forest import Forest
from .backend import has_cuda_kernels
from .blocks import forest_cells, in_blocks, row_blocks, summed_in
from .checks import check_device, check_float, check_leaves, check_like, check_outputs, check_vector
from .register import register, widened


def tree_shap(
    x: Tensor,
    forest: Forest,
    leaves: Tensor,
    cover: Tensor | None = None,
    background: Tensor | None = None,
    bias: Tensor | None = None,
    tree_output: Tensor | None = None,
    player: Tensor | None = None,
    pairs: bool = False,
) -> Tensor:
    """Each column's exact Shapley value for `hard_forest(x, forest, leaves, bias, tree_output)`.

    Give either `cover` or `background`. The result has no gradient.

    Parameters
    ----------
    x, forest, leaves, bias, tree_output
        As for `hard_forest`.
    cover : Tensor of shape [n_leaves], optional
        The training weight that reached each leaf, in the dtype of `leaves`. Where a column is
        absent, a row goes both ways in that proportion, and half each way at a node that has none.
    background : Tensor of shape [M, F], optional
        Absent columns take the values of each of these rows in turn.
    player : int32 Tensor of shape [F], optional
        The column, in `[0, F)`, for which each plays. Those of one player are absent together.
    pairs : bool
        Split each value into interactions with the other columns, and the rest on the diagonal.
        This needs `cover`.

    Returns
    -------
    Tensor of shape [B, P, F + 1], or [B, P, F + 1, F + 1] for pairs
        In the dtype of `leaves`. The last value is the result when every column is absent.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0, 1], [1.0, 3.0], default_left=[True, True])
    >>> leaves = torch.tensor([[1.0], [2.0], [10.0], [20.0]])
    >>> x, background = torch.tensor([[2.0, 2.0]]), torch.tensor([[0.0, 4.0]])
    >>> dk.tree_shap(x, forest, leaves, background=background).tolist()
    [[[1.0, -10.0, 21.0]]]
    """
    options = cover, background, bias, tree_output, player, pairs
    return torch.ops.deeptlf.tree_shap.default(x, forest, leaves, *options)


def _filled(options: Sequence[Any]) -> tuple[Any, ...]:
    """The dispatcher leaves out the arguments at the end that have their defaults."""
    return (*options, *(None, None, None, None, None, False)[len(options) :])


def _shape(x: Tensor, fields: Sequence[Tensor], leaves: Tensor, *options: Any) -> tuple[int, ...]:
    cover, background, bias, tree_output, player, pairs = _filled(options)
    forest, columns = check_leaves(x, fields, leaves), x.shape[1]
    if (cover is None) == (background is None):
        raise RuntimeError("give either cover or background, and not both")
    if cover is not None:
        check_like("cover", cover, (forest.n_leaves,), "leaves", leaves)
    elif pairs:
        raise RuntimeError("pairs need cover, and cannot take a background")
    else:
        check_float("background", background, "rows, features")
        check_device("background", background, "x", x)
        if background.shape[0] == 0 or background.shape[1] != columns:
            raise RuntimeError(
                f"background must have at least one row of {columns} columns, as x has, "
                f"got {list(background.shape)}"
            )
    if player is not None:
        check_vector("player", player, columns, torch.int32, forest)
    outputs = check_outputs(forest, leaves, bias, tree_output)
    return x.shape[0], outputs, *[columns + 1] * (1 + pairs)


def _twin(x: Tensor, fields: Sequence[Tensor], leaves: Tensor, *options: Any) -> Tensor:
    cover, background, *rest, pairs = _filled(options)
    forest, outputs = Forest(*fields), _shape(x, fields, leaves, *options)[1]
    per_leaf = (forest.extent.shape[1] + 1) ** (1 + pairs) * outputs
    cells = forest_cells(forest) + forest.n_leaves * per_leaf
    if background is None:
        return in_blocks(reference.tree_shap, cells, x, forest, leaves, cover, None, *rest, pairs)
    wide = leaves.to(summed_in(leaves.dtype))
    total: Any = 0
    for block in row_blocks(cells, background):
        part = in_blocks(
            reference.tree_shap, cells * len(block), x, forest, wide, None, block, *rest
        )
        total = total + part * (len(block) / len(background))
    return total.to(leaves.dtype)


def _forward(x: Tensor, forest: Any, leaves: Tensor, *options: Any) -> Tensor:
    shape, options = _shape(x, forest, leaves, *options), _filled(options)
    if x.is_cuda and (options[0] is None or options[-1] or not has_cuda_kernels()):
        return _twin(x, forest, leaves, *options)
    op = torch.ops.deeptlf._tree_shap_fused.default
    return widened(op, x, forest, leaves, *options, dtype=leaves.dtype).view(shape)


register(
    "tree_shap(Tensor x, Tensor[] forest, Tensor leaves, Tensor? cover=None, "
    "Tensor? background=None, Tensor? bias=None, Tensor? tree_output=None, Tensor? player=None, "
    "bool pairs=False) -> Tensor",
    shape_rule=lambda *args: args[2].new_empty(_shape(*args)),
    kernel=_forward,
    twin=_twin,
    differentiable=slice(0),
)
