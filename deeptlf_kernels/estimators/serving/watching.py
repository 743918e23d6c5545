"""Whether a module has changed, and whether anyone is in a position to change it.

PyTorch's version counters cannot say: a write through `.data` or `.numpy()` passes them by.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module

from ...nn.forest_buffers import ForestBuffers


class Snapshot:
    """All that the output of a module on the CPU depends on, hooks aside."""

    def __init__(self, module: Module) -> None:
        self.outline, self.objects, tensors = _survey(module)
        self.contents = [_memory(tensor).tobytes() for tensor in tensors]

    def matches(self, module: Module) -> bool:
        outline, _, tensors = _survey(module)
        # Of equal length, and so compared without a copy.
        return outline == self.outline and all(
            map(bytes.startswith, self.contents, map(_memory, tensors))
        )


def _survey(module: Module) -> tuple[list[Any], list[object], list[Tensor]]:
    """An outline, the objects whose `id` it holds, and the tensors."""
    outline: list[Any] = []
    objects, tensors = list[object](), list[Tensor]()
    for name, part in module.named_modules(remove_duplicate=False):
        own = {key: t for key, t in (part._parameters | part._buffers).items() if t is not None}
        others = [value for key, value in vars(part).items() if key[0] != "_"]
        if isinstance(part, ForestBuffers):
            others.append(part.get())
        shapes = [(key, tensor.dtype, tensor.shape) for key, tensor in own.items()]
        outline.append((name, type(part), shapes, list(map(id, others))))
        objects += others
        tensors += own.values()
    return outline, objects, tensors


def _memory(tensor: Tensor) -> Any:
    # Not `numpy()`, after which the memory would no longer pass for PyTorch's own.
    return np.from_dlpack(tensor.detach().contiguous())


def own_memory(module: Module) -> set[UntypedStorage]:
    """Copy the tensors whose other users could not be counted, such as those made from arrays.

    Returns the storages. After a call of `numpy()` they would look like an array's for good.
    """
    tensors = [part for part in _parts(module) if isinstance(part, Tensor)]
    for tensor in tensors:
        if not tensor.untyped_storage().resizable():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.clone()
    return {tensor.untyped_storage() for tensor in tensors}


def is_held(module: Module, own: set[UntypedStorage]) -> bool:
    """Whether more than one owner refers to `module`, or anything outside to a part or its memory.

    A doubt counts as yes, which costs only time.
    """
    parts = {id(part): part for part in (module, *_parts(module), object())}
    owners = Counter([id(module), *map(id, _parts(module))])
    del module
    # The last part is there to show how many references the counting itself takes.
    *counts, unheld = (sys.getrefcount(part) - owners[key] for key, part in parts.items())
    if max(counts) > unheld:
        return True
    tensors = [part for part in parts.values() if isinstance(part, Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    users = Counter(storage._cdata for storage in storages)
    foreign = (s.is_shared() or not (s.resizable() or s in own) for s in storages)
    return any(foreign) or any(
        torch._C._storage_Use_Count(key) > count + 1 for key, count in users.items()
    )


def _parts(module: Module) -> Iterator[Module | Tensor]:
    """Each submodule and tensor, as often as a module refers to it."""
    for part in module.modules():
        for members in (part._modules, part._parameters, part._buffers):
            yield from (member for member in members.values() if member is not None)
