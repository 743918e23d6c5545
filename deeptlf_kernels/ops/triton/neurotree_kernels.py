"""The three passes of `neurotree`: its output, the gradient of x, and that of the parameters.

A step takes a tile of rows and a tile of gates: a matrix product gives the logits, the trees are
evaluated in registers, and another product carries the result on. Both backward passes recompute
the gates. The first two passes hold rows and step through tiles; the third holds a tile and steps
through rows. So every sum has one owner, and no pass needs atomics.
Operands that are loaded ahead of a loop go unused on a wide side, and the compiler drops them.
"""

import triton
import triton.language as tl

from .products import (
    accumulate,
    from_columns,
    in_order,
    load_block,
    load_rows,
    over_rows,
    piece,
    product,
    split,
    store_rows,
    to_columns,
    zeros,
)
from .runtime import of_member, span
from .tree import fold, open_gates, pull_back, spread, stack, unstack, upper_turns

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
COUNTS = ["n_rows", "n_trees", "n_tiles", "upper_levels", "n_shares"]


@triton.jit
def load_scalar_leaves(table: tl.tensor, index: tl.tensor, TREE: tl.constexpr) -> tl.tuple:
    COLUMNS: tl.constexpr = TREE.leaves * TREE.units
    first = table + tl.cast(index, tl.int64) * COLUMNS
    return unstack(tl.load(first + tl.arange(0, COLUMNS)[None, :]), TREE.units)


@triton.jit
def load_scale(
    grad: tl.tuple, start: tl.tensor, DTYPE: tl.constexpr, LEAVES: tl.constexpr
) -> tl.tensor:
    """The gradient of a single output. That of several is folded into the leaves instead."""
    if LEAVES.chunk == 1:
        row = start + tl.arange(0, LEAVES.rows)[:, None]
        return tl.load(grad[0] + row * grad[1], mask=row < grad[3], other=0.0).to(DTYPE)
    else:
        return tl.full((1, 1), 1.0, DTYPE)


