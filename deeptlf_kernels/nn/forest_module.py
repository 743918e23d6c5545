"""What the modules that hold a forest have in common."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from .tracing import Opaque


class ForestModule(Opaque):
    """A module with a `ForestBuffers` child, whose own buffers are constants, such as leaf values.

    Nothing could initialize such a buffer again, so it outlasts the meta device and `to_empty`.
    """

    # The contents of the buffers, while those are on the meta device.
    _parked: dict[str, Tensor] | None = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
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
        return self


def initial_device(device: torch.device | str | int | None, source: Tensor) -> torch.device:
    """Where a new module goes: `device`, or the default device if one is set, or `source`'s."""
    if device is not None:
        return torch.device(device)
    default = torch.get_default_device()
    return source.device if default.type == "cpu" else default
