"""Matrix products between a tile of rows and the packed parameters.

A matrix is the tuple (pointer, row stride, column stride, rows, columns) and is read where it lies,
a chunk of columns at a time. An operand is a tuple of `TILE.parts` tensors that add up to its value.
A table is a list of blocks, each holding the parts of one [columns, chunk] piece of the parameters
twice over, because TF32 tensor cores want the summed axis contiguous: first for products that
sum over the chunk, then for those that sum over the columns.
"""

import triton
import triton.language as tl

from .runtime import span


@triton.jit
def split(value: tl.tensor, TILE: tl.constexpr, INFINITE: tl.constexpr = False) -> tl.tuple:
    """The operand for a value. INFINITE keeps an infinity from becoming NaN."""
    if TILE.parts == 1:
        return (value,)
    else:
        high = (value.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        low = value - high
        if INFINITE:
            low = tl.where(value == high, 0.0, low)
        return high, low


@triton.jit
def product(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    # Tensor cores round sums toward zero, so small terms go first and callers add up the results.
    if len(left) == 2:
        small = tl.dot(left[1], right[0], input_precision="tf32")
        small = tl.dot(left[0], right[1], small, input_precision="tf32")
        return tl.dot(left[0], right[0], small, input_precision="tf32")
    elif left[0].dtype == tl.float64:
        return tl.dot(left[0], right[0], input_precision="ieee", out_dtype=tl.float64)
    else:
        return tl.dot(left[0], right[0], input_precision="tf32")


@triton.jit
def load_rows(
    matrix: tl.tuple, start: tl.tensor, chunk: tl.tensor, ONES: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A chunk of the rows from `start`, as an operand. ONES appends the bias's feature."""
    pointer, row_stride, column_stride, n_rows, n_columns = matrix
    row = tl.arange(0, TILE.rows)[:, None]
    column = chunk * TILE.chunk + tl.arange(0, TILE.chunk)[None, :]
    offset = row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    inside = (row < tl.minimum(n_rows - start, TILE.rows).to(tl.int32)) & (column < n_columns)
    value = tl.load(pointer + start * row_stride + offset, mask=inside, other=0.0)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    if ONES:
        value = tl.where(column == n_columns, 1.0, value)
    return split(value, TILE, ONES)


@triton.jit
def load_block(
    table: tl.tensor,
    index: tl.tensor,
    COLUMNS: tl.constexpr,
    OVER_COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The right operand of a product that sums over the columns, or else over the chunk."""
    SIZE: tl.constexpr = COLUMNS * TILE.chunk
    SUMMED: tl.constexpr = COLUMNS if OVER_COLUMNS else TILE.chunk
    block = table + (tl.cast(index, tl.int64) * 2 + OVER_COLUMNS) * (TILE.parts * SIZE)
    offset = tl.arange(0, SUMMED)[:, None] + tl.arange(0, SIZE // SUMMED)[None, :] * SUMMED
    if TILE.parts == 1:
        return (tl.load(block + offset),)
    else:
        return tl.load(block + offset), tl.load(block + SIZE + offset)


@triton.jit
def to_columns(rows: tl.tuple, block: tl.tuple) -> tl.tensor:
    """[rows, chunk] times [chunk, columns].

    Tensor cores give a thread columns 2t and 2t + 1 of each eight, but take t and t + 4 from it.
    The table's columns are shuffled to suit, so putting them in order here moves no data.
    """
    shuffled = product(rows, block)
    ROWS: tl.constexpr = shuffled.shape[0]
    COLUMNS: tl.constexpr = shuffled.shape[1]
    return shuffled.reshape(ROWS, COLUMNS // 8, 4, 2).permute(0, 1, 3, 2).reshape(ROWS, COLUMNS)


@triton.jit
def to_columns_wide(
    matrix: tl.tuple,
    start: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    COLUMNS: tl.constexpr,
    ONES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`to_columns`, summed over every chunk of the matrix."""
    chunks = tl.cdiv(matrix[4] + ONES, TILE.chunk)
    total = tl.zeros((TILE.rows, COLUMNS), table.dtype.element_ty)
    for chunk in span(0, chunks):
        block = load_block(table, index * chunks + chunk, COLUMNS, 0, TILE)
        total += product(load_rows(matrix, start, chunk, ONES, TILE), block)
    return total.reshape(TILE.rows, COLUMNS // 8, 4, 2).permute(0, 1, 3, 2).reshape(total.shape)


@triton.jit
def piece(sums: tl.tensor, index: tl.tensor, HEIGHT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Pointers to one [HEIGHT, chunk] piece of a workspace."""
    offset = tl.arange(0, HEIGHT)[:, None] * TILE.chunk + tl.arange(0, TILE.chunk)[None, :]
    return sums + tl.cast(index, tl.int64) * (HEIGHT * TILE.chunk) + offset


@triton.jit
def accumulate(pointers: tl.tensor, value: tl.tensor, begun: tl.tensor) -> None:
    """Add to memory that this program alone owns. A barrier must come between two visits."""
    tl.store(pointers, value + tl.load(pointers, mask=begun, other=0.0))


@triton.jit
def from_columns_wide(
    value: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    chunks: tl.tensor,
    scratch: tl.tensor,
    begun: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Add [rows, columns] times [columns, every chunk] to the program's scratch."""
    operand = split(value, TILE)
    tl.debug_barrier()
    for chunk in span(0, chunks):
        block = load_block(table, index * chunks + chunk, value.shape[1], 1, TILE)
        sums = piece(scratch, tl.program_id(0) * chunks + chunk, TILE.rows, TILE)
        accumulate(sums, product(operand, block), begun)


@triton.jit
def over_rows_wide(
    value: tl.tensor,
    matrix: tl.tuple,
    start: tl.tensor,
    sums: tl.tensor,
    index: tl.tensor,
    begun: tl.tensor,
    ONES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Add [columns, rows] times [rows, every chunk of the matrix] to the program's sums."""
    chunks = tl.cdiv(matrix[4] + ONES, TILE.chunk)
    operand = split(tl.trans(value), TILE)
    tl.debug_barrier()
    for chunk in span(0, chunks):
        term = product(operand, load_rows(matrix, start, chunk, ONES, TILE))
        accumulate(piece(sums, index * chunks + chunk, value.shape[1], TILE), term, begun)
