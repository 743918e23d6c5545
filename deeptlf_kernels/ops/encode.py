"""`encode` and `unpack`. Their schemas and kernels are wholly in C++, to keep one row cheap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import reference
from ..forest import Forest
from .backend import has_cuda_kernels
from .checks import FLOATS, check_rows
from .register import LIBRARY

_BIT_TYPES = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def encode(x: Tensor, forest: Forest) -> Tensor:
    """Evaluate every node of `forest` on every row of `x[B, F]`.

    Returns int32 `[B, ceil(n_nodes / 32)]`. Node j is bit `j % 32` of word `j // 32`: 0 for left,
    1 for right. NaN takes the node's default direction, and padding bits are 0.
    """
    return torch.ops.deeptlf.encode.default(x, forest)


def unpack(words: Tensor, n_nodes: int, dtype: torch.dtype | None = None) -> Tensor:
    """The first `n_nodes` bits of each row of `words`, as 0 and 1 of `dtype` (float32)."""
    return torch.ops.deeptlf.unpack.default(words, n_nodes, dtype)


@torch.library.register_fake("deeptlf::encode", lib=LIBRARY)
def _encode_shape(x: Tensor, fields: Sequence[Tensor]) -> Tensor:
    n_words = (check_rows(x, fields).n_nodes + 31) // 32
    return x.new_empty((x.shape[0], n_words), dtype=torch.int32)


@torch.library.register_fake("deeptlf::unpack", lib=LIBRARY)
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
    if x.is_cuda:
        has_cuda_kernels()
    return reference.encode(x, check_rows(x, fields))


def _unpack_twin(words: Tensor, n_nodes: int, dtype: torch.dtype | None = None) -> Tensor:
    if words.is_cuda:
        has_cuda_kernels()
    _unpack_shape(words, n_nodes, dtype)
    return reference.unpack(words, n_nodes, dtype)


for _name, _twin in (("encode", _encode_twin), ("unpack", _unpack_twin)):
    LIBRARY.impl(_name, _twin, "CompositeExplicitAutograd")
    LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")