@triton.jit(do_not_specialize=COUNTS)
def output_kernel(
    x_pointer: tl.tensor,
    gate_table: tl.tensor,
    leaf_table: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    members: tl.tuple,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    n_rows: tl.tensor,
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
    """out[share, row, output], where share s takes tiles s, s + n_shares and so on."""
    pointers = x_pointer, gate_table, leaf_table, out, scratch
    x_pointer, gate_table, leaf_table, out, scratch = of_member(pointers, members)
    x = (x_pointer, x_row_stride, x_column_stride, n_rows, n_features)
    n_blocks = 1 << upper_levels if TREE.blocks else 1
    jobs = ((n_rows - 1) // GATES.rows + 1) * n_shares
    for job in span(tl.program_id(0), jobs, tl.num_programs(0)):
        start = (job // n_shares).to(tl.int64) * GATES.rows
        share = (job % n_shares).to(tl.int32)
        x_rows = load_rows(x, start, 0, GATES)
        width: tl.constexpr = TREE.units if LEAVES.chunk == 1 else LEAVES.chunk
        total = zeros(GATES.rows, width, gate_table.dtype.element_ty)
        for tile in span(share, n_tiles, n_shares):
            gates = open_gates(to_columns(x, start, x_rows, gate_table, tile, GATES), TREE)
            for block in span(0, n_blocks):
                index = tile * n_blocks + block
                root = upper_turns(gates, tile, block, upper_levels, TREE)[2]
                if LEAVES.chunk == 1:
                    leaves = load_scalar_leaves(leaf_table, index, TREE)
                    total += root * fold(gates, leaves, TREE)[0]
                else:
                    weights = stack(spread(gates, root, TREE)[TREE.leaves - 1 :])
                    begun = index > share * n_blocks
                    total = from_columns(
                        weights, leaf_table, index, n_outputs, total, scratch, begun, LEAVES
                    )
        own = out + share.to(tl.int64) * n_rows * n_outputs
        if LEAVES.chunk == 1:
            row = start + tl.arange(0, GATES.rows)
            # Dividing after the sum crashes Triton 3.8's vectoriser at depth 1.
            tl.store(own + row, tl.sum(total / n_trees, axis=1), mask=row < n_rows)
        else:
            store_rows(own, start, n_rows, n_outputs, total, scratch, n_trees, LEAVES)


@triton.jit(do_not_specialize=COUNTS)
def grad_x_kernel(
    x_pointer: tl.tensor,
    grad_pointer: tl.tensor,
    gate_table: tl.tensor,
    leaf_table: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    members: tl.tuple,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    n_rows: tl.tensor,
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
    """out[share, row, feature], where share s takes tiles s, s + n_shares and so on."""
    pointers = x_pointer, grad_pointer, gate_table, leaf_table, out, scratch
    x_pointer, grad_pointer, gate_table, leaf_table, out, scratch = of_member(pointers, members)
    DTYPE: tl.constexpr = gate_table.dtype.element_ty
    x = (x_pointer, x_row_stride, x_column_stride, n_rows, n_features)
    grad = (grad_pointer, grad_row_stride, grad_column_stride, n_rows, n_outputs)
    n_blocks = 1 << upper_levels if TREE.blocks else 1
    jobs = ((n_rows - 1) // GATES.rows + 1) * n_shares
    for job in span(tl.program_id(0), jobs, tl.num_programs(0)):
        start = (job // n_shares).to(tl.int64) * GATES.rows
        share = (job % n_shares).to(tl.int32)
        x_rows = load_rows(x, start, 0, GATES)
        scale = load_scale(grad, start, DTYPE, LEAVES)
        if LEAVES.chunk > 1:
            grad_rows = load_rows(grad, start, 0, LEAVES)
        total = zeros(GATES.rows, GATES.chunk, DTYPE)
        for tile in span(share, n_tiles, n_shares):
            gates = open_gates(to_columns(x, start, x_rows, gate_table, tile, GATES), TREE)
            grad_logits = zeros(GATES.rows, GATES.columns, DTYPE)
            for block in span(0, n_blocks):
                index = tile * n_blocks + block
                if LEAVES.chunk == 1:
                    leaves = load_scalar_leaves(leaf_table, index, TREE)
                else:
                    values = to_columns(grad, start, grad_rows, leaf_table, index, LEAVES)
                    leaves = unstack(values, TREE.units)
                turns = upper_turns(gates, tile, block, upper_levels, TREE)
                term = pull_back(gates, leaves, turns, scale, TREE)[0]
                grad_logits = grad_logits + term if TREE.blocks else term
            total = from_columns(
                grad_logits, gate_table, tile, n_features, total, scratch, tile > share, GATES
            )
        own = out + share.to(tl.int64) * n_rows * n_features
        store_rows(own, start, n_rows, n_features, total, scratch, n_trees, GATES)


@triton.jit(do_not_specialize=COUNTS)
def grad_parameters_kernel(
    x_pointer: tl.tensor,
    grad_pointer: tl.tensor,
    gate_table: tl.tensor,
    leaf_table: tl.tensor,
    gate_sums: tl.tensor,
    leaf_sums: tl.tensor,
    members: tl.tuple,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    n_outputs: tl.tensor,
    n_tiles: tl.tensor,
    upper_levels: tl.tensor,
    n_shares: tl.tensor,
    TREE: tl.constexpr,
    GATES: tl.constexpr,
    LEAVES: tl.constexpr,
) -> None:
    """Sums indexed [share, tile], where share s takes tiles of rows s, s + n_shares and so on."""
    inputs = x_pointer, grad_pointer, gate_table, leaf_table, gate_sums, leaf_sums
    x_pointer, grad_pointer, gate_table, leaf_table, gate_sums, leaf_sums = of_member(
        inputs, members
    )
    DTYPE: tl.constexpr = gate_table.dtype.element_ty
    SCALAR: tl.constexpr = LEAVES.chunk == 1
    HOLD_LEAVES: tl.constexpr = not LEAVES.wide and not TREE.blocks
    x = (x_pointer, x_row_stride, x_column_stride, n_rows, n_features)
    grad = (grad_pointer, grad_row_stride, grad_column_stride, n_rows, n_outputs)
    n_blocks = 1 << upper_levels if TREE.blocks else 1
    job = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(0) % n_tiles
    share = tl.program_id(0) // n_tiles
    held_gates = load_block(gate_table, tile, False, GATES)
    gate_total = zeros(GATES.columns, GATES.chunk, DTYPE)
    if SCALAR:
        held_leaves = load_scalar_leaves(leaf_table, tile, TREE)
        leaf_total = zeros(LEAVES.rows // 2, LEAVES.columns, DTYPE)
        scalar_sums = leaf_sums + tl.arange(0, LEAVES.columns)
    else:
        held_leaves = load_block(leaf_table, tile, False, LEAVES)
        leaf_total = zeros(LEAVES.columns, LEAVES.chunk, DTYPE)

    for step in span(share, (n_rows - 1) // GATES.rows + 1, n_shares):
        start = step.to(tl.int64) * GATES.rows
        begun = step > share
        x_rows = load_rows(x, start, 0, GATES)
        scale = load_scale(grad, start, DTYPE, LEAVES)
        if not SCALAR:
            grad_rows = load_rows(grad, start, 0, LEAVES)
        if GATES.wide:
            gates = open_gates(to_columns(x, start, x_rows, gate_table, tile, GATES), TREE)
        else:
            gates = open_gates(in_order(product(x_rows, held_gates, GATES)), TREE)
        grad_logits = zeros(GATES.rows, GATES.columns, DTYPE)
        for block in span(0, n_blocks):
            index = tile * n_blocks + block
            own = job * n_blocks + block
            if SCALAR:
                leaves = held_leaves if HOLD_LEAVES else load_scalar_leaves(leaf_table, index, TREE)
            elif HOLD_LEAVES:
                leaves = unstack(in_order(product(grad_rows, held_leaves, LEAVES)), TREE.units)
            else:
                values = to_columns(grad, start, grad_rows, leaf_table, index, LEAVES)
                leaves = unstack(values, TREE.units)
            turns = upper_turns(gates, tile, block, upper_levels, TREE)
            term, weights = pull_back(gates, leaves, turns, scale, TREE)
            grad_logits = grad_logits + term if TREE.blocks else term
            if SCALAR and HOLD_LEAVES:
                # A thread has rows r and r + 8, so adding those first halves the registers held.
                pairs = weights.reshape(LEAVES.rows // 16, 2, 8, weights.shape[1])
                leaf_total += tl.sum(pairs, axis=1).reshape(leaf_total.shape)
            elif SCALAR:
                tl.debug_barrier()
                accumulate(scalar_sums + own * LEAVES.columns, tl.sum(weights, axis=0), begun)
            elif HOLD_LEAVES:
                leaf_total += product(split(tl.trans(weights), LEAVES), grad_rows, LEAVES)
            else:
                over_rows(weights, grad, start, grad_rows, leaf_sums, own, begun, LEAVES)
        if GATES.wide:
            over_rows(grad_logits, x, start, x_rows, gate_sums, job, begun, GATES)
        else:
            gate_total += product(split(tl.trans(grad_logits), GATES), x_rows, GATES)

    if not GATES.wide:
        tl.store(piece(gate_sums, job, GATES.columns, GATES), gate_total)
    if HOLD_LEAVES and SCALAR:
        tl.store(scalar_sums + job * LEAVES.columns, tl.sum(leaf_total, axis=0))
    elif HOLD_LEAVES:
        tl.store(piece(leaf_sums, job, LEAVES.columns, LEAVES), leaf_total)
