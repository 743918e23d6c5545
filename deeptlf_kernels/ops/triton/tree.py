"""Soft-tree arithmetic on a tile, in registers.

Column `slot * units + unit` of a tile is one gate, or one leaf, of one unit. Unstacked, a tile is a
tuple of [rows, units] tensors in heap order, and a tree is elementwise arithmetic between them.
Nothing divides by a gate.
"""

# Triton's tuples grow in unrolled loops, and it takes no annotation that would tell mypy so.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from .runtime import reciprocal


@triton.jit
def unstack(tile: tl.tensor, UNITS: tl.constexpr) -> tl.tuple:
    if tile.shape[1] == UNITS:
        return (tile,)
    else:
        first, second = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return unstack(first, UNITS) + unstack(second, UNITS)


@triton.jit
def stack(slots: tl.tuple) -> tl.tensor:
    if len(slots) == 1:
        return slots[0]
    else:
        halves = tl.join(stack(slots[: len(slots) // 2]), stack(slots[len(slots) // 2 :]))
        return halves.permute(0, 2, 1).reshape(halves.shape[0], 2 * halves.shape[1])


@triton.jit
def open_gates(logits: tl.tensor, TREE: tl.constexpr) -> tl.tuple:
    return unstack(reciprocal(1.0 + tl.exp2(logits * -1.4426950408889634)), TREE.units)


@triton.jit
def upper_turns(
    gates: tl.tuple, tile: tl.tensor, block: tl.tensor, upper_levels: tl.tensor, TREE: tl.constexpr
) -> tl.tuple:
    """Each upper gate's side and the chance of taking it, and the chance of reaching the unit.

    The side is 1 for the first child, -1 for the second, and 0 for a gate that is not on the path.
    """
    unit = tl.arange(0, TREE.units)[None, :]
    sides = ()
    chances = ()
    reach = tl.full((1, 1), 1.0, gates[0].dtype)
    for j in tl.static_range(tl.constexpr(TREE.upper)):
        if TREE.shared:
            gate = tl.sum(tl.where(unit == j, gates[TREE.inner], 0.0), axis=1, keep_dims=True)
            on_path = (unit // 2 == j - 1) | (j == 0)
            second = unit // 2 if j == 0 else unit % 2
        else:
            gate = gates[TREE.inner + j]
            on_path = j < upper_levels
            subtree = block if TREE.oblivious else tile * TREE.units + unit
            second = (subtree >> tl.maximum(upper_levels - 1 - j, 0)) & 1
        side = tl.where(on_path, 1 - 2 * second, 0).to(gate.dtype)
        chance = side * gate + tl.where(side > 0, 0.0, 1.0)
        sides += (side,)
        chances += (chance,)
        reach *= chance
    return sides, chances, reach


@triton.jit
def fold(gates: tl.tuple, leaves: tl.tuple, TREE: tl.constexpr) -> tl.tuple:
    """The unit's value, and at each node the first child's value less the second's."""
    values = leaves
    gaps = ()
    for level in tl.static_range(TREE.levels - 1, -1, -1):
        level_values = ()
        level_gaps = ()
        for node in tl.static_range(1 << level):
            gate = gates[level if TREE.oblivious else (1 << level) - 1 + node]
            gap = values[2 * node] - values[2 * node + 1]
            level_values += (values[2 * node + 1] + gate * gap,)
            level_gaps += (gap,)
        values = level_values
        gaps = level_gaps + gaps
    return values[0], gaps


@triton.jit
def spread(gates: tl.tuple, root: tl.tensor, TREE: tl.constexpr) -> tl.tuple:
    """What reaches every node and then every leaf, in heap order, of what reaches the root."""
    reach = (root,)
    for level in tl.static_range(tl.constexpr(TREE.levels)):
        for node in tl.static_range((1 << level) - 1, (2 << level) - 1):
            first = reach[node] * gates[level if TREE.oblivious else node]
            reach += (first, reach[node] - first)
    return reach


@triton.jit
def pull_back(
    gates: tl.tuple, leaves: tl.tuple, turns: tl.tuple, scale: tl.tensor, TREE: tl.constexpr
) -> tl.tuple:
    """Gradients of `scale` times the tile's value: a tile for the logits, one for the leaves."""
    sides, chances, root = turns
    root *= scale
    value, gaps = fold(gates, leaves, TREE)
    reach = spread(gates, root, TREE)
    # What reaches a node's second child is already its reach times one minus its gate.
    slots = ()
    for level in tl.static_range(tl.constexpr(TREE.levels)):
        if TREE.oblivious:
            total = reach[(2 << level)] * gaps[(1 << level) - 1]
            for node in tl.static_range(1 << level, (2 << level) - 1):
                total += reach[2 * node + 2] * gaps[node]
            slots += (gates[level] * total,)
        else:
            for node in tl.static_range((1 << level) - 1, (2 << level) - 1):
                slots += (gates[node] * reach[2 * node + 2] * gaps[node],)
    spare = tl.zeros_like(value)
    for j in tl.static_range(tl.constexpr(TREE.upper)):
        term = root * value * (sides[j] - sides[j] * chances[j])
        if TREE.shared:
            owner = tl.arange(0, TREE.units)[None, :] == j
            spare = tl.where(owner, tl.sum(term, axis=1, keep_dims=True), spare)
        else:
            slots += (term,)
    for _ in tl.static_range(TREE.slots - len(slots)):
        slots += (spare,)
    return stack(slots), stack(reach[TREE.leaves - 1 :])
