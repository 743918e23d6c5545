"""`tree_linear`, by tables of prefix sums or, where that is cheaper, by dense products."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..forest import Forest
from ..reference.encode import goes_right
from ..torch_private import in_transform
from .backend import has_cuda_kernels
from .blocks import forest_cells, in_blocks, row_blocks, summed_in
from .checks import check_device, check_float, check_like, check_rows
from .encode import encode, unpack
from .register import register, widened

_ops = torch.ops.deeptlf

# Unpacked bits held at once by the dense path: 8 MB, or 32 MB on a GPU, in float32.
_DENSE_BITS = {"cpu": 2**21, "cuda": 2**23}


class _Costs(NamedTuple):
    """What one of each costs, in multiply-adds of a large matrix product."""

    table_value: int
    lookup: int
    bin: int
    bit: int
    weight: int


_CPU_COSTS = _Costs(table_value=5, lookup=2, bin=30, bit=15, weight=4)  # measured with AVX-512
_GPU_COSTS = _Costs(table_value=24, lookup=7, bin=250, bit=40, weight=16)  # not measured


def tree_linear(x: Tensor, forest: Forest, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`unpack(encode(x, forest), n_nodes) @ weight + bias`, without forming the bits.

    Parameters
    ----------
    x : Tensor of shape [B, F]
        Rows in the forest's column order, with categories as codes and NaN for gaps.
    forest : Forest
        On the device of `x`.
    weight : Tensor of shape [n_nodes, P]
        What each node adds to the rows that it sends right.
    bias : Tensor of shape [P], optional
        Added to every row.

    Returns
    -------
    Tensor of shape [B, P]
        In the dtype of `weight`, which need not be that of `x`. No gradient flows to `x`.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0, 1], [0.5, 0.5], default_left=[True, True])
    >>> x, weight = torch.tensor([[0.0, 1.0], [1.0, 1.0]]), torch.tensor([[1.0], [10.0]])
    >>> dk.tree_linear(x, forest, weight).tolist()
    [[10.0], [11.0]]
    """
    if _is_small(x, forest, weight, bias):
        bits = unpack(encode(x, forest), forest.n_nodes, weight.dtype)
        return bits.mm(weight) if bias is None else bias.addmm(bits, weight)
    return _ops.tree_linear.default(x, forest, weight, bias)


