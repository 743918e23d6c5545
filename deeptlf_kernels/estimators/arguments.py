"""Checks of single settings, whether they come from a user or from a saved model."""

import math
import os
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from .limits import MAX_SIZE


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


def listed(names: Any) -> list[Any]:
    """No column, one column or several, as a list."""
    if isinstance(names, str | Integral):
        return [names]
    return [] if names is None else list(names)


def is_paths(X: Any) -> bool:
    paths = X if isinstance(X, list | tuple) and X else [X]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def flag(name: str, value: Any) -> bool:
    return bool(choice(name, value, (True, False)))
