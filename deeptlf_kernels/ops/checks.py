"""Argument checks that several operators share. None reads a tensor's contents."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..forest import Forest

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MAX_DEPTH = 10
NO_TREES = "forest has no trees: it is empty, or comes from Forest.unique()"


def check_float(name: str, tensor: Tensor, dims: str) -> None:
    """`dims` names the dimensions, as in "rows, features"."""
    if tensor.dim() != dims.count(",") + 1:
        raise RuntimeError(f"{name} must have shape [{dims}], got {list(tensor.shape)}")
    if tensor.dtype not in FLOATS:
        raise RuntimeError(
            f"{name} must be float32, float64, float16 or bfloat16, got {tensor.dtype}"
        )


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but {other_name} is on {other.device}")


def check_like(
    name: str, tensor: Tensor, shape: tuple[int, ...], other_name: str, other: Tensor
) -> None:
    """`tensor` has this shape, and the dtype and device of `other`."""
    if tensor.shape != shape:
        raise RuntimeError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.dtype != other.dtype:
        raise RuntimeError(f"{name} is {tensor.dtype}, but {other_name} is {other.dtype}")
    check_device(name, tensor, other_name, other)


def check_rows(x: Tensor, fields: Sequence[Tensor]) -> Forest:
    """Check `x` against a forest that the dispatcher has turned into a list."""
    check_float("x", x, "rows, features")
    if len(fields) != len(Forest._fields):
        raise RuntimeError(f"forest must be a Forest, got a list of {len(fields)} tensors")
    forest = Forest(*fields)
    check_device("forest", forest.feature, "x", x)
    if x.shape[1] < forest.n_features:
        raise RuntimeError(
            f"x has {x.shape[1]} columns, but the forest has {forest.n_features} features"
        )
    return forest


def check_trees(x: Tensor, fields: Sequence[Tensor]) -> Forest:
    forest = check_rows(x, fields)
    if forest.n_trees == 0:
        raise RuntimeError(NO_TREES)
    return forest


def check_leaves(x: Tensor, fields: Sequence[Tensor], leaves: Tensor) -> Forest:
    forest = check_trees(x, fields)
    check_float("leaves", leaves, "leaves, outputs")
    check_device("leaves", leaves, "x", x)
    if leaves.shape[0] != forest.n_leaves or leaves.shape[1] == 0:
        raise RuntimeError(
            f"leaves must have shape [{forest.n_leaves}, outputs], got {list(leaves.shape)}"
        )
    return forest


def check_outputs(
    forest: Forest, leaves: Tensor, bias: Tensor | None = None, tree_output: Tensor | None = None
) -> int:
    """The number of outputs that a sum of leaves has."""
    outputs = leaves.shape[1]
    if tree_output is not None:
        if bias is None or not bias.numel() or outputs != 1:
            raise RuntimeError("tree_output needs leaves of one column, and a bias for each output")
        outputs = bias.numel()
        check_vector("tree_output", tree_output, forest.n_trees, torch.int32, forest)
    if bias is not None:
        check_like("bias", bias, (outputs,), "leaves", leaves)
    return outputs


def check_vector(name: str, tensor: Tensor, size: int, dtype: torch.dtype, forest: Forest) -> None:
    check_device(name, tensor, "x", forest.feature)
    if tensor.shape != (size,) or tensor.dtype != dtype:
        raise RuntimeError(
            f"{name} must be {dtype} [{size}], got {tensor.dtype} {list(tensor.shape)}"
        )


def depth_of(n_leaves: int) -> int | None:
    """The depth of a supported tree with this many leaves, which may be a symbolic size."""
    return next((depth for depth in range(1, MAX_DEPTH + 1) if n_leaves == 1 << depth), None)
