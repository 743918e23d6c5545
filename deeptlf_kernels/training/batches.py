"""Where the training loop gets its rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Rows for a network. `target` and `offset` are two-dimensional, and `weight` is `[B, 1]`."""

    inputs: tuple[Tensor, ...]
    target: Tensor
    weight: Tensor
    offset: Tensor

    def take(self, rows: Tensor) -> Batch:
        inputs = tuple(tensor.index_select(0, rows) for tensor in self.inputs)
        return Batch(inputs, *(tensor.index_select(0, rows) for tensor in self[1:]))


class Batches(Protocol):
    """One pass is one epoch, of about `len` batches, each already on the network's device."""

    def __iter__(self) -> Iterator[Batch]: ...

    def __len__(self) -> int: ...


class DeviceBatches:
    """Batches of some `rows` of a table held on the device, shuffled if there is a generator."""

    def __init__(
        self, table: Batch, rows: Tensor, size: int, generator: torch.Generator | None = None
    ) -> None:
        self.table, self.rows, self.size, self.generator = table, rows, size, generator

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows
        if self.generator is not None:
            rows = rows[torch.randperm(len(rows), generator=self.generator, device=rows.device)]
        # Even sizes: a last batch of a few rows would make one very noisy step.
        return map(self.table.take, rows.tensor_split(len(self)))
