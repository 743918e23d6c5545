"""Between the caller's `neurotree` parameters and tiles: pack them, and gather their gradients.

Columns that stand for no gate repeat a real one, above leaves of zero. Weights of zero would turn
an infinite feature into NaN.
"""

import triton
import triton.language as tl

from .products import count_chunks, split, zeros
from .runtime import of_member, span

GATHERED_COLUMNS = tl.constexpr(16)
COUNTS = ["n_trees", "n_tiles", "upper_levels", "n_shares", "n_gates", "n_features", "n_outputs"]
STRIDES = ["weight_tree", "weight_gate", "weight_feature", "bias_tree", "bias_gate"]
STRIDES += ["leaves_tree", "leaves_leaf", "leaves_output"]


@triton.jit
def find_gate(
    tile: tl.tensor, column: tl.tensor, upper_levels: tl.tensor, TREE: tl.constexpr
) -> tl.tuple:
    """A column's tree and gate, and how many units hold that gate if this is the first, else 0."""
    unit = tile.to(tl.int64) * TREE.units + column % TREE.units
    slot = column // TREE.units
    inner = slot < TREE.inner
    # For an upper gate, the number of levels from it down to the unit's root.
    height = upper_levels - (slot - TREE.inner)
    if TREE.oblivious:
        gate = tl.where(inner, upper_levels + slot, tl.where(height > 0, slot - TREE.inner, 0))
        return unit, gate, (inner | (height > 0)).to(tl.int32)
    else:
        subtree = (unit & ((1 << upper_levels) - 1)).to(tl.int32)
        root = (1 << upper_levels) + subtree
        level = (slot >= 1).to(tl.int32) + (slot >= 3).to(tl.int32) + (slot >= 7).to(tl.int32)
        if TREE.shared:
            gate = tl.minimum(subtree, 2)
            holders = (subtree < 3).to(tl.int32)
        else:
            shift = tl.maximum(height, 0)
            gate = (root >> shift) - 1
            holders = tl.where((height > 0) & (subtree % (1 << shift) == 0), 1 << shift, 0)
        gate = tl.where(inner, ((root - 1) << level) + slot, gate)
        return unit >> upper_levels, gate, tl.where(inner, 1, holders)


@triton.jit
def find_leaf(
    index: tl.tensor, column: tl.tensor, upper_levels: tl.tensor, TREE: tl.constexpr
) -> tl.tuple:
    """The tree and the leaf in a column of the `index`th block of leaves."""
    if TREE.oblivious:
        tree = (index.to(tl.int64) >> upper_levels) * TREE.units + column % TREE.units
        subtree = index
    else:
        subtree = index.to(tl.int64) * TREE.units + column % TREE.units
        tree = subtree >> upper_levels
    return tree, (subtree & ((1 << upper_levels) - 1)) * TREE.leaves + column // TREE.units


@triton.jit
def store_block(table: tl.tensor, index: tl.tensor, value: tl.tensor, SIDE: tl.constexpr) -> None:
    """Store [columns, chunk] as `products.load_block` and `products.in_order` expect it."""
    COLUMNS: tl.constexpr = value.shape[0]
    SIZE: tl.constexpr = COLUMNS * SIDE.chunk
    column = tl.arange(0, COLUMNS)[:, None]
    lane = tl.arange(0, SIDE.chunk)[None, :]
    shuffled = column // 8 * 8 + column % 4 * 2 + column // 4 % 2
    block = table + index.to(tl.int64) * (2 * SIDE.parts * SIZE)
    parts = split(value, SIDE, True)
    if SIDE.parts == 2:
        # A low part of exactly 0 would turn an infinite feature into NaN.
        parts = (parts[0], tl.where(parts[1] == 0, parts[0] * 2.0**-30, parts[1]))
    for part in tl.static_range(tl.constexpr(SIDE.parts)):
        tl.store(block + part * SIZE + shuffled * SIDE.chunk + lane, parts[part])
        tl.store(block + (SIDE.parts + part) * SIZE + lane * COLUMNS + column, parts[part])


