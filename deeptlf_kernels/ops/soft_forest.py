from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..forest import Forest
from .backend import has_cuda_kernels
from .blocks import forest_cells, gradients_in_blocks, in_blocks
from .checks import check_leaves, check_like, check_outputs
from .register import register, widened

_ops = torch.ops.deeptlf


def soft_forest(
    x: Tensor,
    forest: Forest,
    threshold: Tensor,
    sharpness: Tensor,
    leaves: Tensor,
    bias: Tensor | None = None,
    tree_output: Tensor | None = None,
) -> Tensor:
    """The sum over a forest's trees of each leaf's probability times its values.

    A numeric node sends `sigmoid(sharpness * (x - threshold))` to the right. Gaps and categorical
    nodes keep the forest's own hard routing.

    Parameters
    ----------
    x : Tensor of shape [B, F]
        Rows in the forest's column order, with categories as codes and NaN for gaps.
    forest : Forest
        On the device of `x`.
    threshold : Tensor of shape [n_nodes]
        Where each gate is half open. It takes the place of `forest.threshold`.
    sharpness : Tensor of shape [n_nodes]
        Each gate's logits for one unit of its feature.
    leaves : Tensor of shape [n_leaves, P]
        Each leaf's values, tree by tree, and breadth first within a tree.
    bias, tree_output : optional
        As for `hard_forest`.

    Returns
    -------
    Tensor of shape [B, P]
        In the dtype of `threshold`, `sharpness`, `leaves` and `bias`, which need not be that of
        `x`. Gradients flow to them and to `x`.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0], [0.5], default_left=[True])
    >>> x, leaves = torch.tensor([[0.5], [9.0]]), torch.tensor([[0.0], [4.0]])
    >>> dk.soft_forest(x, forest, forest.threshold, torch.tensor([10.0]), leaves)
    tensor([[2.],
            [4.]])
    """
    return _ops.soft_forest.default(x, forest, threshold, sharpness, leaves, bias, tree_output)


class _SoftForestFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forest: Forest, *rest: Any) -> Tensor:
        ctx.save_for_backward(x, *rest[:3], rest[4] if len(rest) > 4 else None)
        ctx.forest = forest
        return soft_forest(x, forest, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters, tree_output = ctx.saved_tensors
        need_x, need_bias = ctx.needs_input_grad[0], any(ctx.needs_input_grad[5:])
        op = _ops._soft_forest_backward.default
        grad_x, *others = op(grad, x, ctx.forest, *parameters, need_x, tree_output)
        return grad_x if need_x else None, None, *others, grad.sum(0) if need_bias else None, None


def _padded(rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """The five arguments after the forest. The dispatcher leaves out the last ones if None."""
    return (*rest, None, None)[:5]


def _check(
    x: Tensor, fields: Any, threshold: Tensor, sharpness: Tensor, leaves: Tensor, *options: Any
) -> tuple[int, int]:
    forest = check_leaves(x, fields, leaves)
    check_like("threshold", threshold, (forest.n_nodes,), "leaves", leaves)
    check_like("sharpness", sharpness, (forest.n_nodes,), "leaves", leaves)
    return x.shape[0], check_outputs(forest, leaves, *options)


def _forward(x: Tensor, forest: Any, *rest: Any) -> Tensor:
    _, outputs = _check(x, forest, *rest)
    if x.is_cuda and not has_cuda_kernels():
        return _twin(x, forest, *rest)
    *parameters, bias, tree_output = _padded(rest)
    op = _ops._soft_forest_fused.default
    out = widened(op, x, forest, *parameters, tree_output, outputs, dtype=parameters[0].dtype)
    return out if bias is None else out.add_(bias)


def _backward(grad: Tensor, x: Tensor, forest: Any, *rest: Any) -> tuple[Tensor, ...]:
    if x.is_cuda and not has_cuda_kernels():
        return _backward_twin(grad, x, forest, *rest)
    op = _ops._soft_forest_fused_backward.default
    grad_x, *others = widened(op, grad, x, forest, *rest, dtype=grad.dtype)
    return grad_x.to(x.dtype), *others


def _backward_shape(grad: Tensor, x: Tensor, forest: Any, *rest: Any) -> tuple[Tensor, ...]:
    *parameters, need_x = rest[:4]
    return x.new_empty(x.shape if need_x else 0), *(p.new_empty(p.shape) for p in parameters)


def _twin(x: Tensor, forest: Any, *rest: Any) -> Tensor:
    return in_blocks(reference.soft_forest, forest_cells(forest), x, forest, *rest)


def _backward_twin(grad: Tensor, x: Tensor, forest: Any, *rest: Any) -> tuple[Tensor, ...]:
    *parameters, need_x, tree_output = _padded(rest)
    bias = torch.zeros(grad.shape[1], dtype=grad.dtype, device=grad.device)

    def twin(x: Tensor, threshold: Tensor, sharpness: Tensor, leaves: Tensor) -> Tensor:
        return reference.soft_forest(x, forest, threshold, sharpness, leaves, bias, tree_output)

    return gradients_in_blocks(twin, forest_cells(forest), grad, x, parameters, need_x)


register(
    "soft_forest(Tensor x, Tensor[] forest, Tensor threshold, Tensor sharpness, Tensor leaves, "
    "Tensor? bias=None, Tensor? tree_output=None) -> Tensor",
    shape_rule=lambda *args: args[4].new_empty(_check(*args)),
    kernel=_forward,
    twin=_twin,
    with_grad=_SoftForestFunction,
    by_output=(4, 5),
)
register(
    "_soft_forest_backward(Tensor grad, Tensor x, Tensor[] forest, Tensor threshold, "
    "Tensor sharpness, Tensor leaves, bool need_x, Tensor? tree_output=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    shape_rule=_backward_shape,
    kernel=_backward,
    twin=_backward_twin,
    by_row=(),
)
