from collections.abc import Iterable

import torch
from torch import Tensor


def _descend(levels: Iterable[Tensor], root: Tensor) -> Tensor:
    reach = root
    for gates in levels:
        first = reach * gates
        reach = torch.stack([first, reach - first], 3).flatten(2)
    return reach


def leaf_weights(node_weights: Tensor) -> Tensor:
    """`deeptlf_kernels.leaf_weights` in plain PyTorch, with the same parameters and result.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> dk.reference.leaf_weights(torch.tensor([[[0.5, 1.0, 0.25]]])).tolist()
    [[[0.5, 0.0, 0.125, 0.375]]]
    """
    depth = int(node_weights.shape[2]).bit_length()
    levels = node_weights.split([2**level for level in range(depth)], 2)
    return _descend(levels, node_weights.new_ones(1, 1, 1))


def neurotree(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
    """`deeptlf_kernels.neurotree` in plain PyTorch, with the same parameters and result.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> weight, bias, leaves = torch.randn(8, 3, 5), torch.zeros(8, 3), torch.randn(8, 4, 2)
    >>> dk.reference.neurotree(torch.randn(100, 5), weight, bias, leaves).shape
    torch.Size([100, 2])
    """
    if bias.dim() == 3:
        return torch.stack(list(map(neurotree, x, weight, bias, leaves)))
    n_trees, n_gates = bias.shape
    logits = torch.nn.functional.linear(x, weight.flatten(0, 1), bias.flatten())
    gates = logits.sigmoid().unflatten(1, (n_trees, n_gates))
    if n_gates == leaves.shape[1] - 1:
        reach = leaf_weights(gates)
    else:
        reach = _descend(gates.split(1, 2), gates.new_ones(1, 1, 1))
    return reach.flatten(1) @ (leaves.flatten(0, 1) / n_trees)
