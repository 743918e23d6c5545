"""Launchers of `neurotree`. Arguments are checked by the operator that calls them."""

import torch
from torch import Tensor

from . import runtime, tiles
from .neurotree_kernels import grad_parameters_kernel, grad_x_kernel, output_kernel
from .packing import GATHERED_COLUMNS, gather_kernel, pack_kernel
from .runtime import cdiv
from .tiles import CHUNK, Plan


def forward(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
    if x.shape[0] == 0:
        return x.new_empty(0, leaves.shape[2])
    plan = _plan(weight, leaves)
    with torch.cuda.device_of(x):
        tables = _pack(plan, weight, bias, leaves)
        return _row_pass(plan, x, None, tables, leaves)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor, need_x: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if x.shape[0] == 0:
        grad_x = x.new_empty(x.shape if need_x else 0)
        return grad_x, x.new_zeros(weight.shape), x.new_zeros(bias.shape), x.new_zeros(leaves.shape)
    plan = _plan(weight, leaves)
    with torch.cuda.device_of(x):
        tables = _pack(plan, weight, bias, leaves)
        grads = _parameter_pass(plan, x, grad, tables, weight, leaves)
        grad_x = _row_pass(plan, x, grad, tables, leaves) if need_x else x.new_empty(0)
    return grad_x, *grads


def _plan(weight: Tensor, leaves: Tensor) -> Plan:
    return tiles.neurotree_plan(
        *weight.shape, *leaves.shape[1:], weight.dtype, runtime.tf32_allowed()
    )


def _blocks(plan: Plan) -> tuple[int, int]:
    """How many blocks the gate table and the leaf table have."""
    return plan.tiles * plan.feature_chunks, plan.tiles * plan.blocks * plan.output_chunks


def _pack(plan: Plan, weight: Tensor, bias: Tensor, leaves: Tensor) -> tuple[Tensor, Tensor]:
    tile = plan.tile
    gate_blocks, leaf_blocks = _blocks(plan)
    dtype = runtime.accumulator(weight.dtype)
    column = 2 * tile.parts * CHUNK
    gate_table = weight.new_empty(gate_blocks * tile.gate_columns * column, dtype=dtype)
    leaf_table = gate_table.new_empty(
        leaf_blocks * tile.leaf_columns * (1 if tile.scalar else column)
    )
    pack_kernel[(gate_blocks + leaf_blocks,)](
        *(weight, *weight.stride(), bias, *bias.stride(), leaves, *leaves.stride()),
        *(gate_table, leaf_table),
        *(weight.shape[2], leaves.shape[2], weight.shape[0], plan.tiles, plan.upper_levels),
        tile,
    )
    return gate_table, leaf_table


def _row_pass(
    plan: Plan, x: Tensor, grad: Tensor | None, tables: tuple[Tensor, Tensor], leaves: Tensor
) -> Tensor:
    """The output, or given the output's gradient, the gradient of x."""
    tile = plan.tile
    (rows, features), (trees, _, outputs) = x.shape, leaves.shape
    if grad is None:
        kernel, width, chunks, grad_arguments = output_kernel, outputs, plan.output_chunks, []
    else:
        kernel, width, chunks = grad_x_kernel, features, plan.feature_chunks
        grad_arguments = [grad, *grad.stride()]
    multiprocessors = runtime.multiprocessors(x.device)
    row_tiles = cdiv(rows, tile.rows)
    shares = tiles.shares(row_tiles, plan.tiles, multiprocessors)
    out = x.new_empty(rows, width) if shares == 1 else tables[0].new_empty(shares, rows, width)
    programs, scratch = row_tiles * shares, tables[0]
    if tile.wide and width > 0 and (grad is not None or not tile.scalar):
        programs = min(programs, tiles.PROGRAMS_PER_MULTIPROCESSOR * multiprocessors)
        scratch = scratch.new_empty(programs * chunks * tile.rows * CHUNK)
    kernel[(programs,)](
        *(x, *x.stride(), *grad_arguments, *tables, out, scratch),
        *(rows, features, outputs, trees, plan.tiles, plan.upper_levels, shares),
        tile,
        num_stages=2,
    )
    return out if shares == 1 else out.sum(0).to(x.dtype)


def _parameter_pass(
    plan: Plan,
    x: Tensor,
    grad: Tensor,
    tables: tuple[Tensor, Tensor],
    weight: Tensor,
    leaves: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    tile = plan.tile
    rows, (trees, gates, features), outputs = x.shape[0], weight.shape, leaves.shape[2]
    shares = tiles.shares(plan.tiles, cdiv(rows, tile.rows), runtime.multiprocessors(x.device))
    gate_blocks, leaf_blocks = _blocks(plan)
    gate_columns, leaf_columns = gate_blocks * tile.gate_columns, leaf_blocks * tile.leaf_columns
    gate_sums = tables[0].new_empty(shares * gate_columns * CHUNK)
    leaf_sums = tables[0].new_empty(shares * leaf_columns * (1 if tile.scalar else CHUNK))
    grad_parameters_kernel[(shares * plan.tiles,)](
        *(x, *x.stride(), grad, *grad.stride(), *tables, gate_sums, leaf_sums),
        *(rows, features, outputs, plan.tiles, plan.upper_levels, shares),
        tile,
        num_stages=2,
    )
    grads = x.new_empty(weight.shape), x.new_empty(trees, gates), x.new_empty(leaves.shape)
    gather_kernel[((gate_columns + leaf_columns) // GATHERED_COLUMNS.value,)](
        *(gate_sums, leaf_sums, *grads),
        *(gates, features, outputs, trees, plan.tiles, plan.upper_levels, shares),
        tile,
    )
    return grads
