"""What the modules that hold a forest have in common."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .forest_buffers import ForestBuffers
from .tracing import Opaque


class ForestModule(Opaque):
    """A module with a `ForestBuffers` child, whose own buffers are constants, such as leaf values.

    Nothing could initialize such a buffer again, so it outlasts the meta device and `to_empty`.
    Training does not change it, so DDP sends it once and not at each step.
    """

    # The contents of the buffers, while those are on the meta device.
    _parked: dict[str, Tensor] | None = None

    # The buffers that `_build` makes of the others. Their shapes may depend on the forest's plan.
    _derived: tuple[str, ...] = ()

    def _build(self, *_: Any) -> None:
        """Register the `_derived` buffers afresh."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self._derived:
            delattr(self, name)
        parked = self._parked or {}
        before = {
            name: parked.get(name, buffer) if buffer.is_meta else buffer
            for name, buffer in self.named_buffers(recurse=False, remove_duplicate=False)
        }
        super()._apply(fn, recurse)
        self._parked = {}
        for name, old in before.items():
            if (new := self.get_buffer(name)).is_meta:
                self._parked[name] = old
            elif new is not old and not old.is_meta:
                new.detach().copy_(old)
        self._build()
        return self


def home(device: torch.device | str | int | None, source: Tensor) -> torch.device:
    """Where a new module goes: `device`, or the default device if one is set, or `source`'s."""
    if device is not None:
        return torch.device(device)
    default = torch.get_default_device()
    return source.device if default.type == "cpu" else default


class _SendOnce:
    """Runs before DDP's first step, when rank 0's buffers have reached every rank."""

    def __init__(self, ddp: DistributedDataParallel, model: torch.nn.Module) -> None:
        for prefix, module in model.named_modules():
            if isinstance(module, ForestModule):
                ddp.parameters_to_ignore.update(
                    f"{prefix}.{n}".lstrip(".") for n in module._derived
                )
        self.handle = ddp.register_forward_pre_hook(self)

    def __call__(self, ddp: DistributedDataParallel, _: Any) -> None:
        for prefix, module in ddp.module.named_modules():
            if isinstance(module, ForestBuffers):
                module.require_own_mark(f"{prefix} is not the forest that rank 0 has")
            if isinstance(module, ForestModule):
                module._build()
            if isinstance(module, ForestBuffers | ForestModule):
                ddp.parameters_to_ignore.update(dict(module.named_buffers(prefix, recurse=False)))
        ddp._assign_modules_buffers()
        self.handle.remove()


def _notice_ddp(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    # DDP takes the buffers to skip from the outermost module alone, which is seldom one of ours.
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    if any(isinstance(module, ForestBuffers) for module in child.modules()):
        _SendOnce(parent, child)


torch.nn.modules.module.register_module_module_registration_hook(_notice_ddp)
