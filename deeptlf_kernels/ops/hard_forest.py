"""`leaf_index` and `hard_forest`: the leaves that rows reach, and the sum of their values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..forest import Forest
from ..reference.hard_forest import reached
from ..torch_private import in_forward_mode, in_transform, n_dispatch_modes
from .backend import has_cuda_kernels
from .blocks import forest_cells, in_blocks, row_blocks, summed_in
from .checks import check_leaves, check_outputs, check_rows, check_trees, check_vector
from .register import LIBRARY, register, register_native, widened

_ops = torch.ops.deeptlf


def leaf_index(x: Tensor, forest: Forest) -> Tensor:
    """The leaf that each row reaches in each tree.

    Parameters
    ----------
    x : Tensor of shape [B, F]
        Rows in the forest's column order, with categories as codes and NaN for gaps.
    forest : Forest
        Of T trees, on the device of `x`.

    Returns
    -------
    int32 Tensor of shape [B, T]
        The leaf's place among those of its tree, which are breadth first.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0, 0], [1.0, 3.0], default_left=[True, True])
    >>> dk.leaf_index(torch.tensor([[2.0]]), forest).tolist()
    [[1, 0]]
    """
    return _ops.leaf_index.default(x, forest)


def hard_forest(
    x: Tensor,
    forest: Forest,
    leaves: Tensor,
    bias: Tensor | None = None,
    tree_output: Tensor | None = None,
    threshold: Tensor | None = None,
) -> Tensor:
    """The sum over the trees of the values of the leaf that each row reaches.

    Values are added to the bias in the order of the trees, so a row's result does not depend on
    its batch. Gradients reach `leaves` and `bias`.

    Parameters
    ----------
    x, forest
        As for `leaf_index`.
    leaves : Tensor of shape [n_leaves, P]
        Each tree's leaves, breadth first.
    bias : Tensor of shape [P], optional
        Where each sum starts.
    tree_output : int32 Tensor of shape [T], optional
        For a booster that grows a tree for each class: the output, in `[0, P)`, to which each tree
        adds. `leaves` is then `[n_leaves, 1]`, and `bias` gives P.
    threshold : float32 Tensor of shape [n_nodes], optional
        Where it is not NaN, a numeric node sends a row right when `x.float() >= threshold`, in
        place of its own test. Gaps keep their routes. On a CPU, many rows take ten times as long.

    Returns
    -------
    Tensor of shape [B, P]
        In the dtype of `leaves`, which need not be that of `x`.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0, 0], [1.0, 3.0], default_left=[True, True])
    >>> leaves = torch.tensor([[1.0], [2.0], [10.0], [20.0]])
    >>> dk.hard_forest(torch.tensor([[2.0]]), forest, leaves).tolist()
    [[12.0]]
    """
    if _is_plain(x, leaves, bias):
        try:
            return _ops._hard_forest_fused.default(x, forest, leaves, bias, tree_output, threshold)
        except RuntimeError:
            pass  # the operator says more fully what is wrong
    return _ops.hard_forest.default(x, forest, leaves, bias, tree_output, threshold)


def _is_plain(x: Tensor, leaves: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernel is all that is needed. The operator's Python costs as much as one row."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is type(leaves) is Tensor
        and x.is_cpu
        and leaves.dtype.itemsize >= 4
        and not (
            x.requires_grad or leaves.requires_grad or (bias is not None and bias.requires_grad)
        )
        and not (
            in_transform() or n_dispatch_modes() or in_forward_mode() or torch.jit.is_tracing()
        )
    )


class _HardForestFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forest: Forest, leaves: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(x, *(*options, None, None, None)[1:3])
        ctx.forest = forest
        return _ops.hard_forest.default(x, forest, leaves, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *options = ctx.saved_tensors
        need_leaves, need_bias = ctx.needs_input_grad[2], any(ctx.needs_input_grad[3:4])
        op = _ops._hard_forest_backward.default
        grad_leaves = op(grad, x, ctx.forest, *options) if need_leaves else None
        return None, None, grad_leaves, grad.sum(0) if need_bias else None, None, None


def _shape(
    x: Tensor,
    fields: Sequence[Tensor],
    leaves: Tensor,
    bias: Tensor | None = None,
    tree_output: Tensor | None = None,
    threshold: Tensor | None = None,
) -> tuple[int, int]:
    forest = check_leaves(x, fields, leaves)
    if threshold is not None:
        check_vector("threshold", threshold, forest.n_nodes, torch.float32, forest)
    return x.shape[0], check_outputs(forest, leaves, bias, tree_output)


def _twin(x: Tensor, fields: Sequence[Tensor], leaves: Tensor, *options: Tensor | None) -> Tensor:
    cells = forest_cells(fields) + Forest(*fields).n_trees * leaves.shape[1]
    return in_blocks(reference.hard_forest, cells, x, fields, leaves, *options)


def _forward(x: Tensor, forest: Any, leaves: Tensor, *options: Tensor | None) -> Tensor:
    _shape(x, forest, leaves, *options)
    if x.is_cuda and not has_cuda_kernels():
        return _twin(x, forest, leaves, *options)
    op = _ops._hard_forest_fused.default
    return widened(op, x, forest, leaves, *options, dtype=leaves.dtype)


def _backward_shape(grad: Tensor, x: Tensor, fields: Any, tree_output: Any, _: Any) -> Tensor:
    width = grad.shape[1] if tree_output is None else 1
    return grad.new_empty(check_rows(x, fields).n_leaves, width)


def _backward_twin(grad: Tensor, x: Tensor, fields: Any, tree_output: Any, moved: Any) -> Tensor:
    forest, dtype = Forest(*fields), summed_in(grad.dtype)
    total = _backward_shape(grad, x, fields, tree_output, moved).zero_().to(dtype)
    cells = forest_cells(fields) + forest.n_trees * total.shape[1]
    for grad_block, block in zip(row_blocks(cells, grad), row_blocks(cells, x), strict=True):
        shares = grad_block[:, None] if tree_output is None else grad_block[:, tree_output, None]
        total = total.index_put((reached(block, forest, moved),), shares.to(dtype), accumulate=True)
    return total.to(grad.dtype)


def _backward(grad: Tensor, x: Tensor, forest: Any, *options: Tensor | None) -> Tensor:
    # The GPU's kernel adds atomically, in no fixed order.
    if x.is_cuda and (torch.are_deterministic_algorithms_enabled() or not has_cuda_kernels()):
        return _backward_twin(grad, x, forest, *options)
    op = _ops._hard_forest_fused_backward.default
    return widened(op, grad, x, forest, *options, dtype=grad.dtype)


def _index_shape(x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    return x.new_empty((x.shape[0], check_trees(x, fields).n_trees), dtype=torch.int32)


def _index_twin(x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    return in_blocks(reference.leaf_index, forest_cells(fields), x, fields)


register_native("leaf_index", _index_shape, _index_twin)
LIBRARY.impl("_hard_forest_fused", torch.library.fallthrough_kernel, "Autograd")
register(
    "hard_forest(Tensor x, Tensor[] forest, Tensor leaves, Tensor? bias=None, "
    "Tensor? tree_output=None, Tensor? threshold=None) -> Tensor",
    shape_rule=lambda *args: args[2].new_empty(_shape(*args)),
    kernel=_forward,
    twin=_twin,
    with_grad=_HardForestFunction,
    differentiable=slice(2, 4),
    by_output=(2, 3),
)
register(
    "_hard_forest_backward(Tensor grad, Tensor x, Tensor[] forest, Tensor? tree_output, "
    "Tensor? threshold) -> Tensor",
    shape_rule=_backward_shape,
    kernel=_backward,
    twin=_backward_twin,
    differentiable=slice(1),
    by_row=(),
)
