"""Each operator as PyTorch calls that the ONNX exporter translates, under the rules of routes.py.

The twins would be shorter, but they read a forest's contents, and are many times slower.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from deeptlf_runtime.trees import Kind

from ... import reference
from ...forest import Forest
from ...reference.soft_forest import leaf_matrix
from ..blocks import summed_in
from .routes import Groups, Routes, bits_of, children, reached, take


def encode(x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    forest = Forest(*fields)
    n_words = (forest.n_nodes + 31) // 32
    if not n_words:
        return x.new_zeros(x.shape[0], 0, dtype=torch.int32)
    right = Routes(Groups(x, forest)).all_rows(torch.arange(forest.n_nodes, device=x.device))
    right = pad(right.double(), (0, 0, 0, 32 * n_words - forest.n_nodes))
    place = 2.0 ** torch.arange(32, dtype=torch.float64, device=x.device)
    place = place.where(place < 2**31, -place)
    return (right.view(n_words, 32, x.shape[0]) * place[:, None]).sum(1).int().T.contiguous()


def unpack(words: Tensor, n_nodes: int, dtype: torch.dtype | None = None) -> Tensor:
    return bits_of(words).flatten(1)[:, :n_nodes].to(dtype or torch.float32).contiguous()


def tree_linear(
    x: Tensor, fields: Sequence[Tensor], weight: Tensor, bias: Tensor | None = None, *_: Tensor
) -> Tensor:
    forest = Forest(*fields)
    if forest.n_nodes:
        groups = Groups(x, forest)
        rows = (groups.bins() + groups.first_bin[:, None]).T
        table = _table(groups, weight).to(summed_in(weight.dtype))
        total = torch.nn.functional.embedding(rows, table).sum(1).to(weight.dtype)
    else:
        total = weight.new_zeros(x.shape[0], weight.shape[1])
    return total if bias is None else total + bias


def _table(groups: Groups, weight: Tensor) -> Tensor:
    """`[bins, P]`: each bin's sum of weights, as differences of one running sum in float64."""
    entries, start = groups.forest.entries.long(), groups.forest.entry_start.long()
    terms = weight.double().index_select(0, (-1 - entries).where(entries < 0, entries))
    running = pad((-terms).where(entries[:, None] < 0, terms).cumsum(0), (0, 0, 1, 0))
    before = running.index_select(0, start)
    own = before[1:] - before[:-1]
    index = torch.arange(own.shape[0], device=weight.device)
    opens = torch.zeros_like(index).scatter(0, groups.first_bin, torch.ones_like(groups.first_bin))
    group = opens.cumsum(0) - 1
    lowest = take(groups.first_bin, group) + 1
    numeric = (take(groups.kind, group) < int(Kind.FLOOR))[:, None]
    inherited = (before[:-1] - before.index_select(0, lowest)).where(
        numeric, own.index_select(0, lowest)
    )
    return (own + inherited).where((index > lowest)[:, None], own)


