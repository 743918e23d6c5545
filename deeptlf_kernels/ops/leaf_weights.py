from typing import Any

import torch
from torch import Tensor

from .. import reference
from .checks import MAX_DEPTH, check_float, check_like, depth_of
from .register import register, soft_kernel

_ops = torch.ops.deeptlf


def leaf_weights(node_weights: Tensor) -> Tensor:
    """The share of a row that reaches each leaf of some soft trees.

    Parameters
    ----------
    node_weights : Tensor of shape [B, T, N]
        The share that each node sends to its first child; its second gets the rest. Nodes are in
        heap order, and N is `2**depth - 1` for a depth from 1 to 10.

    Returns
    -------
    Tensor of shape [B, T, N + 1]
        The product of the shares on the way to each leaf.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> dk.leaf_weights(torch.tensor([[[0.5, 1.0, 0.25]]])).tolist()
    [[[0.5, 0.0, 0.125, 0.375]]]
    """
    return _ops.leaf_weights.default(node_weights)


class _LeafWeightsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node_weights: Tensor) -> Tensor:
        ctx.save_for_backward(node_weights)
        return leaf_weights(node_weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _ops._leaf_weights_backward.default(grad, *ctx.saved_tensors)


def _check(node_weights: Tensor) -> tuple[int, int, int]:
    check_float("node_weights", node_weights, "rows, trees, nodes")
    rows, trees, nodes = node_weights.shape
    if depth_of(nodes + 1) is None:
        raise RuntimeError(
            f"node_weights must have 2^depth - 1 nodes, with depth 1 to {MAX_DEPTH}, got {nodes}"
        )
    return rows, trees, nodes + 1


def _check_backward(grad: Tensor, node_weights: Tensor) -> None:
    check_like("grad", grad, _check(node_weights), "node_weights", node_weights)


def _backward_twin(grad: Tensor, node_weights: Tensor) -> Tensor:
    return torch.func.vjp(reference.leaf_weights, node_weights)[1](grad)[0]


register(
    "leaf_weights(Tensor node_weights) -> Tensor",
    shape_rule=lambda node_weights: node_weights.new_empty(_check(node_weights)),
    kernel=soft_kernel("leaf_weights", _check, reference.leaf_weights),
    twin=reference.leaf_weights,
    with_grad=_LeafWeightsFunction,
)
register(
    "_leaf_weights_backward(Tensor grad, Tensor node_weights) -> Tensor",
    shape_rule=lambda grad, node_weights: node_weights.new_empty(node_weights.shape),
    kernel=soft_kernel("leaf_weights_backward", _check_backward, _backward_twin),
    twin=_backward_twin,
    by_row=(0, 1),
)
