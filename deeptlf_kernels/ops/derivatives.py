"""Keeps the kernels at work under `torch.func.grad` and `create_graph=True`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction


def in_forward_mode() -> bool:
    # While `torch.compile` traces `jvp`, only the transform shows it.
    return forward_ad._current_level >= 0 or (
        torch._C._are_functorch_transforms_active()
        and any(level.key() == TransformType.Jvp for level in get_interpreter_stack() or ())
    )


def recorder(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` for an operator's Autograd kernel, which each `grad` transform reaches.

    A `Function` that `torch.func` accepts takes several times as long to call, even outside it.
    """

    class AtOneLevel(_SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            # The transforms around this one record the call too.
            with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():
                return function.forward(ctx, *args)

        backward = staticmethod(function.backward)

    def record(*args: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return function.apply(*args)
        with enable_single_level_autograd_function():
            return AtOneLevel.apply(*args)  # type: ignore[attr-defined]

    return record


def derived_by_twin(op: Callable[..., Any], twin: Callable[..., Any], at: slice) -> type[Function]:
    """Runs `op`, and its twin only if a derivative in the arguments `at` is then taken."""

    class ByTwin(Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
            ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
            return op(*args)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
            # A view sheds the wrapper of a transform that has ended, which `vjp` would trip over.
            args = dict(enumerate(other if t is None else t.view_as(t) for t, other in pairs))
            wanted = {i: args[i] for i in [*args][at] if ctx.needs_input_grad[i]}
            out, pull_back, *_ = torch.func.vjp(lambda new: twin(*(args | new).values()), wanted)
            (found,) = pull_back(grads[0] if isinstance(out, Tensor) else grads)
            return tuple(map(found.get, args))

    return ByTwin
