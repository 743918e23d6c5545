from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..forest import Forest
from .encode import goes_right
from .soft_forest import leaf_matrix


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
    routes: Callable[[Tensor, Forest], Tensor] = goes_right,
) -> Tensor:
    """`deeptlf_kernels.tree_shap` in plain PyTorch, with the same parameters and result.

    For a leaf and a player, `o` is 1 if the row follows all the player's edges on the path, and `z`
    is the share of cover that they keep, or `o` of a background row. With `f = z (1 - t) + o t`,
    the player gets the leaf's value, times `o - z`, times the integral of the other players' `f`.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0], [0.5], default_left=[True])
    >>> leaves, cover = torch.tensor([[0.0], [4.0]]), torch.tensor([3.0, 1.0])
    >>> dk.reference.tree_shap(torch.tensor([[9.0]]), forest, leaves, cover)
    tensor([[[3., 1.]]])
    """
    forest, side = Forest(*forest), x.shape[1] + 1
    values = leaves.detach().to(torch.promote_types(leaves.dtype, torch.float32))
    values = leaf_matrix(forest, values, tree_output, 0 if bias is None else bias.shape[0])
    edges, nodes = _paths(forest)
    players = forest.feature if player is None else player[forest.feature]
    who = pad(players.long(), (0, 1), value=side - 1)[nodes]  # padding goes to the bias, and is 0
    first = (who[:, :, None] == who[:, None]).int().argmax(2)

    def by_player(by_node: Tensor) -> Tensor:
        """From `[rows, n_nodes, 2]` to `[rows, n_leaves, depth]`, each product at one edge."""
        along = pad(by_node.to(values.dtype).flatten(1), (0, 1), value=1)[:, edges]
        return torch.ones_like(along).scatter_reduce(2, first.expand_as(along), along, "prod")

    def followed(rows: Tensor) -> Tensor:
        right = routes(rows.detach(), forest)
        return by_player(torch.stack([~right, right], 2))

    o = followed(x)
    if cover is None:
        z = followed(background)[:, None]  # type: ignore[arg-type]
    else:
        z = by_player(_shares(forest, edges, cover.detach().to(values.dtype))[None])[:, None]

    single, double = torch.zeros_like(o), o.new_zeros(*o.shape, edges.shape[1] * pairs)
    points, weights = np.polynomial.legendre.leggauss((int(min(edges.shape[1], side)) + 1) // 2)
    for t, weight in values.new_tensor(np.c_[(points + 1) / 2, weights / 2]):
        f = z * (1 - t) + o * t
        change = (o - z) / f.masked_fill(f == 0, 1)
        term = weight * f.prod(3, keepdim=True) * change
        single = single + term.mean(0)
        if pairs:
            double = double + term[0, ..., None] * change[0, :, :, None] / 2

    def credited(shares: Tensor, cell: Tensor, size: int) -> Tensor:
        terms = (shares.flatten(2)[:, None] * values.T[:, :, None]).flatten(2)
        total = terms.new_zeros(x.shape[0], values.shape[1], size)
        return total.scatter_add(2, cell.flatten().expand_as(terms), terms)

    mean = (z.prod(3).mean(0).T * values).sum(0) + (0 if bias is None else bias.detach())
    out = credited(single, who, side) + pad(mean[:, None], (side - 1, 0))
    if pairs:
        own = torch.eye(side, dtype=torch.bool, device=x.device)
        both = credited(double, who[:, :, None] * side + who[:, None], side * side)
        both = both.unflatten(2, (side, side)).masked_fill(own, 0)
        out = torch.where(own, (out - both.sum(3))[..., None], both)
    return out.to(leaves.dtype)


def _paths(forest: Forest) -> tuple[Tensor, Tensor]:
    """`[n_leaves, depth]`: the edges above each leaf, as `2 * node + side`, and their nodes.

    Short paths are padded with the node `n_nodes`, which leads to itself.
    """
    n, links = forest.n_nodes, forest.links.flatten().long()
    edge = torch.arange(2 * n, device=links.device)
    leading_to = edge.new_full((n + 1 + forest.n_leaves,), 2 * n)
    leading_to = leading_to.scatter(0, (n - links).where(links < 0, links), edge)
    node_of = torch.arange(n + 1, device=links.device)[:, None].expand(-1, 2).flatten()
    edges = [leading_to[n + 1 :]]
    while len(edges) < forest.extent.shape[1]:
        edges.append(leading_to[node_of[edges[-1]]])
    return torch.stack(edges, 1), node_of[torch.stack(edges, 1)]


def _shares(forest: Forest, edges: Tensor, cover: Tensor) -> Tensor:
    """`[n_nodes, 2]`: each child's share of cover. Those of an empty node get a half each."""
    along = cover.clamp(min=0)[:, None].expand_as(edges).flatten()
    below = cover.new_zeros(2 * forest.n_nodes + 1).scatter_add(0, edges.flatten(), along)
    below = below[:-1].view(-1, 2)
    total = below.sum(1, keepdim=True)
    return (below / total).masked_fill(total == 0, 0.5)
