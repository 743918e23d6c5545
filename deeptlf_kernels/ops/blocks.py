"""Runs a twin where there is no kernel, on blocks of rows: it holds a value for each row and node.

`cells` is how many such values a row has.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..forest import Forest

BLOCK_CELLS = 2**23


def forest_cells(fields: Sequence[Tensor]) -> int:
    forest = Forest(*fields)
    return forest.n_nodes + forest.n_trees + forest.category_node.shape[0]


def row_blocks(cells: int, rows: Tensor) -> Sequence[Tensor]:
    """At least one block, even of no rows."""
    step = max(BLOCK_CELLS // max(cells, 1), 1)
    return [rows] if rows.shape[0] <= step else rows.split(step)


def in_blocks(twin: Callable[..., Tensor], cells: int, x: Tensor, *others: Any) -> Tensor:
    """`twin(x, *others)`, where each row of x gives one row of the result."""
    return torch.cat([twin(block, *others) for block in row_blocks(cells, x)])


def gradients_in_blocks(
    twin: Callable[..., Tensor],
    cells: int,
    grad: Tensor,
    x: Tensor,
    parameters: Sequence[Tensor],
    need_x: bool,
) -> tuple[Tensor, ...]:
    """The gradients of `twin(x, *parameters)`. That of x is empty unless it is needed."""
    by_row: list[Tensor] = []
    totals = [p.new_zeros(p.shape, dtype=summed_in(p.dtype)) for p in parameters]
    for grad_block, block in zip(row_blocks(cells, grad), row_blocks(cells, x), strict=True):
        grad_x, *terms = torch.func.vjp(twin, block, *parameters)[1](grad_block)
        totals = [total + term for total, term in zip(totals, terms, strict=True)]
        by_row += [grad_x] * need_x
    sums = (total.to(p.dtype) for total, p in zip(totals, parameters, strict=True))
    return torch.cat(by_row) if need_x else x.new_empty(0), *sums


def summed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
