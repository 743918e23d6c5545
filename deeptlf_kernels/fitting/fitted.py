"""The result of a fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..networks.networks import Committee
from ..tables.readers import Reader
from .target import Target


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a prediction needs, whatever `set_params` does afterwards."""

    reader: Reader
    target: Target
    architectures: list[dict[str, Any]]
    module: Committee
    history: list[dict[str, Any]]
    classes: np.ndarray  # empty for a regressor
    row_shape: tuple[int, ...]  # of one row of y
