"""The two ways to run a fitted module: as a native program, or as plain PyTorch."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ... import _C
from ..networks.committee import Committee
from ..training.threads import conditions, full_precision
from .builder import Builder, NoProgram
from .lowering import lower

CPU = torch.device("cpu")
# Float32 is good to about a millionth of a unit of the output. With a larger unit than this, that
# might show in the fourth decimal of a prediction.
_LARGEST_FLOAT32_UNIT = 10


def one_thread() -> AbstractContextManager[Any]:
    """For a server's start, which must not start PyTorch's threads: they do not survive a fork."""
    return conditions(1, CPU)


def fork_safe() -> AbstractContextManager[Any]:
    """In a forked child, an operator would wait for good for threads that its parent started."""
    return one_thread() if _forked else nullcontext()


def device_of(module: Module) -> torch.device:
    return next(module.buffers(), torch.empty(0, device=CPU)).device


def program_of(
    committee: Committee, n_columns: int, n_outputs: int, unit: float
) -> _C.Program | None:
    """None if it has no such form. `unit` is what an output of 1 means to a prediction."""
    if device_of(committee) != CPU:
        return None
    dtype = torch.float64 if unit > _LARGEST_FLOAT32_UNIT else torch.float32
    builder = Builder(n_columns, n_outputs, dtype)
    try:
        with one_thread(), torch.no_grad(), CPU:
            lower(builder, committee)
    except NoProgram:
        return None
    return builder.program()


def run(module: Module, x: Tensor) -> np.ndarray:
    """Its output without dropout, in float64."""
    device = device_of(module)
    with fork_safe(), full_precision(device), torch.no_grad(), _evaluating(module):
        return module(x.to(device)).cpu().double().numpy()


@contextmanager
def _evaluating(module: Module) -> Iterator[None]:
    """Calls may overlap, so the last to finish gives back the modes that its owner had set."""
    with _lock:
        calls, training = _evaluated.get(id(module), (0, []))
        training += [part for part in module.modules() if part.training]
        for part in training:
            part.training = False
        _evaluated[id(module)] = calls + 1, training
    try:
        yield
    finally:
        with _lock:
            calls, _ = _evaluated.pop(id(module))
            if calls > 1:
                _evaluated[id(module)] = calls - 1, training
            else:
                for part in training:
                    part.training = True


def _after_fork() -> None:
    global _forked, _lock
    _forked, _lock = True, threading.Lock()


_evaluated: dict[int, tuple[int, list[Module]]] = {}
_forked, _lock = False, threading.Lock()
os.register_at_fork(after_in_child=_after_fork)