def leaf_index(x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    forest = Forest(*fields)
    first_leaf = forest.tree_start[:-1].long() + torch.arange(forest.n_trees, device=x.device)
    return (reached(x, forest).T - first_leaf).int().contiguous()


def hard_forest(
    x: Tensor,
    fields: Sequence[Tensor],
    leaves: Tensor,
    bias: Tensor | None = None,
    tree_output: Tensor | None = None,
    threshold: Tensor | None = None,
) -> Tensor:
    leaf, wide = reached(x, Forest(*fields), threshold).T, leaves.to(summed_in(leaves.dtype))
    if bias is not None and tree_output is not None:
        start = bias.to(wide.dtype).expand(x.shape[0], -1)
        total = start.scatter_add(1, tree_output.long().expand_as(leaf), take(wide[:, 0], leaf))
        return total.to(leaves.dtype)
    if leaves.shape[1] == 1:
        total = take(wide[:, 0], leaf).sum(1, keepdim=True)
    else:
        total = torch.nn.functional.embedding(leaf, wide).sum(1)
    return (total if bias is None else total + bias).to(leaves.dtype)


def neurotree(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
    """A tree is worth its last leaf, plus, at each node, the share of the row that takes the first
    child times the difference between the last leaves of the two children."""
    if x.dim() == 3:
        return torch.stack(list(map(neurotree, x, weight, bias, leaves)))
    n_trees, n_leaves, n_outputs = leaves.shape
    dtype, full = x.dtype, weight.shape[1] == n_leaves - 1
    x, weight, bias, leaves = (t.to(summed_in(x.dtype)) for t in (x, weight, bias, leaves))
    weight, bias, leaves = weight.transpose(0, 1), bias.T, leaves.transpose(0, 1) / n_trees
    total, reach, first = leaves[-1].sum(0)[:, None], None, None
    for level in range(int(n_leaves).bit_length() - 1):
        if first is not None:
            second = (1 if reach is None else reach) - first
            reach = torch.stack([first, second], 1).flatten(0, 1)
        own = slice(2**level - 1, 2 ** (level + 1) - 1) if full else slice(level, level + 1)
        logits = bias[own].reshape(-1, 1).addmm(weight[own].flatten(0, 1), x.T)
        gates = _sigmoid(logits).unflatten(0, (-1, n_trees))
        first = gates if reach is None else reach * gates
        last = leaves.reshape(2**level, 2, -1, n_trees, n_outputs)[:, :, -1]
        total = total.addmm((last[:, 0] - last[:, 1]).flatten(0, 1).T, first.flatten(0, 1))
    return total.T.to(dtype).contiguous()


def soft_forest(
    x: Tensor,
    fields: Sequence[Tensor],
    threshold: Tensor,
    sharpness: Tensor,
    leaves: Tensor,
    bias: Tensor | None = None,
    tree_output: Tensor | None = None,
) -> Tensor:
    """As `neurotree`, from each node's leftmost leaf and the share of the row that turns right."""
    forest, dtype, leaves = Forest(*fields), leaves.dtype, leaves.to(summed_in(leaves.dtype))
    if bias is not None:
        leaves = leaf_matrix(forest, leaves, tree_output, bias.shape[0])
    link, child = children(forest)
    depth, leftmost = forest.extent.shape[1], child[:, 0]
    for _ in range(int(depth).bit_length()):
        leftmost = take(leftmost, leftmost)

    def worth(places: Tensor) -> Tensor:
        return leaves.index_select(0, take(leftmost, places) - forest.n_nodes)

    total, reach, right = worth(link).sum(0)[:, None], None, None
    total = total if bias is None else total + bias[:, None]
    if not forest.n_nodes:
        return total.T.to(dtype).repeat(x.shape[0], 1)
    gates = _gates(x, forest, threshold.to(leaves.dtype), sharpness.to(leaves.dtype))
    for _ in range(depth):
        inner = _indices(link < forest.n_nodes)
        nodes = link.index_select(0, inner)
        if right is not None:
            left = (1 if reach is None else reach) - right
            reach = torch.cat([left, right]).index_select(0, inner)
        right = gates(nodes) if reach is None else reach * gates(nodes)
        second = child[:, 1].index_select(0, nodes)
        total = total.addmm((worth(second) - worth(nodes)).T, right)
        link = torch.cat([child[:, 0].index_select(0, nodes), second])
    return total.T.to(dtype).contiguous()


def _gates(
    x: Tensor, forest: Forest, threshold: Tensor, sharpness: Tensor
) -> Callable[[Tensor], Tensor]:
    """The share `[nodes, B]` that nodes send right. A hard route is an infinite value."""
    groups = Groups(x, forest)
    routes = Routes(groups)
    limit = 2.0 ** sharpness.new_full((1,), 1021 if sharpness.dtype == torch.float64 else 125)
    value = groups.columns.to(limit.dtype).minimum(2 * limit).maximum(-2 * limit)
    # A gate of no sharpness reads zeros, since its product with infinity would be NaN.
    lines = [
        line.masked_fill(groups.gap, side)
        for line in (value, torch.zeros_like(value))
        for side in (-torch.inf, torch.inf)
    ]
    flat, upward = sharpness == 0, ~(forest.default_left ^ (sharpness < 0))
    line = take(routes.group, routes.slot) + groups.count * (upward.long() + 2 * flat.long())
    if groups.has_categories:
        right = routes.all_rows(_indices(routes.categorical))
        lines.append((right.to(limit.dtype) - 0.5) * torch.inf)
        own = routes.categorical.long().cumsum(0) + (4 * groups.count - 1)
        line = own.where(routes.categorical, line)
    columns, fixed = torch.cat(lines), flat | routes.categorical
    threshold = threshold.minimum(limit).maximum(-limit).masked_fill(fixed, 0)[:, None]
    sharpness = sharpness.masked_fill(fixed, 1)[:, None]

    def gates(nodes: Tensor) -> Tensor:
        value = columns.index_select(0, line.index_select(0, nodes))
        return _sigmoid(
            (value - threshold.index_select(0, nodes)) * sharpness.index_select(0, nodes)
        )

    return gates


def _indices(mask: Tensor) -> Tensor:
    """Where `mask` is true, as it is somewhere."""
    found = mask.nonzero()[:, 0]
    torch._check(found.shape[0] > 0)
    return found


def _goes_right(x: Tensor, forest: Forest) -> Tensor:
    if not forest.n_nodes:
        return x.new_zeros(x.shape[0], 0, dtype=torch.bool)
    return Routes(Groups(x, forest)).all_rows(torch.arange(forest.n_nodes, device=x.device)).T


def _sigmoid(logits: Tensor) -> Tensor:
    # In float64 the tangent takes ONNX Runtime half the time.
    return (logits * 0.5).tanh() * 0.5 + 0.5 if logits.dtype == torch.float64 else logits.sigmoid()


FORMS: dict[str, Callable[..., Tensor]] = {
    "encode": encode,
    "unpack": unpack,
    "tree_linear": tree_linear,
    "_tree_linear_frozen": tree_linear,
    "leaf_index": leaf_index,
    "hard_forest": hard_forest,
    "leaf_weights": reference.leaf_weights,
    "neurotree": neurotree,
    "soft_forest": soft_forest,
    "tree_shap": functools.partial(reference.tree_shap, routes=_goes_right),
}
