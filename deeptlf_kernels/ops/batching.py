"""`torch.vmap` of an operator, as calls of it on plain tensors."""

from collections.abc import Callable, Sequence
from functools import partial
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

Operator = Callable[..., Any]
_MOST_STACKED = 256  # since a GPU needs a workspace for each member


def batching_kernel(
    op: Any, by_row: Sequence[int] = (0,), by_output: Sequence[int] = (), stacks: bool = False
) -> Operator:
    """The operator's FuncTorchBatched kernel.

    `by_row` are the arguments whose first dimension is that of the result, and `by_output` those
    whose last is, unless there is a `tree_output`. If only one kind is mapped, the members join
    that dimension, and make one call. So they do if it `stacks`: its tensors, the least of which
    are matrices, may all have a first dimension of members. `torch.library.register_vmap` would
    spend the time of a thousand rows on walking a forest's tensors.
    """
    names = argument_names(op)

    def kernel(*batched: Any) -> Any:
        level = transform_level()
        args, dims = _unwrapped(batched, level)
        mapped = {index for index, dim in enumerate(dims) if _is_mapped(dim)}
        least = stacks and min(arg.dim() for arg in batched if isinstance(arg, Tensor))
        if mapped and least == 3:
            return each_member(op, *batched)
        with below_vmap():
            if not mapped:
                return op(*batched)
            size, named = _size(args, dims), dict(zip(names, args, strict=False))
            if mapped <= {*by_row}:
                out, dim = _joined(op, size, dims, args, by_row, last=False), 0
            elif size and mapped <= {*by_output} and named.get("tree_output") is None:
                out, dim = _joined(op, size, dims, args, by_output, last=True), 1
            elif least == 2 and 0 < size <= _MOST_STACKED:
                out, dim = op(*map(partial(_members_first, size), args, dims)), 0
            else:
                out, dim = _in_turn(op, size, dims, args), 0
        if isinstance(out, Tensor):
            return add_batch_dim(out, dim, level)
        return tuple(add_batch_dim(part, dim, level) for part in out)

    return kernel


def each_member(op: Operator, *args: Any) -> Any:
    """`op` on each member of stacked tensors."""
    return _in_turn(op, len(args[0]), [0 if isinstance(a, Tensor) else None for a in args], args)


def _members_first(size: int, arg: Any, dim: int | None) -> Any:
    if dim is None:
        return arg.expand(size, *arg.shape) if isinstance(arg, Tensor) else arg
    return arg.movedim(dim, 0) if dim else arg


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
    op: Operator, size: int, dims: list[Any], args: list[Any], places: Sequence[int], last: bool
) -> Tensor:
    joined, axis = list(args), -1 if last else 0
    for index, (arg, dim) in enumerate(zip(args, dims, strict=True)):
        if index not in places or arg is None:
            continue
        members = _members_first(size, arg, dim)
        if members.dim() < 2:
            raise RuntimeError(f"under vmap, argument {index} must not be a scalar")
        each = members.shape[-1 if last else 1]
        joined[index] = members.movedim(0, -2).flatten(-2) if last else members.flatten(0, 1)
    return op(*joined).unflatten(axis, (size, each))


def _in_turn(op: Operator, size: int, dims: Sequence[Any], args: Sequence[Any]) -> Any:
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
