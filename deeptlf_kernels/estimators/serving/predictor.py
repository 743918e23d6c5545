"""Runs a fitted module: as a prepared program where it can, and otherwise as it is."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ... import _C
from ...nn.forest_buffers import ForestBuffers
from ..networks.committee import Committee
from ..training.threads import full_precision
from .builder import Builder, NoProgram
from .lowering import lower
from .watching import Snapshot, is_held, own_memory

# A program must agree with its module on a few rows, to this share of their largest output.
_TRIAL_ROWS, _TRIAL_TOLERANCE = 8, 1e-3
# Float32 is good to about a millionth of a unit of the output. With a larger unit than this, that
# might show in the fourth decimal of a prediction.
_LARGEST_FLOAT32_UNIT = 10


class Predictor:
    """Prepares its module at the first call, and again whenever that has changed.

    The only way to the module is `lend`. One that nobody else holds cannot change, so it is not
    looked at again until the next loan. `unit` is what an output of 1 means to a prediction.
    """

    def __init__(self, module: Committee, unit: float) -> None:
        self._own = own_memory(module)
        self._module, self.unit = module, unit
        self.program: _C.Program | None = None
        self._snapshot: Snapshot | None = None
        self._lent = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.lend(), self.unit)

    def lend(self) -> Committee:
        """The module, for a caller who may keep it or change it."""
        with _lock:
            if not self._lent and self.program is not None:
                self._snapshot = Snapshot(self._module)
            self._lent = True
            return self._module

    def place(self, device: torch.device) -> None:
        """On a CPU, the module is the float64 measure of its program, and stands in for it."""
        self.lend().to(device, torch.float64 if device.type == "cpu" else torch.float32).eval()
        self._own = own_memory(self._module)

    def __call__(self, x: Tensor) -> Tensor:
        """The module's output, in float64 on the CPU."""
        if self._lent and len(x):
            with _lock:
                self._catch_up(x[:_TRIAL_ROWS])
        if (program := self.program) is None:
            return self._forward(x)
        return torch.from_numpy(program(x.numpy()))

    def _forward(self, x: Tensor) -> Tensor:
        device = next(self._module.buffers(), x).device
        with torch.no_grad(), full_precision(device):
            return self._module(x.to(device)).cpu().double()

    def _catch_up(self, trial: Tensor) -> None:
        if not self._lent:
            return
        if not _is_plain(self._module):
            self._snapshot = self.program = None
            return
        # Asked before the module is read, since a holder may write and then let go.
        held = is_held(self._module, self._own)
        if not (self._snapshot and self._snapshot.matches(self._module)):
            snapshot, self._snapshot = Snapshot(self._module) if held else None, None
            self.program = self._prepare(trial)
            self._snapshot = snapshot
        if not held:
            self._lent, self._snapshot = False, None

    def _prepare(self, trial: Tensor) -> _C.Program | None:
        expected = self._forward(trial)
        dtype = torch.float64 if self.unit > _LARGEST_FLOAT32_UNIT else torch.float32
        builder = Builder(trial.shape[1], expected.shape[1], dtype)
        try:
            with torch.no_grad(), torch.device("cpu"), full_precision(trial.device):
                lower(builder, self._module)
        except NoProgram:
            return None
        program = builder.program()
        # A `forward` may have been changed where no type shows it.
        error = (torch.from_numpy(program(trial.numpy())) - expected).abs().max()
        return program if error <= _TRIAL_TOLERANCE * expected.abs().max().clamp(min=0.1) else None


def _is_plain(module: Module) -> bool:
    """Whether it is as a fit on the CPU leaves it, but for the values of its tensors."""
    for part in module.modules():
        if isinstance(part, ForestBuffers):  # it is never called, and its one buffer is in no sum
            continue
        hooked = part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
        if part.training or hooked:
            return False
        for tensor in (*part._parameters.values(), *part._buffers.values()):
            if tensor is not None and not (tensor.is_cpu and tensor.dtype in _DTYPES):
                return False
    return True


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_DTYPES = (torch.float64, torch.int64, torch.bool)
_lock = threading.RLock()
os.register_at_fork(after_in_child=_renew_lock)
