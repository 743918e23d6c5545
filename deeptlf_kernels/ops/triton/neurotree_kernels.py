"""The three passes of `neurotree`: its output, the gradient of x, and that of the parameters.

A step takes a tile of rows and a tile of gates: a matrix product gives the logits, the trees are
evaluated in registers, and another product carries the result on. Both backward passes recompute
the gates. The first two passes hold rows and step through tiles; the third holds a tile and steps
through rows. So every sum has one owner, and no pass needs atomics.
"""

import triton
import triton.language as tl

from .products import (
    accumulate,
    from_columns_wide,
    load_block,
    load_rows,
    over_rows_wide,
    piece,
    product,
    split,
    to_columns,
    to_columns_wide,
)
from .runtime import span
from .tree import fold, open_gates, pull_back, spread, stack, unstack, upper_turns

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
COUNTS = ["n_rows", "n_trees", "n_tiles", "upper_levels", "n_shares"]


@triton.jit
def count_blocks(upper_levels: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    if TILE.oblivious and TILE.upper > 0:
        return 1 << upper_levels
    else:
        return 1


@triton.jit
def load_scalar_leaves(table: tl.tensor, index: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    first = table + tl.cast(index, tl.int64) * TILE.leaf_columns + tl.arange(0, TILE.units)[None, :]
    leaves = ()
    for leaf in tl.static_range(TILE.leaves):
        leaves += (tl.load(first + leaf * TILE.units),)
    return leaves


@triton.jit
def load_scale(grad: tl.tuple, start: tl.tensor, DTYPE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The gradient of a single output. That of several is folded into the leaves instead."""
    if TILE.scalar:
        row = start + tl.arange(0, TILE.rows)[:, None]
        return tl.load(grad[0] + row * grad[1], mask=row < grad[3], other=0.0).to(DTYPE)
    else:
        return tl.full((1, 1), 1.0, DTYPE)


@triton.jit
def store_rows(
    out: tl.tensor,
    total: tl.tensor,
    scratch: tl.tensor,
    chunks: tl.tensor,
    start: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    n_trees: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Store the mean over trees of a sum held in `total`, or for a wide tile in the scratch."""
    row = start + tl.arange(0, TILE.rows)[:, None]
    if TILE.wide:
        tl.debug_barrier()
    for chunk in span(0, chunks if TILE.wide else 1):
        if TILE.wide:
            total = tl.load(piece(scratch, tl.program_id(0) * chunks + chunk, TILE.rows, TILE))
        column = chunk * TILE.chunk + tl.arange(0, TILE.chunk)[None, :]
        inside = (row < n_rows) & (column < n_columns)
        tl.store(out + row * n_columns + column, total / n_trees, mask=inside)


@triton.jit(do_not_specialize=COUNTS)
def output_kernel(
    x_pointer: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    gate_table: tl.tensor,
    leaf_table: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    n_outputs: tl.tensor,
    n_trees: tl.tensor,
    n_tiles: tl.tensor,
    upper_levels: tl.tensor,
    n_shares: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """out[share, row, output], where share s takes tiles s, s + n_shares and so on."""
    x = (x_pointer, x_row_stride, x_column_stride, n_rows, n_features)
    n_blocks = count_blocks(upper_levels, TILE)
    chunks = tl.cdiv(n_outputs, TILE.chunk)
    jobs = ((n_rows - 1) // TILE.rows + 1) * n_shares
    for job in span(tl.program_id(0), jobs, tl.num_programs(0)):
        start = (job // n_shares).to(tl.int64) * TILE.rows
        share = (job % n_shares).to(tl.int32)
        if not TILE.wide:
            held = load_rows(x, start, 0, 1, TILE)
        WIDTH: tl.constexpr = TILE.units if TILE.scalar else TILE.chunk
        total = tl.zeros((TILE.rows, WIDTH), gate_table.dtype.element_ty)
        for tile in span(share, n_tiles, n_shares):
            if TILE.wide:
                logits = to_columns_wide(x, start, gate_table, tile, TILE.gate_columns, 1, TILE)
            else:
                logits = to_columns(held, load_block(gate_table, tile, TILE.gate_columns, 0, TILE))
            gates = open_gates(logits, TILE)
            for block in span(0, n_blocks):
                index = tile * n_blocks + block
                root = upper_turns(gates, tile, block, upper_levels, TILE)[2]
                if TILE.scalar:
                    total += root * fold(gates, load_scalar_leaves(leaf_table, index, TILE), TILE)[0]
                else:
                    weights = stack(spread(gates, root, TILE)[TILE.leaves - 1 :])
                    if TILE.wide:
                        begun = index > share * n_blocks
                        from_columns_wide(weights, leaf_table, index, chunks, scratch, begun, TILE)
                    else:
                        values = load_block(leaf_table, index, TILE.leaf_columns, 1, TILE)
                        total += product(split(weights, TILE), values)
        own = out + share.to(tl.int64) * n_rows * n_outputs
        if TILE.scalar:
            row = start + tl.arange(0, TILE.rows)
            tl.store(own + row, tl.sum(total, axis=1) / n_trees, mask=row < n_rows)
        else:
            store_rows(own, total, scratch, chunks, start, n_rows, n_outputs, n_trees, TILE)


@triton.jit(do_not_specialize=COUNTS)
def grad_x_kernel(
    x_pointer: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    grad_pointer: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    gate_table: tl.tensor,
    leaf_table: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    n_outputs: tl.tensor,
    n_trees: tl.tensor,
    n_tiles: tl.tensor,
    upper_levels: tl.tensor,
    n_shares: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """out[share, row, feature], where share s takes tiles s, s + n_shares and so on."""
    DTYPE: tl.constexpr = gate_table.dtype.element_ty
    x = (x_pointer, x_row_stride, x_column_stride, n_rows, n_features)
    grad = (grad_pointer, grad_row_stride, grad_column_stride, n_rows, n_outputs)
    n_blocks = count_blocks(upper_levels, TILE)
    chunks = tl.cdiv(n_features + 1, TILE.chunk)
    jobs = ((n_rows - 1) // TILE.rows + 1) * n_shares
    for job in span(tl.program_id(0), jobs, tl.num_programs(0)):
        start = (job // n_shares).to(tl.int64) * TILE.rows
        share = (job % n_shares).to(tl.int32)
        scale = load_scale(grad, start, DTYPE, TILE)
        if not TILE.wide:
            held = load_rows(x, start, 0, 1, TILE)
            held_grad = load_rows(grad, start, 0, 0, TILE)
        total = tl.zeros((TILE.rows, TILE.chunk), DTYPE)
        for tile in span(share, n_tiles, n_shares):
            if TILE.wide:
                logits = to_columns_wide(x, start, gate_table, tile, TILE.gate_columns, 1, TILE)
            else:
                logits = to_columns(held, load_block(gate_table, tile, TILE.gate_columns, 0, TILE))
            gates = open_gates(logits, TILE)
            # Adding to minus zero changes nothing, so the compiler drops it for a single block.
            grad_logits = tl.full(logits.shape, -0.0, DTYPE)
            for block in span(0, n_blocks):
                index = tile * n_blocks + block
                if TILE.scalar:
                    leaves = load_scalar_leaves(leaf_table, index, TILE)
                elif TILE.wide:
                    leaves = unstack(
                        to_columns_wide(grad, start, leaf_table, index, TILE.leaf_columns, 0, TILE),
                        TILE.units,
                    )
                else:
                    values = load_block(leaf_table, index, TILE.leaf_columns, 0, TILE)
                    leaves = unstack(to_columns(held_grad, values), TILE.units)
                turns = upper_turns(gates, tile, block, upper_levels, TILE)
                grad_logits += pull_back(gates, leaves, turns, scale, TILE)[0]
            if TILE.wide:
                from_columns_wide(grad_logits, gate_table, tile, chunks, scratch, tile > share, TILE)
            else:
                weights = load_block(gate_table, tile, TILE.gate_columns, 1, TILE)
                total += product(split(grad_logits, TILE), weights)
        own = out + share.to(tl.int64) * n_rows * n_features
        store_rows(own, total, scratch, chunks, start, n_rows, n_features, n_trees, TILE)


@triton.jit(do_not_specialize=COUNTS)
def grad_parameters_kernel(
    x_pointer: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    grad_pointer: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    gate_table: tl.tensor,
    leaf_table: tl.tensor,
    gate_sums: tl.tensor,
    leaf_sums: tl.tensor,
    n_rows: tl.tensor,
    n_features: tl.tensor,
    n_outputs: tl.tensor,
    n_tiles: tl.tensor,
    upper_levels: tl.tensor,
    n_shares: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Sums indexed [share, tile], where share s takes tiles of rows s, s + n_shares and so on."""
    DTYPE: tl.constexpr = gate_table.dtype.element_ty
    ONE_BLOCK: tl.constexpr = not TILE.oblivious or TILE.upper == 0
    x = (x_pointer, x_row_stride, x_column_stride, n_rows, n_features)
    grad = (grad_pointer, grad_row_stride, grad_column_stride, n_rows, n_outputs)
    n_blocks = count_blocks(upper_levels, TILE)
    job = tl.program_id(0)
    tile = job % n_tiles
    share = job // n_tiles
    leaf_column = tl.arange(0, TILE.leaf_columns)
    if not TILE.wide:
        held = load_block(gate_table, tile, TILE.gate_columns, 0, TILE)
    gate_total = tl.zeros((TILE.gate_columns, TILE.chunk), DTYPE)
    if TILE.scalar:
        held_leaves = load_scalar_leaves(leaf_table, tile, TILE)
        leaf_total = tl.zeros((TILE.rows, TILE.leaf_columns), DTYPE)
    else:
        held_leaves = load_block(leaf_table, tile, TILE.leaf_columns, 0, TILE)
        leaf_total = tl.zeros((TILE.leaf_columns, TILE.chunk), DTYPE)

    for step in span(share, (n_rows - 1) // TILE.rows + 1, n_shares):
        start = step.to(tl.int64) * TILE.rows
        begun = step > share
        scale = load_scale(grad, start, DTYPE, TILE)
        if TILE.wide:
            logits = to_columns_wide(x, start, gate_table, tile, TILE.gate_columns, 1, TILE)
        else:
            rows = load_rows(x, start, 0, 1, TILE)
            grad_rows = load_rows(grad, start, 0, 0, TILE)
            logits = to_columns(rows, held)
        gates = open_gates(logits, TILE)
        grad_logits = tl.full(logits.shape, -0.0, DTYPE)
        if not ONE_BLOCK:
            tl.debug_barrier()
        for block in span(0, n_blocks):
            index = tile * n_blocks + block
            own = job.to(tl.int64) * n_blocks + block
            if TILE.scalar:
                leaves = held_leaves if ONE_BLOCK else load_scalar_leaves(leaf_table, index, TILE)
            elif TILE.wide:
                leaves = unstack(
                    to_columns_wide(grad, start, leaf_table, index, TILE.leaf_columns, 0, TILE),
                    TILE.units,
                )
            elif ONE_BLOCK:
                leaves = unstack(to_columns(grad_rows, held_leaves), TILE.units)
            else:
                values = load_block(leaf_table, index, TILE.leaf_columns, 0, TILE)
                leaves = unstack(to_columns(grad_rows, values), TILE.units)
            turns = upper_turns(gates, tile, block, upper_levels, TILE)
            term, weights = pull_back(gates, leaves, turns, scale, TILE)
            grad_logits += term
            if TILE.wide and not TILE.scalar:
                over_rows_wide(weights, grad, start, leaf_sums, own, begun, 0, TILE)
            elif ONE_BLOCK and TILE.scalar:
                leaf_total += weights
            elif ONE_BLOCK:
                leaf_total += product(split(tl.trans(weights), TILE), grad_rows)
            elif TILE.scalar:
                sums = leaf_sums + own * TILE.leaf_columns + leaf_column
                accumulate(sums, tl.sum(weights, axis=0), begun)
            else:
                sums = piece(leaf_sums, own, TILE.leaf_columns, TILE)
                accumulate(sums, product(split(tl.trans(weights), TILE), grad_rows), begun)
        if TILE.wide:
            over_rows_wide(grad_logits, x, start, gate_sums, job, begun, 1, TILE)
        else:
            gate_total += product(split(tl.trans(grad_logits), TILE), rows)

    if not TILE.wide:
        tl.store(piece(gate_sums, job, TILE.gate_columns, TILE), gate_total)
    if ONE_BLOCK and TILE.scalar:
        first = leaf_sums + job.to(tl.int64) * TILE.leaf_columns
        tl.store(first + leaf_column, tl.sum(leaf_total, axis=0))
    elif ONE_BLOCK and not TILE.wide:
        tl.store(piece(leaf_sums, job, TILE.leaf_columns, TILE), leaf_total)
