"""Launchers of `neurotree`. Arguments are checked by the operator that calls them.

All that follows from the shapes and strides is worked out once, since on a training batch the host
takes longer than the GPU. Under `vmap`, every tensor has a first dimension of members, and so has
every workspace.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..blocks import summed_in
from . import runtime, tiles
from .neurotree_kernels import grad_parameters_kernel, grad_x_kernel, output_kernel
from .packing import GATHERED_COLUMNS, gather_kernel, pack_kernel
from .runtime import Card, Launch, cdiv
from .tiles import Side

Tables = tuple[Tensor, Tensor]


def forward(x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tensor:
    if not x.numel():
        return x.new_empty(*x.shape[:-1], leaves.shape[-1])
    passes = _find(x, weight, bias, leaves, ())
    with torch.cuda.device_of(x):
        return passes.by_row(passes.pack(weight, bias, leaves), x)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor, need_x: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not x.numel():
        grad_x = x.new_empty(x.shape if need_x else (*x.shape[:-2], 0))
        return grad_x, x.new_zeros(weight.shape), x.new_zeros(bias.shape), x.new_zeros(leaves.shape)
    passes = _find(x, weight, bias, leaves, grad.stride()[-2:])
    with torch.cuda.device_of(x):
        tables = passes.pack(weight, bias, leaves)
        grads = passes.by_parameter(tables, x, grad)
        return passes.by_row(tables, x, grad) if need_x else passes.new(x, 0), *grads


class _Call(NamedTuple):
    """All that decides a launch. The forward pass has no `grad_strides`."""

    device: torch.device
    card: Card
    dtype: torch.dtype
    tf32: bool
    members: tuple[int, ...]  # their number, or nothing. The other fields are those of one.
    rows: int
    weight_shape: tuple[int, ...]
    leaves_shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    grad_strides: tuple[int, ...]
    parameter_strides: tuple[int, ...]


class _Passes:
    """The launches for one kind of call, and the sizes of what they write."""

    def __init__(self, *fields: object) -> None:
        self.call = call = _Call._make(fields)
        self.plan = tiles.neurotree_plan(
            call.weight_shape, call.leaves_shape, call.dtype, call.tf32, call.card.architecture
        )
        self.tile = self.plan.tree, self.plan.gates, self.plan.leaves
        self.multiprocessors = cdiv(call.card.multiprocessors, max(call.members, default=1))
        self._plan_pack()
        self._plan_by_row()
        self._plan_by_parameter()

    def new(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return like.new_empty((*self.call.members, *shape), dtype=dtype)

    def _launch(self, kernel: Any, programs: int, *numbers: object, **options: object) -> Callable:
        """A kernel's first number is its tensors' strides from one member to the next."""
        grid = programs, *self.call.members
        launch = functools.cache(lambda strides: Launch(kernel, grid, strides, *numbers, **options))
        if not self.call.members:
            return launch(None)
        return lambda *tensors: launch(tuple(tensor.stride(0) for tensor in tensors))(*tensors)

    def _plan_pack(self) -> None:
        plan, (trees, _, features) = self.plan, self.call.weight_shape
        self.table_dtype = summed_in(self.call.dtype)
        self.gate_table_size = plan.gate_blocks * _block_size(plan.gates)
        self.leaf_table_size = plan.leaf_blocks * _block_size(plan.leaves)
        self.packing = self._launch(
            *(pack_kernel, plan.gate_blocks + plan.leaf_blocks, *self.call.parameter_strides),
            *(features, self.call.leaves_shape[2], trees, plan.tiles, plan.upper_levels),
            *self.tile,
        )

    def pack(self, weight: Tensor, bias: Tensor, leaves: Tensor) -> Tables:
        gate_table = self.new(weight, self.gate_table_size, dtype=self.table_dtype)
        leaf_table = self.new(gate_table, self.leaf_table_size)
        self.packing(weight, bias, leaves, gate_table, leaf_table)
        return gate_table, leaf_table

    def _plan_by_row(self) -> None:
        call, plan = self.call, self.plan
        (trees, _, features), outputs = call.weight_shape, call.leaves_shape[2]
        if call.grad_strides:
            kernel, side, width, chunks = grad_x_kernel, plan.gates, features, plan.feature_chunks
        else:
            kernel, side, width, chunks = output_kernel, plan.leaves, outputs, plan.output_chunks
        row_tiles = cdiv(call.rows, side.rows)
        shares = tiles.shares(row_tiles, plan.tiles, self.multiprocessors)
        programs, self.scratch_size = row_tiles * shares, 0
        if side.wide and side.chunk > 1:
            programs = min(programs, tiles.PROGRAMS_PER_MULTIPROCESSOR * self.multiprocessors)
            self.scratch_size = programs * chunks * side.rows * side.chunk
        self.row_shares, self.width = shares, width
        self.row_pass = self._launch(
            *(kernel, programs, *call.x_strides, *call.grad_strides),
            *(call.rows, features, outputs, trees, plan.tiles, plan.upper_levels, shares),
            *self.tile,
            num_stages=plan.stages,
            # Given all 255, ptxas for sm_80 fills them with early loads and then spills.
            maxnreg=248 if side.wide and outputs == 1 else None,
        )

    def by_row(self, tables: Tables, x: Tensor, *grad: Tensor) -> Tensor:
        """The output, or given the output's gradient, the gradient of x."""
        # Any tensor of the right type will do where the kernel needs no scratch.
        scratch = self.new(tables[0], self.scratch_size) if self.scratch_size else tables[0]
        if self.row_shares == 1:
            out = self.new(x, self.call.rows, self.width)
        else:
            out = self.new(scratch, self.row_shares, self.call.rows, self.width)
        self.row_pass(x, *grad, *tables, out, scratch)
        return out if self.row_shares == 1 else out.sum(-3).to(x.dtype)

    def _plan_by_parameter(self) -> None:
        call, plan = self.call, self.plan
        (trees, gates, features), outputs = call.weight_shape, call.leaves_shape[2]
        row_tiles = cdiv(call.rows, plan.gates.rows)
        shares = tiles.shares(plan.tiles, row_tiles, self.multiprocessors)
        gate_columns = plan.gate_blocks * plan.gates.columns
        leaf_columns = plan.leaf_blocks * plan.leaves.columns
        self.gate_sums_size = shares * gate_columns * plan.gates.chunk
        self.leaf_sums_size = shares * leaf_columns * plan.leaves.chunk
        self.parameter_pass = self._launch(
            *(grad_parameters_kernel, shares * plan.tiles, *call.x_strides, *call.grad_strides),
            *(call.rows, features, outputs, plan.tiles, plan.upper_levels, shares, *self.tile),
            num_stages=plan.stages,
        )
        self.gathering = self._launch(
            *(gather_kernel, (gate_columns + leaf_columns) // GATHERED_COLUMNS.value),
            *(gates, features, outputs, trees, plan.tiles, plan.upper_levels, shares, *self.tile),
            maxnreg=128,  # left to itself, ptxas spills to reach an occupancy of no use here
        )

    def by_parameter(
        self, tables: Tables, x: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the weight, the bias and the leaves."""
        gate_sums = self.new(tables[0], self.gate_sums_size)
        leaf_sums = self.new(tables[0], self.leaf_sums_size)
        self.parameter_pass(x, grad, *tables, gate_sums, leaf_sums)
        weight, leaves = self.call.weight_shape, self.call.leaves_shape
        grads = self.new(x, *weight), self.new(x, *weight[:2]), self.new(x, *leaves)
        self.gathering(gate_sums, leaf_sums, *grads)
        return grads


_passes = functools.lru_cache(maxsize=256)(_Passes)


def _find(
    x: Tensor, weight: Tensor, bias: Tensor, leaves: Tensor, grad_strides: tuple[int, ...]
) -> _Passes:
    device = x.device
    return _passes(
        *(device, runtime.card(device), x.dtype, runtime.tf32_allowed(), x.shape[:-2]),
        *(x.shape[-2], weight.shape[-3:], leaves.shape[-3:], x.stride()[-2:], grad_strides),
        weight.stride()[-3:] + bias.stride()[-2:] + leaves.stride()[-3:],
    )


def _block_size(side: Side) -> int:
    return side.columns if side.chunk == 1 else 2 * side.parts * side.columns * side.chunk
