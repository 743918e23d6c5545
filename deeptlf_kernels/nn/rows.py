"""The operators take rows. The modules, like `torch.nn.Linear`, take any leading dimensions."""

import torch
from torch import Tensor


def as_rows(x: Tensor) -> Tensor:
    """`x[..., F]` as `[B, F]`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a Tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise RuntimeError("x must be dense, not sparse or nested: pass to_dense() or values()")
    if x.dim() == 0:
        raise RuntimeError("x must have shape [..., features], got []")
    return x[None] if x.dim() == 1 else x.flatten(0, -2)


def shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """A result for each of `as_rows(x)`, with the leading dimensions of `x`."""
    return rows if x.dim() == 2 else rows.reshape(*x.shape[:-1], *rows.shape[1:])