def _is_small(x: Tensor, forest: Forest, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether it is one dense block, for which an autograd function costs more than the work."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu:
        return False
    if type(forest) is not Forest or not isinstance(weight, Tensor) or torch.jit.is_tracing():
        return False
    if torch.is_autocast_enabled("cpu") or in_transform():
        return False
    forest = _check(x, forest, weight, bias)
    return (
        weight.dtype.itemsize >= 4
        and x.shape[0] * forest.n_nodes <= _DENSE_BITS["cpu"]
        and not _prefers_table(x, forest, weight.shape[1])
    )


def build_table(forest: Forest, weight: Tensor) -> Tensor:
    """The prefix sums that `_tree_lookup` reads, in float32 or wider, on the weight's device."""
    wide = weight.detach().to("cpu", summed_in(weight.dtype))
    return _ops._tree_table(forest.to("cpu"), wide).to(weight.device)


class _TreeLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forest: Forest, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.forest = forest
        return _ops.tree_linear.default(x, forest, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        need_weight, need_bias = ctx.needs_input_grad[2], any(ctx.needs_input_grad[3:])
        return (
            None,
            None,
            _ops._tree_linear_backward.default(grad, x, ctx.forest) if need_weight else None,
            grad.sum(0) if need_bias else None,
        )


def _check(x: Tensor, fields: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Forest:
    forest = check_rows(x, fields)
    check_float("weight", weight, "nodes, outputs")
    check_device("weight", weight, "x", x)
    if weight.shape[0] != forest.n_nodes:
        raise RuntimeError(
            f"weight has {weight.shape[0]} rows, but the forest has {forest.n_nodes} nodes"
        )
    if bias is not None:
        check_like("bias", bias, weight.shape[1:], "weight", weight)
    return forest


def _has_table_kernel(x: Tensor, forest: Forest, n_outputs: int) -> bool:
    return x.shape[0] * forest.n_nodes * n_outputs > 0 and (x.is_cpu or has_cuda_kernels())


def _prefers_table(x: Tensor, forest: Forest, n_outputs: int) -> bool:
    if not _has_table_kernel(x, forest, n_outputs):
        return False
    rows, n_groups = x.shape[0], forest.groups.shape[0]
    width = -(-n_outputs // 16) * 16
    cost = _CPU_COSTS if x.is_cpu else _GPU_COSTS
    build = cost.table_value * (forest.entries.shape[0] + forest.entry_start.shape[0]) * width
    table = build + rows * n_groups * (cost.lookup * width + cost.bin)
    dense = forest.n_nodes * (rows * (n_outputs + cost.bit) + cost.weight * n_outputs)
    return table < dense


def _bit_blocks(x: Tensor, forest: Forest, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    step = max(_DENSE_BITS[x.device.type] // max(forest.n_nodes, 1), 16)
    for start in range(0, x.shape[0], step):
        rows = slice(start, start + step)
        yield rows, unpack(encode(x[rows], forest), forest.n_nodes, dtype)


def _dense(x: Tensor, forest: Forest, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = weight.new_empty(x.shape[0], weight.shape[1])
    for rows, bits in _bit_blocks(x, forest, weight.dtype):
        if bias is None:
            torch.mm(bits, weight, out=out[rows])
        else:
            torch.addmm(bias, bits, weight, out=out[rows])
    return out


def _dense_backward(grad: Tensor, x: Tensor, forest: Forest) -> Tensor:
    out = grad.new_empty(forest.n_nodes, grad.shape[1])
    for rows, bits in _bit_blocks(x, forest, grad.dtype):
        out.addmm_(bits.T, grad[rows], beta=int(rows.start > 0))
    return out if x.shape[0] else out.zero_()


def _forward(
    x: Tensor, fields: Sequence[Tensor], weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    forest = _check(x, fields, weight, bias)
    path = _ops._tree_linear_table.default if _prefers_table(x, forest, weight.shape[1]) else _dense
    return widened(path, x, forest, weight, bias, dtype=weight.dtype)


def _backward(grad: Tensor, x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    forest = check_rows(x, fields)
    check_float("grad", grad, "rows, outputs")
    check_like("grad", grad, (x.shape[0], grad.shape[1]), "grad", grad)
    # The GPU's histogram adds atomically, in no fixed order.
    unordered = x.is_cuda and torch.are_deterministic_algorithms_enabled()
    table = not unordered and _prefers_table(x, forest, grad.shape[1])
    path = _ops._tree_linear_table_backward.default if table else _dense_backward
    return widened(path, grad, x, forest, dtype=grad.dtype)


def _lookup(
    x: Tensor, fields: Sequence[Tensor], weight: Tensor, bias: Tensor | None, table: Tensor
) -> Tensor:
    forest = _check(x, fields, weight, bias)
    if not _has_table_kernel(x, forest, weight.shape[1]):
        return widened(_dense, x, forest, weight, bias, dtype=weight.dtype)
    bias = None if bias is None else bias.to(table.dtype)
    return _ops._tree_lookup.default(x, forest, table, weight.shape[1], bias).to(weight.dtype)


def _shape(
    x: Tensor, fields: Sequence[Tensor], weight: Tensor, bias: Tensor | None = None, *_: Tensor
) -> Tensor:
    _check(x, fields, weight, bias)
    return weight.new_empty(x.shape[0], weight.shape[1])


def _twin(
    x: Tensor, fields: Sequence[Tensor], weight: Tensor, bias: Tensor | None = None, *_: Tensor
) -> Tensor:
    return in_blocks(reference.tree_linear, forest_cells(fields), x, fields, weight, bias)


def _backward_twin(grad: Tensor, x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    forest, cells, dtype = Forest(*fields), forest_cells(fields), summed_in(grad.dtype)
    total = grad.new_zeros(forest.n_nodes, grad.shape[1], dtype=dtype)
    for grad_block, block in zip(row_blocks(cells, grad), row_blocks(cells, x), strict=True):
        total = total.addmm(goes_right(block, forest).to(dtype).T, grad_block.to(dtype))
    return total.to(grad.dtype)


register(
    "tree_linear(Tensor x, Tensor[] forest, Tensor weight, Tensor? bias=None) -> Tensor",
    shape_rule=_shape,
    kernel=_forward,
    twin=_twin,
    with_grad=_TreeLinearFunction,
    differentiable=slice(2, None),
    by_output=(2, 3),
)
register(
    "_tree_linear_backward(Tensor grad, Tensor x, Tensor[] forest) -> Tensor",
    shape_rule=lambda grad, x, forest: grad.new_empty(forest[0].shape[0], grad.shape[1]),
    kernel=_backward,
    twin=_backward_twin,
    differentiable=slice(1),
    by_row=(),
    by_output=(0,),
)
register(
    "_tree_linear_frozen(Tensor x, Tensor[] forest, Tensor weight, Tensor? bias, Tensor table) "
    "-> Tensor",
    shape_rule=_shape,
    kernel=_lookup,
    twin=_twin,
    differentiable=slice(2, 4),
)
