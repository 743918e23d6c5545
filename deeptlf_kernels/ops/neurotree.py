from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..torch_private import in_forward_mode, in_transform
from . import backend
from .blocks import gradients_in_blocks, in_blocks
from .checks import MAX_DEPTH, check_float, check_like, depth_of
from .register import register, widened

_ops = torch.ops.deeptlf


def neurotree(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
    """The mean over T soft trees of `leaf_weights(sigmoid(x @ weight.T + bias)) @ leaves`.

    Parameters
    ----------
    x : Tensor of shape [B, F]
        The rows. All four tensors have one dtype and one device.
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


def _check(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> tuple[int, int]:
    check_float("x", x, "rows, features")
    check_float("weight", weight, "trees, gates, features")
    check_float("leaves", leaves, "trees, leaves, outputs")
    n_trees, n_gates, n_features = weight.shape
    _, n_leaves, n_outputs = leaves.shape
    if x.shape[1] != n_features:
        raise RuntimeError(f"x has {x.shape[1]} columns, but weight has {n_features} features")
    check_like("weight", weight, weight.shape, "x", x)
    check_like("bias", bias, (n_trees, n_gates), "x", x)
    check_like("leaves", leaves, (n_trees, n_leaves, n_outputs), "x", x)
    if n_trees == 0 or n_features == 0 or n_outputs == 0:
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
    return x.shape[0], n_outputs


def _forward(*inputs: Tensor) -> Tensor:
    _check(*inputs)
    if inputs[0].is_cpu and not backend.TRITON_ON_CPU:
        return widened(_ops._neurotree_cpu.default, *inputs, dtype=inputs[0].dtype)
    if not backend.has_triton(inputs[0].device):
        return _twin(*inputs)
    from .triton.neurotree import forward

    return forward(*inputs)


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor, need_x: bool
) -> tuple[Tensor, ...]:
    check_like("grad", grad, _check(x, weight, bias, leaves), "x", x)
    args = (grad, x, weight, bias, leaves, need_x)
    if x.is_cpu and not backend.TRITON_ON_CPU:
        return widened(_ops._neurotree_backward_cpu.default, *args, dtype=x.dtype)
    if not backend.has_triton(x.device):
        return _backward_twin(*args)
    from .triton.neurotree import backward

    return backward(*args)


def _backward_shape(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor, need_x: bool
) -> tuple[Tensor, ...]:
    shapes = (x.shape if need_x else (0,), weight.shape, bias.shape, leaves.shape)
    return tuple(x.new_empty(shape) for shape in shapes)


def _twin(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
    cells = leaves.shape[0] * leaves.shape[1]
    return in_blocks(reference.neurotree, cells, x, weight, bias, leaves)


def _backward_twin(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor, need_x: bool
) -> tuple[Tensor, ...]:
    cells = leaves.shape[0] * leaves.shape[1]
    return gradients_in_blocks(reference.neurotree, cells, grad, x, (weight, bias, leaves), need_x)


register(
    "neurotree(Tensor x, Tensor weight, Tensor bias, Tensor leaves) -> Tensor",
    shape_rule=lambda x, *parameters: x.new_empty(_check(x, *parameters)),
    kernel=_forward,
    twin=_twin,
    with_grad=NeuroTreeFunction,
)
register(
    "_neurotree_backward(Tensor grad, Tensor x, Tensor weight, Tensor bias, Tensor leaves, "
    "bool need_x) -> (Tensor, Tensor, Tensor, Tensor)",
    shape_rule=_backward_shape,
    kernel=_backward,
    twin=_backward_twin,
    by_row=(),
)
