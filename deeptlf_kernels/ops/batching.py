"""`torch.vmap` of an operator, as calls of it on tensors without the mapped dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_private import (
    add_batch_dim,
    argument_names,
    below_vmap,
    remove_batch_dim,
    transform_level,
)


def batching_kernel(op: Any, by_row: Sequence[int], by_output: Sequence[int]) -> Callable[..., Any]:
    """The operator's FuncTorchBatched kernel.

    `by_row` are the arguments whose first dimension is that of the result, and `by_output` those
    whose last is, unless there is a `tree_output`. If only one kind is mapped, the members join
    that dimension, and make one call. `torch.library.register_vmap` would spend the time of
    a thousand rows on walking a forest's tensors.
    """
    names = argument_names(op)

    def kernel(*batched: Any) -> Any:
        level = transform_level()
        args, dims = _unwrapped(batched, level)
        mapped = {index for index, dim in enumerate(dims) if _is_mapped(dim)}
        with below_vmap():
            if not mapped:
                return op(*batched)
            size, named = _size(args, dims), dict(zip(names, args, strict=False))
            if mapped <= {*by_row}:
                out, dim = _joined(op, size, dims, args, by_row, last=False), 0
            elif size and mapped <= {*by_output} and named.get("tree_output") is None:
                out, dim = _joined(op, size, dims, args, by_output, last=True), 1
            else:
                out, dim = _in_turn(op, size, dims, args), 0
        if isinstance(out, Tensor):
            return add_batch_dim(out, dim, level)
        return tuple(add_batch_dim(part, dim, level) for part in out)

    return kernel


def _unwrapped(arg: Any, level: int) -> tuple[Any, Any]:
    """The argument without its wrapper of this level, and its mapped dimension, if it has one."""
    if isinstance(arg, Tensor):
        return remove_batch_dim(arg, level)
    if isinstance(arg, list | tuple):
        pairs = [_unwrapped(part, level) for part in arg]
        return [value for value, _ in pairs], [dim for _, dim in pairs]
    return arg, None


def _size(arg: Any, dim: Any) -> int:
    if not isinstance(dim, list):
        return arg.shape[dim]
    return next(_size(*pair) for pair in zip(arg, dim, strict=True) if _is_mapped(pair[1]))


def _is_mapped(dim: int | list[int | None] | None) -> bool:
    if isinstance(dim, list):
        return dim.count(None) < len(dim) and any(map(_is_mapped, dim))
    return dim is not None


def _joined(
    op: Callable[..., Tensor],
    size: int,
    dims: Sequence[Any],
    args: Sequence[Any],
    places: Sequence[int],
    last: bool,
) -> Tensor:
    joined, axis = list(args), -1 if last else 0
    for index, (arg, dim) in enumerate(zip(args, dims, strict=True)):
        if index not in places or arg is None:
            continue
        members = arg.expand(size, *arg.shape) if dim is None else arg.movedim(dim, 0)
        if members.dim() < 2:
            raise RuntimeError(f"under vmap, argument {index} must not be a scalar")
        each = members.shape[-1 if last else 1]
        joined[index] = members.movedim(0, -2).flatten(-2) if last else members.flatten(0, 1)
    return op(*joined).unflatten(axis, (size, each))


def _in_turn(op: Callable[..., Any], size: int, dims: Sequence[Any], args: Sequence[Any]) -> Any:
    def members(arg: Any, dim: Any) -> Sequence[Any]:
        if not _is_mapped(dim):
            return [arg] * max(size, 1)
        if isinstance(dim, list):
            return list(zip(*map(members, arg, dim), strict=True))
        # Of no members, one of zeros shows the result's shape.
        return arg.unbind(dim) if size else [arg.sum(dim, dtype=arg.dtype)]

    def stacked(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(tuple(parts)) if size else parts[0][None][:0]

    results = [op(*call) for call in members(list(args), list(dims))]
    if isinstance(results[0], Tensor):
        return stacked(results)
    return tuple(map(stacked, zip(*results, strict=True)))
