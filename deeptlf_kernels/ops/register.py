"""Puts an operator's Python parts into the dispatcher.

`torch.library.custom_op` would do most of this, at more than twice the cost a call, and would
give forward-mode derivatives of zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

LIBRARY = torch.library.Library("deeptlf", "FRAGMENT")

_KERNEL_DEVICES = ("cpu", "cuda", "meta")


def register(
    schema: str,
    *,
    shape_rule: Callable[..., Any],
    kernel: Callable[..., Any],
    twin: Callable[..., Any],
    function: type[torch.autograd.Function] | None = None,
    differentiable: slice = slice(None),
) -> None:
    """Define an operator whose first argument is a tensor.

    `kernel` serves CPU and CUDA tensors, and `shape_rule` fake ones; both check the arguments.
    `function` gives first derivatives in the `differentiable` arguments. The `twin` serves all
    else: other devices, forward mode, `torch.func`, and any derivative if there is no `function`.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.deeptlf, name).default

    def checked_twin(*args: Any) -> Any:
        shape_rule(*args)
        return twin(*args)

    def autograd(keyset: torch.DispatchKeySet, *args: Any) -> Any:
        if forward_ad._current_level >= 0:
            return checked_twin(*args)
        if torch.is_grad_enabled() and _any_requires_grad(args[differentiable]):
            if (
                function is None
                or args[0].device.type not in _KERNEL_DEVICES
                or torch._C._are_functorch_transforms_active()
            ):
                return checked_twin(*args)
            return function.apply(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    LIBRARY.impl(name, kernel, "CPU")
    LIBRARY.impl(name, kernel, "CUDA")
    LIBRARY.impl(name, checked_twin, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, shape_rule, lib=LIBRARY)
    if function is not None:
        for device in ("cpu", "cuda"):
            torch.library.register_autocast(op, device, torch.float32, lib=LIBRARY)


def _any_requires_grad(args: Sequence[Any]) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def widened(op: Callable[..., Any], *args: Any, dtype: torch.dtype) -> Any:
    """Run a float32 or float64 kernel for results of `dtype`, through float32 if that is less."""
    if dtype.itemsize >= 4:
        return op(*args)
    result = op(*(a.float() if isinstance(a, Tensor) and a.dtype == dtype else a for a in args))
    return result.to(dtype) if isinstance(result, Tensor) else tuple(r.to(dtype) for r in result)
