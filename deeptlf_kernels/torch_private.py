"""Every private name of PyTorch that this package calls. Each has a test of what it is used for.

They have no public counterpart. Most are plain aliases, which cost a call nothing and which
`torch.compile` knows as it knows the originals.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import functional_tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., Any])

# The dispatcher.
below_autograd = torch._C._AutoDispatchBelowAutograd
AFTER_AUTOGRAD = torch._C._after_autograd_keyset
n_dispatch_modes = torch._C._len_torch_dispatch_stack
FunctionalTensorMode = functional_tensor.FunctionalTensorMode

# The step of `torch.optim.AdamW(fused=True)`.
fused_adamw = torch._fused_adamw_

# `torch.func`.
in_transform = torch._C._are_functorch_transforms_active
outside_transforms = torch._C._DisableFuncTorch
transform_level = _functorch.current_level
add_batch_dim = _functorch._add_batch_dim
remove_batch_dim = _functorch._unwrap_batched
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
allow_single_level = enable_single_level_autograd_function

_BATCHED = torch.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)


def below_vmap() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_BATCHED)


def in_forward_mode() -> bool:
    # While `torch.compile` traces `jvp`, only the transform shows it.
    return forward_ad._current_level >= 0 or (
        in_transform()
        and any(
            level.key() == _functorch.TransformType.Jvp
            for level in _functorch.get_interpreter_stack() or ()
        )
    )


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def register_namedtuple(kind: type, name: str) -> None:
    """Let an exported program that takes a `kind` be saved."""
    _pytree._register_namedtuple(kind, serialized_type_name=name)


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its import of the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def n_writes(tensor: Tensor) -> int:
    """Grows with each write in place. A tensor made in inference mode does not count them."""
    return 0 if tensor.is_inference() else tensor._version


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """For a path where `Module.__getattr__` would be a fifth of the time of one row."""
    return module._buffers


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    """As `own_buffers`."""
    return module._modules
