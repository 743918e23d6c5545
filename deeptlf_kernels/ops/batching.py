"""`torch.vmap` of an operator, as calls of it on tensors without the mapped dimension."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def batching_rule(
    op: Callable[..., Any], by_row: Sequence[int], by_output: Sequence[int] = ()
) -> Callable[..., Any]:
    """A rule for `torch.library.register_vmap`.

    `by_row` are the arguments whose first dimension is that of the result, and `by_output` those
    whose last is. If only one kind is mapped, the members join that dimension, and make one call.
    """

    def rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        mapped = {index for index, dim in enumerate(dims) if _is_mapped(dim)}
        call = partial(_joined, op, info.batch_size, dims, args)
        if mapped <= {*by_row}:
            return call(by_row, last=False), 0
        if mapped <= {*by_output}:
            return call(by_output, last=True), 1
        return _in_turn(op, info.batch_size, dims, args), 0

    return rule


def _is_mapped(dim: int | list[int | None] | None) -> bool:
    return any(map(_is_mapped, dim)) if isinstance(dim, list) else dim is not None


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
