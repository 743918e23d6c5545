from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..torch_private import in_forward_mode, in_transform
from .batching import each_member
from .blocks import gradients_in_blocks, in_blocks
from .checks import MAX_DEPTH, check_float, check_like, depth_of
from .register import register, soft_kernel

_ops = torch.ops.deeptlf


def neurotree(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
    """The mean over T soft trees of `leaf_weights(sigmoid(x @ weight.T + bias)) @ leaves`.

    Parameters
    ----------
    x : Tensor of shape [B, F]
        The rows. All four tensors have one dtype and one device. For an ensemble, all four may
        have a first dimension of members, and then so has the result.
    weight : Tensor of shape [T, N, F]
        Each gate's weights. N = L - 1 makes full trees, with gates in heap order. N = log2(L) makes
        oblivious ones, where level d shares gate d.
    bias : Tensor of shape [T, N]
        Each gate's bias.
    leaves : Tensor of shape [T, L, P]
        Each leaf's values. L is `2**depth` for a depth from 1 to 10.

    Returns
    -------
    Tensor of shape [B, P]
        Gradients flow to all four arguments.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> weight, bias, leaves = torch.randn(8, 3, 5), torch.zeros(8, 3), torch.randn(8, 4, 2)
    >>> dk.neurotree(torch.randn(100, 5), weight, bias, leaves).shape
    torch.Size([100, 2])
    """
    return _ops.neurotree.default(x, weight, bias, leaves)


class NeuroTreeFunction(torch.autograd.Function):
    """`neurotree` as an autograd function. It keeps only its inputs for the backward pass.

    `apply` takes the parameters of `neurotree`, by position.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> weight, bias, leaves = torch.randn(8, 3, 5), torch.zeros(8, 3), torch.randn(8, 4, 2)
    >>> dk.NeuroTreeFunction.apply(torch.randn(100, 5), weight, bias, leaves).shape
    torch.Size([100, 2])
    """

    @classmethod
    def apply(cls, *args: Tensor) -> Tensor:
        if in_transform() or in_forward_mode():
            return neurotree(*args)
        return super().apply(*args)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias, leaves)
        return neurotree(x, weight, bias, leaves)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Under autocast the inputs may be narrower than the result.
        inputs = [t if t.dtype == grad.dtype else t.to(grad.dtype) for t in ctx.saved_tensors]
        need_x = ctx.needs_input_grad[0]
        grad_x, *others = _ops._neurotree_backward.default(grad, *inputs, need_x)
        return grad_x if need_x else None, *others


def _check(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> tuple[int, ...]:
    members = x.shape[:1] if x.dim() == 3 and weight.dim() == 4 else ()
    first = "members, " * len(members)
    check_float("x", x, first + "rows, features")
    check_float("weight", weight, first + "trees, gates, features")
    check_float("leaves", leaves, first + "trees, leaves, outputs")
    n_trees, n_gates, n_features = weight.shape[-3:]
    n_leaves, n_outputs = leaves.shape[-2:]
    if x.shape[-1] != n_features:
        raise RuntimeError(f"x has {x.shape[-1]} columns, but weight has {n_features} features")
    check_like("weight", weight, (*members, n_trees, n_gates, n_features), "x", x)
    check_like("bias", bias, (*members, n_trees, n_gates), "x", x)
    check_like("leaves", leaves, (*members, n_trees, n_leaves, n_outputs), "x", x)
    if 0 in (*members, n_trees, n_features, n_outputs):
        raise RuntimeError(
            "weight and leaves need at least one tree, feature and output, "
            f"got {list(weight.shape)} and {list(leaves.shape)}"
        )
    depth = depth_of(n_leaves)
    if depth is None:
        raise RuntimeError(
            f"leaves must have 2^depth leaves a tree, with depth 1 to {MAX_DEPTH}, got {n_leaves}"
        )
    if n_gates != n_leaves - 1 and n_gates != depth:
        raise RuntimeError(
            f"for {n_leaves} leaves, weight must have {n_leaves - 1} gates a tree (full) "
            f"or {depth} (oblivious), got {n_gates}"
        )
    return *x.shape[:-1], n_outputs


def _check_backward(grad: Tensor, x: Tensor, *others: Any) -> None:
    check_like("grad", grad, _check(x, *others[:3]), "x", x)


def _backward_shape(grad: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *parameters, need_x = others
    shapes = x.shape if need_x else (*x.shape[:-2], 0), *(each.shape for each in parameters)
    return tuple(x.new_empty(shape) for shape in shapes)


def _twin(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
    if x.dim() == 3:
        return each_member(_twin, x, weight, bias, leaves)
    cells = leaves.shape[0] * leaves.shape[1]
    return in_blocks(reference.neurotree, cells, x, weight, bias, leaves)


def _backward_twin(grad: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    if x.dim() == 3:
        return each_member(_backward_twin, grad, x, *others)
    weight, bias, leaves, need_x = others
    cells = leaves.shape[0] * leaves.shape[1]
    return gradients_in_blocks(reference.neurotree, cells, grad, x, (weight, bias, leaves), need_x)


register(
    "neurotree(Tensor x, Tensor weight, Tensor bias, Tensor leaves) -> Tensor",
    shape_rule=lambda x, *parameters: x.new_empty(_check(x, *parameters)),
    kernel=soft_kernel("neurotree", _check, _twin),
    twin=_twin,
    with_grad=NeuroTreeFunction,
    stacks=True,
)
register(
    "_neurotree_backward(Tensor grad, Tensor x, Tensor weight, Tensor bias, Tensor leaves, "
    "bool need_x) -> (Tensor, Tensor, Tensor, Tensor)",
    shape_rule=_backward_shape,
    kernel=soft_kernel("neurotree_backward", _check_backward, _backward_twin),
    twin=_backward_twin,
    by_row=(),
    stacks=True,
)