@triton.jit(do_not_specialize=COUNTS + STRIDES)
def pack_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    leaves: tl.tensor,
    gate_table: tl.tensor,
    leaf_table: tl.tensor,
    members: tl.tuple,
    weight_tree: tl.tensor,
    weight_gate: tl.tensor,
    weight_feature: tl.tensor,
    bias_tree: tl.tensor,
    bias_gate: tl.tensor,
    leaves_tree: tl.tensor,
    leaves_leaf: tl.tensor,
    leaves_output: tl.tensor,
    n_features: tl.tensor,
    n_outputs: tl.tensor,
    n_trees: tl.tensor,
    n_tiles: tl.tensor,
    upper_levels: tl.tensor,
    TREE: tl.constexpr,
    GATES: tl.constexpr,
    LEAVES: tl.constexpr,
) -> None:
    """A program writes one block: those of the gate table first, then those of the leaf table."""
    pointers = weight, bias, leaves, gate_table, leaf_table
    weight, bias, leaves, gate_table, leaf_table = of_member(pointers, members)
    DTYPE: tl.constexpr = gate_table.dtype.element_ty
    feature_chunks = count_chunks(n_features, GATES)
    output_chunks = count_chunks(n_outputs, LEAVES)
    index = tl.program_id(0)
    if index < n_tiles * feature_chunks:
        gate_column = tl.arange(0, GATES.columns)[:, None]
        tree, gate, _ = find_gate(index // feature_chunks, gate_column, upper_levels, TREE)
        tree = tl.minimum(tree, n_trees - 1)
        feature = index % feature_chunks * GATES.chunk + tl.arange(0, GATES.chunk)[None, :]
        source = weight + tree * weight_tree + gate.to(tl.int64) * weight_gate
        weights = tl.load(
            source + feature.to(tl.int64) * weight_feature, mask=feature < n_features, other=0.0
        )
        biases = tl.load(bias + tree * bias_tree + gate.to(tl.int64) * bias_gate).to(DTYPE)
        # An infinite bias would meet the low part of its feature, which is 0.
        biases = tl.where(biases == float("inf"), 1e38, biases)
        biases = tl.where(biases == -float("inf"), -1e38, biases)
        store_block(
            gate_table, index, tl.where(feature == n_features, biases, weights.to(DTYPE)), GATES
        )
    else:
        index -= n_tiles * feature_chunks
        leaf_column = tl.arange(0, LEAVES.columns)[:, None]
        owner, leaf = find_leaf(index // output_chunks, leaf_column, upper_levels, TREE)
        first = leaves + owner * leaves_tree + leaf.to(tl.int64) * leaves_leaf
        if LEAVES.chunk == 1:
            values = tl.load(first, mask=owner < n_trees, other=0.0).to(DTYPE)
            tl.store(leaf_table + index.to(tl.int64) * LEAVES.columns + leaf_column, values)
        else:
            output = index % output_chunks * LEAVES.chunk + tl.arange(0, LEAVES.chunk)[None, :]
            inside = (owner < n_trees) & (output < n_outputs)
            values = tl.load(
                first + output.to(tl.int64) * leaves_output, mask=inside, other=0.0
            ).to(DTYPE)
            store_block(leaf_table, index, values, LEAVES)


@triton.jit
def sum_shares(
    first: tl.tensor, inside: tl.tensor, stride: tl.tensor, n_shares: tl.tensor
) -> tl.tensor:
    total = tl.zeros(first.shape, first.dtype.element_ty)
    for share in span(0, n_shares, loop_unroll_factor=4):
        total += tl.load(first + share * stride, mask=inside, other=0.0)
    return total


@triton.jit(do_not_specialize=COUNTS)
def gather_kernel(
    gate_sums: tl.tensor,
    leaf_sums: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_leaves: tl.tensor,
    members: tl.tuple,
    n_gates: tl.tensor,
    n_features: tl.tensor,
    n_outputs: tl.tensor,
    n_trees: tl.tensor,
    n_tiles: tl.tensor,
    upper_levels: tl.tensor,
    n_shares: tl.tensor,
    TREE: tl.constexpr,
    GATES: tl.constexpr,
    LEAVES: tl.constexpr,
) -> None:
    """A program adds up a few columns of one block, in a fixed order: gates first, then leaves."""
    pointers = gate_sums, leaf_sums, grad_weight, grad_bias, grad_leaves
    gate_sums, leaf_sums, grad_weight, grad_bias, grad_leaves = of_member(pointers, members)
    GATE_GROUPS: tl.constexpr = GATES.columns // GATHERED_COLUMNS
    LEAF_GROUPS: tl.constexpr = LEAVES.columns // GATHERED_COLUMNS
    feature_chunks = count_chunks(n_features, GATES)
    output_chunks = count_chunks(n_outputs, LEAVES)
    gate_blocks = n_tiles * feature_chunks
    group = tl.arange(0, GATHERED_COLUMNS)[:, None]
    if tl.program_id(0) < gate_blocks * GATE_GROUPS:
        index = tl.program_id(0) // GATE_GROUPS
        column = tl.program_id(0) % GATE_GROUPS * GATHERED_COLUMNS + group
        tile = index // feature_chunks
        chunk = index % feature_chunks
        tree, gate, holders = find_gate(tile, column, upper_levels, TREE)
        holders = tl.where(tree < n_trees, holders, 0)
        lane = tl.arange(0, GATES.chunk)[None, :]
        stride = gate_blocks.to(tl.int64) * (GATES.columns * GATES.chunk)
        total = zeros(GATHERED_COLUMNS, GATES.chunk, gate_sums.dtype.element_ty)
        for holder in span(0, tl.max(holders)):
            unit = column % TREE.units + holder
            block = (tile + unit // TREE.units).to(tl.int64) * feature_chunks + chunk
            place = block * GATES.columns + column // TREE.units * TREE.units + unit % TREE.units
            first = gate_sums + place * GATES.chunk + lane
            total += sum_shares(first, holder < holders, stride, n_shares)
        total /= n_trees
        feature = chunk * GATES.chunk + lane
        row = tree * n_gates + gate
        is_weight = (holders > 0) & (feature < n_features)
        is_bias = (holders > 0) & (feature == n_features)
        tl.store(grad_weight + row * n_features + feature, total, mask=is_weight)
        tl.store(grad_bias + row + (feature - n_features), total, mask=is_bias)
    else:
        WIDTH: tl.constexpr = LEAVES.chunk
        job = tl.program_id(0) - gate_blocks * GATE_GROUPS
        jobs = tl.num_programs(0) - gate_blocks * GATE_GROUPS
        leaf_column = job % LEAF_GROUPS * GATHERED_COLUMNS + group
        owner, leaf = find_leaf(
            job // LEAF_GROUPS // output_chunks, leaf_column, upper_levels, TREE
        )
        leaf_lane = tl.arange(0, WIDTH)[None, :]
        source = leaf_sums + (job.to(tl.int64) * GATHERED_COLUMNS + group) * WIDTH + leaf_lane
        leaf_stride = jobs.to(tl.int64) * (GATHERED_COLUMNS * WIDTH)
        values = sum_shares(source, owner < n_trees, leaf_stride, n_shares) / n_trees
        output = job // LEAF_GROUPS % output_chunks * WIDTH + leaf_lane
        target = grad_leaves + ((owner << upper_levels) * TREE.leaves + leaf) * n_outputs + output
        tl.store(target, values, mask=(owner < n_trees) & (output < n_outputs))
