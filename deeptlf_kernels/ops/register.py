"""Puts an operator's Python parts into the dispatcher.

`torch.library.custom_op` would do most of this, at more than twice the cost a call, and would
give forward-mode derivatives of zero.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_private import AFTER_AUTOGRAD, below_autograd, in_forward_mode
from . import backend
from .batching import batching_kernel
from .derivatives import derived_by_twin, recorder

LIBRARY = torch.library.Library("deeptlf", "FRAGMENT")

# The dispatch keys of a call on ordinary tensors, with no tracer, mode or transform at work.
_PLAIN = {
    torch.DispatchKeySet(getattr(torch.DispatchKey, device))
    .add(getattr(torch.DispatchKey, f"Autograd{device}"))
    .raw_repr()
    for device in ("CPU", "CUDA")
}


def register(
    schema: str,
    *,
    shape_rule: Callable[..., Any],
    kernel: Callable[..., Any],
    twin: Callable[..., Any],
    with_grad: type[torch.autograd.Function] | None = None,
    differentiable: slice = slice(None),
    **batching: Any,
) -> None:
    """Define an operator whose first argument is a tensor.

    `kernel` serves CPU and CUDA tensors, and `shape_rule` fake ones; both check the arguments.
    `with_grad` records first derivatives in the `differentiable` arguments. The `twin` serves all
    else: other devices, forward mode, and any derivative if there is no `with_grad`. It should take
    rows in blocks, as `blocks.py` does. The other arguments are those of `batching_kernel`.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.deeptlf, name).default
    record = recorder(with_grad or derived_by_twin(op, twin, differentiable))

    def checked_twin(*args: Any) -> Any:
        shape_rule(*args)
        return twin(*args)

    def autograd(keyset: torch.DispatchKeySet, *args: Any) -> Any:
        if in_forward_mode():
            return checked_twin(*args)
        if torch.is_grad_enabled() and _any_requires_grad(args[differentiable]):
            return record(*args)
        with below_autograd():
            # Each trip through the dispatcher copies a forest's tensors, so skip an idle one.
            if keyset.raw_repr() in _PLAIN:
                return kernel(*args)
            return op.redispatch(keyset & AFTER_AUTOGRAD, *args)

    LIBRARY.impl(name, kernel, "CPU")
    LIBRARY.impl(name, kernel, "CUDA")
    LIBRARY.impl(name, checked_twin, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, shape_rule, lib=LIBRARY)
    register_batching(name, twin, **batching)
    if with_grad is not None:
        for device in ("cpu", "cuda"):
            torch.library.register_autocast(op, device, torch.float32, lib=LIBRARY)


def register_native(name: str, shape_rule: Callable[..., Any], twin: Callable[..., Any]) -> None:
    """The rest of an operator that has no gradient, and whose schema and kernels are in C++."""

    def checked_twin(*args: Any) -> Any:
        shape_rule(*args)
        if args[0].is_cuda:
            backend.has_cuda_kernels()  # warns that it has none
        return twin(*args)

    torch.library.register_fake(f"deeptlf::{name}", shape_rule, lib=LIBRARY)
    LIBRARY.impl(name, checked_twin, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    register_batching(name, checked_twin)


def _any_requires_grad(args: Sequence[Any]) -> bool:
    return True in [getattr(arg, "requires_grad", False) for arg in args]


def register_batching(name: str, twin: Callable[..., Any], **batching: Any) -> None:
    op = getattr(torch.ops.deeptlf, name).default
    LIBRARY.impl(name, batching_kernel(op, **batching), "FuncTorchBatched")
    # `jacobian(vectorize=True)` has an older vmap, for which Python cannot write a rule.
    LIBRARY.impl(name, twin, "Batched")


def widened(op: Callable[..., Any], *args: Any, dtype: torch.dtype) -> Any:
    """Run a float32 or float64 kernel for results of `dtype`, through float32 if that is less."""
    if dtype.itemsize >= 4:
        return op(*args)
    result = op(*(a.float() if isinstance(a, Tensor) and a.dtype == dtype else a for a in args))
    return result.to(dtype) if isinstance(result, Tensor) else tuple(r.to(dtype) for r in result)


def soft_kernel(name: str, check: Callable[..., Any], twin: Callable[..., Any]) -> Callable:
    """An operator of soft trees, or its "_backward": in C++, in Triton, or else as its twin."""
    native = getattr(torch.ops.deeptlf, f"_{name}_cpu").default
    module, backward, _ = name.partition("_backward")

    def kernel(*args: Any) -> Any:
        check(*args)
        if args[0].is_cpu and not backend.TRITON_ON_CPU:
            return widened(native, *args, dtype=args[0].dtype)
        if not backend.has_triton(args[0].device):
            return twin(*args)
        launchers = importlib.import_module(f"{__package__}.triton.{module}")
        return (launchers.backward if backward else launchers.forward)(*args)

    return kernel
