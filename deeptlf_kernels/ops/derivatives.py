"""Keeps the kernels at work under `torch.func.grad` and `create_graph=True`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..torch_private import SingleLevelFunction, allow_single_level, below_autograd, in_transform


def recorder(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` for an operator's Autograd kernel, which each `grad` transform reaches.

    A `Function` that `torch.func` accepts takes several times as long to call, even outside it.
    """

    class AtOneLevel(SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            # The transforms around this one record the call too.
            with torch.enable_grad(), below_autograd():
                return function.forward(ctx, *args)

        backward = staticmethod(function.backward)

    def record(*args: Any) -> Any:
        if not in_transform():
            return function.apply(*args)
        with allow_single_level():
            return AtOneLevel.apply(*args)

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
