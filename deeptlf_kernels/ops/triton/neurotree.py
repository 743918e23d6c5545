"""Launchers of `neurotree`. Arguments are checked by the operator that calls them."""

import torch
from torch import Tensor

from . import runtime, tiles
from .neurotree_kernels import grad_parameters_kernel, grad_x_kernel, output_kernel
from .packing import GATHERED_COLUMNS, gather_kernel, pack_kernel
from .runtime import cdiv
from .tiles import Plan, Side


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


def _pack(plan: Plan, weight: Tensor, bias: Tensor, leaves: Tensor) -> tuple[Tensor, Tensor]:
    dtype = runtime.accumulator(weight.dtype)
    gate_table = weight.new_empty(plan.gate_blocks * _block_size(plan.gates), dtype=dtype)
    leaf_table = gate_table.new_empty(plan.leaf_blocks * _block_size(plan.leaves))
    pack_kernel[(plan.gate_blocks + plan.leaf_blocks,)](
        *(weight, *weight.stride(), bias, *bias.stride(), leaves, *leaves.stride()),
        *(gate_table, leaf_table),
        *(weight.shape[2], leaves.shape[2], weight.shape[0], plan.tiles, plan.upper_levels),
        *(plan.tree, plan.gates, plan.leaves),
    )
    return gate_table, leaf_table


def _block_size(side: Side) -> int:
    return side.columns if side.chunk == 1 else 2 * side.parts * side.columns * side.chunk


def _row_pass(
    plan: Plan, x: Tensor, grad: Tensor | None, tables: tuple[Tensor, Tensor], leaves: Tensor
) -> Tensor:
    """The output, or given the output's gradient, the gradient of x."""
    (rows, features), (trees, _, outputs) = x.shape, leaves.shape
    if grad is None:
        kernel, side, width, chunks = output_kernel, plan.leaves, outputs, plan.output_chunks
        grad_arguments = []
    else:
        kernel, side, width, chunks = grad_x_kernel, plan.gates, features, plan.feature_chunks
        grad_arguments = [grad, *grad.stride()]
    multiprocessors = runtime.multiprocessors(x.device)
    row_tiles = cdiv(rows, side.rows)
    shares = tiles.shares(row_tiles, plan.tiles, multiprocessors)
    out = x.new_empty(rows, width) if shares == 1 else tables[0].new_empty(shares, rows, width)
    # Any tensor of the right type will do where the kernel needs no scratch.
    programs, scratch = row_tiles * shares, tables[0]
    if side.wide and side.chunk > 1:
        programs = min(programs, tiles.PROGRAMS_PER_MULTIPROCESSOR * multiprocessors)
        scratch = scratch.new_empty(programs * chunks * side.rows * side.chunk)
    kernel[(programs,)](
        *(x, *x.stride(), *grad_arguments, *tables, out, scratch),
        *(rows, features, outputs, trees, plan.tiles, plan.upper_levels, shares),
        *(plan.tree, plan.gates, plan.leaves),
        num_stages=plan.stages,
        # Given all 255, ptxas for sm_80 fills them with early loads and then spills.
        maxnreg=248 if side.wide and outputs == 1 else None,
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
    rows, (trees, gates, features), outputs = x.shape[0], weight.shape, leaves.shape[2]
    row_tiles = cdiv(rows, plan.gates.rows)
    shares = tiles.shares(plan.tiles, row_tiles, runtime.multiprocessors(x.device))
    gate_columns = plan.gate_blocks * plan.gates.columns
    leaf_columns = plan.leaf_blocks * plan.leaves.columns
    gate_sums = tables[0].new_empty(shares * gate_columns * plan.gates.chunk)
    leaf_sums = tables[0].new_empty(shares * leaf_columns * plan.leaves.chunk)
    grad_parameters_kernel[(shares * plan.tiles,)](
        *(x, *x.stride(), grad, *grad.stride(), *tables, gate_sums, leaf_sums),
        *(rows, features, outputs, plan.tiles, plan.upper_levels, shares),
        *(plan.tree, plan.gates, plan.leaves),
        num_stages=plan.stages,
    )
    grads = x.new_empty(weight.shape), x.new_empty(trees, gates), x.new_empty(leaves.shape)
    gather_kernel[((gate_columns + leaf_columns) // GATHERED_COLUMNS.value,)](
        *(gate_sums, leaf_sums, *grads),
        *(gates, features, outputs, trees, plan.tiles, plan.upper_levels, shares),
        *(plan.tree, plan.gates, plan.leaves),
        maxnreg=128,  # left to itself, ptxas spills to reach an occupancy that is of no use here
    )
    return grads
