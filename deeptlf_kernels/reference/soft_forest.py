from typing import NamedTuple

import torch
from torch import Tensor

from deeptlf_runtime.trees import KIND_MASK, ZERO_BAND, Kind

from ..forest import Forest
from .encode import goes_right


class Level(NamedTuple):
    """One depth of all trees. Its places are the roots, or the children of the level above."""

    nodes: Tensor
    node_places: Tensor
    leaves: Tensor
    leaf_places: Tensor


def levels_of(forest: Forest) -> list[Level]:
    """The only part that reads the trees' contents, and so cannot be traced."""
    levels, links = [], forest.roots.long()
    while len(links):
        inner, outer = (links >= 0).nonzero()[:, 0], (links < 0).nonzero()[:, 0]
        levels.append(Level(links[inner], inner, ~links[outer], outer))
        links = forest.links[links[inner]].T.flatten().long()
    return levels


def leaf_matrix(forest: Forest, leaves: Tensor, tree_output: Tensor | None, outputs: int) -> Tensor:
    """`[n_leaves, outputs]`: `leaves` with zeros for the outputs to which a tree does not add."""
    if tree_output is None:
        return leaves
    first_leaf = forest.tree_start[:-1].long() + torch.arange(forest.n_trees, device=leaves.device)
    opens = first_leaf.new_zeros(forest.n_leaves).scatter(
        0, first_leaf, torch.ones_like(first_leaf)
    )
    output = tree_output.gather(0, opens.cumsum(0) - 1)
    return leaves.where(output[:, None] == torch.arange(outputs, device=leaves.device), 0)


def soft_forest(
    x: Tensor,
    forest: Forest,
    threshold: Tensor,
    sharpness: Tensor,
    leaves: Tensor,
    bias: Tensor | None = None,
    tree_output: Tensor | None = None,
) -> Tensor:
    """`deeptlf_kernels.soft_forest` in plain PyTorch, with the same parameters and result.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0], [0.5], default_left=[True])
    >>> x, leaves = torch.tensor([[0.5], [9.0]]), torch.tensor([[0.0], [4.0]])
    >>> dk.reference.soft_forest(x, forest, forest.threshold, torch.tensor([10.0]), leaves)
    tensor([[2.],
            [4.]])
    """
    forest = Forest(*forest)
    if bias is not None:
        leaves = leaf_matrix(forest, leaves, tree_output, bias.shape[0])
    out = by_levels(x, forest, levels_of(forest), threshold, sharpness, leaves)
    return out if bias is None else out + bias


def by_levels(
    x: Tensor,
    forest: Forest,
    levels: list[Level],
    threshold: Tensor,
    sharpness: Tensor,
    leaves: Tensor,
) -> Tensor:
    """Rows are the last dimension throughout, so that each selection copies whole lines."""
    dtype = torch.promote_types(leaves.dtype, torch.float32)
    limit = torch.finfo(dtype).max / 8  # keeps each difference finite
    gap = x.isnan() | (x.float() == forest.missing) if forest.missing.numel() else x.isnan()
    columns = x.to(dtype).masked_fill(gap, 0).clamp(-2 * limit, 2 * limit).T.contiguous()
    gap = gap.T.contiguous()
    categorical = forest.threshold.isnan()
    threshold = threshold.to(dtype).masked_fill(categorical, 0).clamp(-limit, limit)
    sharpness = sharpness.to(dtype).masked_fill(categorical, 0)
    routes = goes_right(x, forest).T if forest.rule.numel() else ~forest.default_left[:, None]

    out = columns.new_zeros(x.shape[0], leaves.shape[1])
    reach = columns.new_ones(forest.n_trees, 1).expand(-1, x.shape[0])
    for nodes, node_places, level_leaves, leaf_places in levels:
        out = out.addmm(reach.index_select(0, leaf_places).T, leaves[level_leaves].to(dtype))
        feature = forest.feature[nodes]
        value, hard = columns.index_select(0, feature), gap.index_select(0, feature)
        if forest.rule.numel():
            zero_missing = (forest.rule[nodes] & KIND_MASK) == int(Kind.ZERO_MISSING)
            hard = hard | zero_missing[:, None] & (value.abs() <= ZERO_BAND)
            hard = hard | categorical[nodes, None]
        gate = (sharpness[nodes, None] * (value - threshold[nodes, None])).sigmoid()
        reach = reach.index_select(0, node_places)
        right = reach * torch.where(hard, routes[nodes], gate)
        reach = torch.cat([reach - right, right])
    return out.to(leaves.dtype)
