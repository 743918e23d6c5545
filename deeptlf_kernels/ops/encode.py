"""`encode` and `unpack`. Their schemas and kernels are wholly in C++, to keep one row cheap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..forest import Forest
from .blocks import forest_cells, in_blocks
from .checks import FLOATS, check_rows
from .register import register_native

_BIT_TYPES = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def encode(x: Tensor, forest: Forest) -> Tensor:
    """Evaluate every node of a forest on every row, to one bit each.

    Parameters
    ----------
    x : Tensor of shape [B, F]
        Rows in the forest's column order, with categories as codes and NaN for gaps.
    forest : Forest
        On the device of `x`.

    Returns
    -------
    Tensor of shape [B, ceil(n_nodes / 32)], int32
        Node j is bit `j % 32` of word `j // 32`: 0 for left, 1 for right. A gap takes the node's
        default direction, and padding bits are 0.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0, 1], [0.5, 0.5], default_left=[True, True])
    >>> dk.encode(torch.tensor([[0.0, 1.0], [1.0, 1.0]]), forest).tolist()
    [[2], [3]]
    """
    return torch.ops.deeptlf.encode.default(x, forest)


def unpack(words: Tensor, n_nodes: int, dtype: torch.dtype | None = None) -> Tensor:
    """Spread the words that `encode` gives into one element for each bit.

    Parameters
    ----------
    words : Tensor of shape [B, W], int32
        Bit j of a row is bit `j % 32` of its word `j // 32`.
    n_nodes : int
        How many bits of each row to take, at most 32 W.
    dtype : torch.dtype, optional
        A real or boolean type. The default is float32.

    Returns
    -------
    Tensor of shape [B, n_nodes]
        Zeros and ones.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> dk.unpack(torch.tensor([[0b110]], dtype=torch.int32), 3)
    tensor([[0., 1., 1.]])
    """
    return torch.ops.deeptlf.unpack.default(words, n_nodes, dtype)


def _encode_shape(x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    n_words = (check_rows(x, fields).n_nodes + 31) // 32
    return x.new_empty((x.shape[0], n_words), dtype=torch.int32)


def _unpack_shape(words: Tensor, n_nodes: int, dtype: torch.dtype | None = None) -> Tensor:
    if words.dim() != 2 or words.dtype != torch.int32:
        raise RuntimeError(
            f"words must be int32 of shape [rows, words], got {words.dtype} {list(words.shape)}"
        )
    if not 0 <= n_nodes <= 32 * words.shape[1]:
        raise RuntimeError(f"n_nodes must lie in [0, {32 * words.shape[1]}], got {n_nodes}")
    if dtype is not None and dtype not in _BIT_TYPES:
        raise RuntimeError(f"dtype must be a real or boolean type, got {dtype}")
    return words.new_empty((words.shape[0], n_nodes), dtype=dtype or torch.float32)


def _encode_twin(x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    return in_blocks(reference.encode, forest_cells(fields), x, fields)


def _unpack_twin(words: Tensor, *options: Any) -> Tensor:
    return in_blocks(reference.unpack, 32 * words.shape[1], words, *options)


register_native("encode", _encode_shape, _encode_twin)
register_native("unpack", _unpack_shape, _unpack_twin)
