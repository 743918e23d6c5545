import torch
from torch import Tensor

from deeptlf_runtime.trees import NEVER_RIGHT

from ..forest import Forest
from .encode import goes_right


def reached(x: Tensor, forest: Forest, threshold: Tensor | None = None) -> Tensor:
    """Int64 `[B, T]`: the number in the forest of each row's leaf in each tree."""
    right = goes_right(x, forest)
    if threshold is not None:
        moved = forest._replace(threshold=threshold, rule=forest.rule & (255 - NEVER_RIGHT))
        kept = threshold.isnan() | forest.threshold.isnan()
        right = right & kept | goes_right(x.float(), moved) & ~kept
    links, at = forest.links.flatten().long(), forest.roots.long().expand(x.shape[0], -1)
    for _ in range(forest.extent.shape[1]):
        node = at.clamp(min=0)
        at = at.where(at < 0, links[2 * node + right.gather(1, node)])
    return -1 - at


def leaf_index(x: Tensor, forest: Forest) -> Tensor:
    """`deeptlf_kernels.leaf_index` in plain PyTorch, with the same parameters and result.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0], [0.5], default_left=[True])
    >>> dk.reference.leaf_index(torch.tensor([[0.0], [9.0]]), forest).tolist()
    [[0], [1]]
    """
    forest = Forest(*forest)
    first_leaf = forest.tree_start[:-1] + torch.arange(forest.n_trees, device=x.device)
    return (reached(x, forest) - first_leaf).int()


def hard_forest(
    x: Tensor,
    forest: Forest,
    leaves: Tensor,
    bias: Tensor | None = None,
    tree_output: Tensor | None = None,
    threshold: Tensor | None = None,
) -> Tensor:
    """`deeptlf_kernels.hard_forest` in plain PyTorch, with the same parameters and result.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0], [0.5], default_left=[True])
    >>> dk.reference.hard_forest(torch.tensor([[9.0]]), forest, torch.tensor([[1.0], [4.0]]))
    tensor([[4.]])
    """
    wide = leaves.to(torch.promote_types(leaves.dtype, torch.float32))
    values = wide[reached(x, Forest(*forest), threshold)]
    if bias is None:
        out = values.sum(1)
    elif tree_output is None:
        out = values.sum(1) + bias
    else:
        start = bias.to(wide.dtype).expand(x.shape[0], -1)
        out = start.scatter_add(1, tree_output.long().expand(x.shape[0], -1), values[:, :, 0])
    return out.to(leaves.dtype)
