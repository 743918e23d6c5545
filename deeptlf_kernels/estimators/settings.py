"""Checks of the estimators' constructor arguments, made at fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from ..limits import MAX_SIZE
from ..ops.device import auto_device


def whole(name: str, value: Any, least: int, most: float = MAX_SIZE) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {limits}, got {value!r}")
    return int(value)


def real(name: str, value: Any, least: float, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not least <= float(value) < below:
        raise ValueError(f"{name} must be a number in [{least:g}, {below:g}), got {value!r}")
    return float(value)


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if value not in list(options):
        raise ValueError(f"{name} must be one of {list(options)}, got {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    return bool(choice(name, value, (True, False)))


def device(value: Any) -> torch.device:
    if value == "auto":
        return auto_device()
    try:
        return torch.empty(0, device=torch.device(value)).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device={value!r} cannot be used: {error}") from None


def optimizer(value: Any) -> Callable[..., torch.optim.Optimizer]:
    kind = getattr(torch.optim, value, None) if isinstance(value, str) else value
    if not callable(kind):
        raise ValueError(
            f"optimizer must be an optimizer class, or its name in torch.optim, got {value!r}"
        )
    return kind


def random(value: Any) -> np.random.Generator:
    """A generator of the fit's own: None draws fresh entropy, not NumPy's global state."""
    if isinstance(value, np.random.RandomState):
        return np.random.default_rng(value.randint(2**31))
    if value is None or isinstance(value, np.random.Generator):
        return np.random.default_rng(value)
    return np.random.default_rng(whole("random_state", value, 0, math.inf))
