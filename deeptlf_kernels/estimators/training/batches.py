"""Where the training loop gets its rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Batches are gathered this many rows at a time, since a small gather costs mostly its call.
_GATHER_ROWS = 16_384
# Rows run at once outside training, and the outputs for them. More would spill out of the cache.
_CHUNK_ROWS, _CHUNK_OUTPUTS = 4096, 2**18


def chunk_rows(n_outputs: int = 1) -> int:
    return min(_CHUNK_ROWS, max(_CHUNK_OUTPUTS // n_outputs, 1))


class Batch(NamedTuple):
    """Rows for a network. `weight` is `[B, 1]`, and so is `offset` unless one was given."""

    inputs: tuple[Tensor, ...]
    target: Tensor
    weight: Tensor
    offset: Tensor

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> Batch:
        *inputs, target, weight, offset = tensors
        return cls(tuple(inputs), target, weight, offset)

    @classmethod
    def join(cls, batches: Iterable[Batch]) -> Batch:
        return cls.of(map(torch.cat, zip(*(batch.tensors for batch in batches), strict=True)))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, self.target, self.weight, self.offset)

    def outcome_on_cpu(self) -> Batch:
        return Batch((), self.target.cpu(), self.weight.cpu(), self.offset.cpu())

    def take(self, rows: Tensor) -> Batch:
        return Batch.of(tensor.index_select(0, rows) for tensor in self.tensors)

    def split(self, sizes: int | list[int]) -> Iterator[Batch]:
        parts = (tensor.split(sizes) for tensor in self.tensors)
        return map(Batch.of, zip(*parts, strict=True))


class Batches(Protocol):
    """One pass is one epoch of `len` batches, each already on the network's device."""

    @property
    def mean_rows(self) -> float:
        """The rows of an average rank's average batch."""

    def __iter__(self) -> Iterator[Batch]: ...

    def __len__(self) -> int: ...


class DeviceBatches:
    """Batches of some `rows` of a table held on the device, shuffled if there is a generator."""

    def __init__(
        self, table: Batch, rows: Tensor, size: int, generator: torch.Generator | None = None
    ) -> None:
        self.table, self.rows, self.size, self.generator = table, rows, size, generator

    @property
    def mean_rows(self) -> float:
        return len(self.rows) / len(self)

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows
        if self.generator is not None:
            rows = rows[torch.randperm(len(rows), generator=self.generator, device=rows.device)]
        sizes, group = even_sizes(len(rows), len(self)), -(-_GATHER_ROWS // self.size)
        groups = [sizes[first : first + group] for first in range(0, len(sizes), group)]
        for block, part in zip(rows.split([sum(g) for g in groups]), groups, strict=True):
            yield from self.table.take(block).split(part)


def even_sizes(total: int, count: int) -> list[int]:
    """`count` sizes that add up to `total`. A last batch of a few rows would be a noisy step."""
    return [(i + 1) * total // count - i * total // count for i in range(count)]
