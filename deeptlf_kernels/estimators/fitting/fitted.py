"""The result of a fit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..networks.committee import Architecture, Committee
from ..serving.predictor import Predictor
from ..tables.readers import Reader
from ..tables.targets import read_numbers, read_offset
from ..training.batches import chunk_rows
from ..training.target import Target


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a prediction needs, whatever `set_params` does afterwards."""

    reader: Reader
    target: Target
    architectures: list[Architecture]
    predictor: Predictor
    history: list[dict[str, Any]]
    classes: np.ndarray  # empty for a regressor
    row_shape: tuple[int, ...]  # of one row of y

    @property
    def module(self) -> Committee:
        return self.predictor.lend()

    def place(self, device: torch.device) -> None:
        """Ready the module for prediction."""
        self.predictor.place(device)

    def margins(self, tables: Iterable[Tensor], offset: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """For each run of rows, the margin and the module's output, in float64 on the CPU."""
        size, width = chunk_rows(self.target.n_outputs), len(self.target.center)
        runs = (
            x for table in tables for x in (table.split(size) if len(table) > size else [table])
        )
        if offset is None:
            yield from (
                (self.target.margin(output), output) for output in map(self.predictor, runs)
            )
            return
        offset, n_rows = read_numbers("offset", offset), 0
        for x in runs:
            part, n_rows = offset[n_rows : n_rows + len(x)], n_rows + len(x)
            if part.shape in ((len(x),), (len(x), width)):
                output, part = self.predictor(x), part if part.ndim == 2 else part[:, None]
                yield self.target.margin(output) + torch.from_numpy(part.copy()), output
        # Only now, since a source on disk gives its number of rows last.
        read_offset("offset", offset, n_rows, width, self.target.loss.link)
