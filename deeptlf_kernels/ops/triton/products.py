"""Matrix products between a tile of rows and the packed parameters.

A matrix is the tuple (pointer, row stride, column stride, rows, columns) and is read where it lies,
a chunk at a time. An operand is a tuple of `SIDE.parts` tensors that add up to its value.
A table is a list of blocks, each holding the parts of one [columns, chunk] piece of the parameters
twice over, because TF32 tensor cores want the summed axis contiguous: first for products that
sum over the chunk, then for those that sum over the columns.
"""

import triton
import triton.language as tl

from .runtime import span


@triton.jit
def zeros(HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    # Triton 3.6 refuses a named tuple's field in a shape, but takes it as an argument.
    return tl.zeros((HEIGHT, WIDTH), DTYPE)


@triton.jit
def split(value: tl.tensor, SIDE: tl.constexpr, INFINITE: tl.constexpr = False) -> tl.tuple:
    """The operand for a value. INFINITE keeps an infinity from becoming NaN."""
    if SIDE.parts == 1:
        return (value,)
    else:
        high = (value.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        low = value - high
        if INFINITE:
            low = tl.where(value == high, 0.0, low)
        return high, low


@triton.jit
def product(left: tl.tuple, right: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    # Tensor cores round sums toward zero, so small terms go first and callers add up the results.
    if not SIDE.tf32:
        return tl.dot(left[0], right[0], input_precision="ieee", out_dtype=left[0].dtype)
    elif SIDE.parts == 2:
        small = tl.dot(left[1], right[0], input_precision="tf32")
        small = tl.dot(left[0], right[1], small, input_precision="tf32")
        return tl.dot(left[0], right[0], small, input_precision="tf32")
    else:
        # The last argument stops Triton from moving the caller's sum into the product, which would
        # then run on into the loop's next turn and have its operand overwritten (tools/wgmma.py).
        return tl.dot(left[0], right[0], input_precision="tf32", max_num_imprecise_acc=32)


@triton.jit
def count_chunks(width: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return (width + (SIDE.ones + SIDE.chunk - 1)) // SIDE.chunk


@triton.jit
def load_rows(matrix: tl.tuple, start: tl.tensor, chunk: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """A chunk of the rows from `start`, as an operand."""
    pointer, row_stride, column_stride, n_rows, n_columns = matrix
    # In runs of eight columns, a thread needs the addresses of 4 rows rather than 16.
    row = tl.arange(0, SIDE.rows)[None, :, None]
    run = chunk * SIDE.chunk + tl.arange(0, SIDE.chunk // 8)[:, None, None] * 8
    column = run + tl.arange(0, 8)[None, None, :]
    offset = row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    inside = (row < tl.minimum(n_rows - start, SIDE.rows).to(tl.int32)) & (column < n_columns)
    value = tl.load(pointer + start * row_stride + offset, mask=inside, other=0.0)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    if SIDE.ones:
        value = tl.where(column == n_columns, 1.0, value)
    return split(
        value.permute(1, 0, 2).reshape(value.shape[1], value.shape[0] * 8), SIDE, SIDE.ones
    )


@triton.jit
def load_block(
    table: tl.tensor, index: tl.tensor, OVER_COLUMNS: tl.constexpr, SIDE: tl.constexpr
) -> tl.tuple:
    """The right operand of a product that sums over the columns, or else over the chunk."""
    SIZE: tl.constexpr = SIDE.columns * SIDE.chunk
    SUMMED: tl.constexpr = SIDE.columns if OVER_COLUMNS else SIDE.chunk
    block = table + (tl.cast(index, tl.int64) * 2 + OVER_COLUMNS) * (SIDE.parts * SIZE)
    offset = tl.arange(0, SUMMED)[:, None] + tl.arange(0, SIZE // SUMMED)[None, :] * SUMMED
    if SIDE.parts == 1:
        return (tl.load(block + offset),)
    else:
        return tl.load(block + offset), tl.load(block + SIZE + offset)


@triton.jit
def in_order(shuffled: tl.tensor) -> tl.tensor:
    """Undo the shuffle of a table's columns, after a product that summed over the chunk.

    Tensor cores give a thread columns 2t and 2t + 1 of each eight, but take t and t + 4 from it.
    The shuffle makes up for that, so no data moves, either here or before the next product.
    """
    eights = shuffled.reshape(shuffled.shape[0], shuffled.shape[1] // 8, 4, 2)
    return eights.permute(0, 1, 3, 2).reshape(shuffled.shape)


@triton.jit
def to_columns(
    matrix: tl.tuple,
    start: tl.tensor,
    held: tl.tuple,
    table: tl.tensor,
    index: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """[rows, every chunk] times [every chunk, columns]. A lone chunk of rows is already `held`."""
    if SIDE.wide:
        chunks = count_chunks(matrix[4], SIDE)
        total = zeros(SIDE.rows, SIDE.columns, table.dtype.element_ty)
        for chunk in span(0, chunks):
            block = load_block(table, index * chunks + chunk, False, SIDE)
            total += product(load_rows(matrix, start, chunk, SIDE), block, SIDE)
    else:
        total = product(held, load_block(table, index, False, SIDE), SIDE)
    return in_order(total)


@triton.jit
def piece(sums: tl.tensor, index: tl.tensor, HEIGHT: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Pointers to one [HEIGHT, chunk] piece of a workspace."""
    offset = tl.arange(0, HEIGHT)[:, None] * SIDE.chunk + tl.arange(0, SIDE.chunk)[None, :]
    return sums + tl.cast(index, tl.int64) * (HEIGHT * SIDE.chunk) + offset


@triton.jit
def accumulate(pointers: tl.tensor, value: tl.tensor, begun: tl.tensor) -> None:
    """Add to memory that this program alone owns. A barrier must come between two visits."""
    # Triton 3.9 cannot interpret a mask that is one comparison spread over the tile.
    mask = tl.broadcast_to(begun, pointers.shape) != 0
    tl.store(pointers, value + tl.load(pointers, mask=mask, other=0.0))


@triton.jit
def from_columns(
    value: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    width: tl.tensor,
    total: tl.tensor,
    scratch: tl.tensor,
    begun: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """Add [rows, columns] times [columns, every chunk] to `total`, or if wide to the scratch."""
    operand = split(value, SIDE)
    if SIDE.wide:
        chunks = count_chunks(width, SIDE)
        tl.debug_barrier()
        for chunk in span(0, chunks):
            block = load_block(table, index * chunks + chunk, True, SIDE)
            sums = piece(scratch, tl.program_id(0) * chunks + chunk, SIDE.rows, SIDE)
            accumulate(sums, product(operand, block, SIDE), begun)
    else:
        total += product(operand, load_block(table, index, True, SIDE), SIDE)
    return total


@triton.jit
def store_rows(
    out: tl.tensor,
    start: tl.tensor,
    n_rows: tl.tensor,
    width: tl.tensor,
    total: tl.tensor,
    scratch: tl.tensor,
    n_trees: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    """Store what `from_columns` has added up, as a mean over the trees."""
    row = start + tl.arange(0, SIDE.rows)[:, None]
    chunks = count_chunks(width, SIDE) if SIDE.wide else 1
    if SIDE.wide:
        tl.debug_barrier()
    for chunk in span(0, chunks):
        if SIDE.wide:
            total = tl.load(piece(scratch, tl.program_id(0) * chunks + chunk, SIDE.rows, SIDE))
        column = chunk * SIDE.chunk + tl.arange(0, SIDE.chunk)[None, :]
        inside = (row < n_rows) & (column < width)
        tl.store(out + row * width + column, total * (1.0 / n_trees.to(total.dtype)), mask=inside)


@triton.jit
def over_rows(
    value: tl.tensor,
    matrix: tl.tuple,
    start: tl.tensor,
    held: tl.tuple,
    sums: tl.tensor,
    index: tl.tensor,
    begun: tl.tensor,
    SIDE: tl.constexpr,
) -> None:
    """Add [columns, rows] times [rows, every chunk of the matrix] to the program's sums."""
    operand = split(tl.trans(value), SIDE)
    tl.debug_barrier()
    if SIDE.wide:
        chunks = count_chunks(matrix[4], SIDE)
        for chunk in span(0, chunks):
            term = product(operand, load_rows(matrix, start, chunk, SIDE), SIDE)
            accumulate(piece(sums, index * chunks + chunk, SIDE.columns, SIDE), term, begun)
    else:
        accumulate(piece(sums, index, SIDE.columns, SIDE), product(operand, held, SIDE), begun)
