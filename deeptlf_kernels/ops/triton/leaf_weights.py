"""`leaf_weights`: kernels and launchers. Arguments are checked by the operator that calls them.

Both passes are bound by memory. A program takes about 1,024 leaves of consecutive trees. Each leaf
or node reads the gates above it for itself: those reads hit L1 and none waits for another.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .runtime import Launch, cdiv


@triton.jit
def locate(
    pointer: tl.tensor,
    row_stride: tl.tensor,
    tree_stride: tl.tensor,
    per_row: tl.tensor,
    TREES: tl.constexpr,
) -> tl.tensor:
    """Where each of the program's trees starts. The divisions vanish when `per_row` is 1."""
    first = tl.program_id(0).to(tl.int64) * TREES
    tree = (first % per_row).to(tl.int32) + tl.arange(0, TREES)[:, None]
    row = first // per_row + tree // per_row
    return pointer + row * row_stride + (tree % per_row).to(tl.int64) * tree_stride


@triton.jit
def load(first: tl.tensor, index: tl.tensor, stride: tl.tensor, inside: tl.tensor) -> tl.tensor:
    value = tl.load(first + index.to(tl.int64) * stride, mask=inside, other=0.0)
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def reach(gates: tl.tensor, stride: tl.tensor, inside: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """The weight that reaches each node of a level."""
    node = tl.arange(0, 1 << LEVEL)[None, :]
    weight = tl.full((1, 1), 1.0, tl.float32)
    for above in tl.static_range(LEVEL):
        gate = load(gates, (1 << above) - 1 + (node >> (LEVEL - above)), stride, inside)
        weight *= tl.where((node >> (LEVEL - above - 1)) & 1 == 0, gate, 1.0 - gate)
    return weight


@triton.jit(do_not_specialize=["n_trees"])
def forward_kernel(
    node_weights: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    tree_stride: tl.tensor,
    per_row: tl.tensor,
    node_stride: tl.tensor,
    n_trees: tl.tensor,
    DEPTH: tl.constexpr,
    TREES: tl.constexpr,
) -> None:
    tree = tl.program_id(0).to(tl.int64) * TREES + tl.arange(0, TREES)[:, None]
    gates = locate(node_weights, row_stride, tree_stride, per_row, TREES)
    weight = reach(gates, node_stride, tree < n_trees, DEPTH)
    target = out + tree * (1 << DEPTH) + tl.arange(0, 1 << DEPTH)[None, :]
    tl.store(target, weight, mask=tree < n_trees)


@triton.jit(do_not_specialize=["n_trees"])
def backward_kernel(
    grad: tl.tensor,
    node_weights: tl.tensor,
    out: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_tree_stride: tl.tensor,
    grad_per_row: tl.tensor,
    leaf_stride: tl.tensor,
    row_stride: tl.tensor,
    tree_stride: tl.tensor,
    per_row: tl.tensor,
    node_stride: tl.tensor,
    n_trees: tl.tensor,
    DEPTH: tl.constexpr,
    TREES: tl.constexpr,
) -> None:
    tree = tl.program_id(0).to(tl.int64) * TREES + tl.arange(0, TREES)[:, None]
    inside = tree < n_trees
    gates = locate(node_weights, row_stride, tree_stride, per_row, TREES)
    leaves = locate(grad, grad_row_stride, grad_tree_stride, grad_per_row, TREES)
    value = load(leaves, tl.arange(0, 1 << DEPTH)[None, :], leaf_stride, inside)
    for level in tl.static_range(DEPTH - 1, -1, -1):
        node = (1 << level) - 1 + tl.arange(0, 1 << level)[None, :]
        first, second = value.reshape(TREES, 1 << level, 2).split()
        gate = load(gates, node, node_stride, inside)
        value = gate * first + (1.0 - gate) * second
        result = reach(gates, node_stride, inside, level) * (first - second)
        tl.store(out + tree * ((1 << DEPTH) - 1) + node, result, mask=inside)


def forward(node_weights: Tensor) -> Tensor:
    rows, trees, nodes = node_weights.shape
    out = node_weights.new_empty(rows, trees, nodes + 1)
    _launch(forward_kernel, out, nodes, node_weights)
    return out


def backward(grad: Tensor, node_weights: Tensor) -> Tensor:
    out = node_weights.new_empty(node_weights.shape)
    _launch(backward_kernel, out, node_weights.shape[2], grad, node_weights)
    return out


def _launch(kernel: triton.JITFunction, out: Tensor, nodes: int, *inputs: Tensor) -> None:
    if out.numel():
        strides = [tensor.stride() for tensor in inputs]
        launch = _plan(out.device, out.dtype, kernel, *out.shape[:2], nodes.bit_length(), *strides)
        with torch.cuda.device_of(out):
            launch(*inputs, out)


@functools.lru_cache(maxsize=256)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    kernel: triton.JITFunction,
    rows: int,
    trees: int,
    depth: int,
    *strides: tuple[int, ...],
) -> Launch:
    """The device and the dtype only keep launches apart."""
    numbers: list[int] = []
    for row_stride, tree_stride, last_stride in strides:
        if row_stride == trees * tree_stride:
            numbers += [tree_stride, 0, 1, last_stride]
        else:
            numbers += [row_stride, tree_stride, trees, last_stride]
    tile = 1024 >> depth
    return Launch(kernel, (cdiv(rows * trees, tile),), *numbers, rows * trees, depth, tile)
