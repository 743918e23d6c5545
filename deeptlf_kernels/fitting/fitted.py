"""The result of a fit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..networks.committee import Architecture, Committee
from ..tables.readers import Reader
from ..tables.targets import read_offset
from ..training.batches import chunk_rows
from ..training.threads import full_precision
from .target import Target


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a prediction needs, whatever `set_params` does afterwards."""

    reader: Reader
    target: Target
    architectures: list[Architecture]
    module: Committee
    history: list[dict[str, Any]]
    classes: np.ndarray  # empty for a regressor
    row_shape: tuple[int, ...]  # of one row of y

    def place(self, device: torch.device) -> None:
        """Ready the module for prediction."""
        # In float32 a row's last digits would depend on how the products tile its batch.
        self.module.to(device, torch.float64 if device.type == "cpu" else torch.float32).eval()

    def margins(self, tables: Iterable[Tensor], offset: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """For each run of rows, the margin and the module's output, in float64 on the CPU."""
        size = chunk_rows(self.target.n_outputs)
        outputs = (self._output(x) for table in tables for x in table.split(size))
        if offset is None:
            yield from ((self.target.margin(output), output) for output in outputs)
            return
        # An offset is checked against the number of rows, which a source on disk gives last.
        output, width = torch.cat(list(outputs)), len(self.target.center)
        offset = read_offset("offset", offset, len(output), width, self.target.loss)
        yield self.target.margin(output) + torch.from_numpy(offset.copy()), output

    def _output(self, x: Tensor) -> Tensor:
        device = self.module.weights.device
        with torch.no_grad(), full_precision(device):
            return self.module(x.to(device)).cpu().double()
