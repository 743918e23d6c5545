"""Shuffled batches of more rows than memory holds.

Rows are written once to a scratch file, in blocks that are each shuffled. An epoch reads buckets,
each a slice of every block, so every bucket is a fair sample however the source was sorted.
"""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch

from .batches import Batch, even_sizes

# The size of a block, and of a bucket. A few of each are in memory at once.
BLOCK_BYTES = 2**25


class Spill:
    """Rows in `file`, each with a whole number, its tag, by which an epoch can leave it out."""

    def __init__(self, file: IO[bytes], like: Batch, rng: np.random.Generator) -> None:
        self.file, self.rng = file, rng
        fields = [t[:0].numpy(force=True) for t in like.tensors]
        layout = [(f"field{i}", a.dtype, a.shape[1:]) for i, a in enumerate(fields)]
        self.names = [name for name, *_ in layout]
        self.record = np.dtype([*layout, ("tag", np.int32)])
        self.block_rows = max(BLOCK_BYTES // self.record.itemsize, 1)
        self.blocks: list[int] = []
        self._waiting = np.empty(0, (np.void, self.record.itemsize))

    def add(self, batch: Batch, tags: np.ndarray, kept: np.ndarray) -> None:
        records = np.empty(len(tags), self.record)
        records["tag"] = tags
        for name, tensor in zip(self.names, batch.tensors, strict=True):
            records[name] = tensor.numpy(force=True)
        self._waiting = np.concatenate([self._waiting, records.view(self._waiting.dtype)[kept]])
        # Blocks of one size, so that the model does not depend on how the source was cut up.
        while len(self._waiting) >= self.block_rows:
            self.flush()

    def flush(self) -> None:
        block, self._waiting = np.split(self._waiting, [self.block_rows])
        if not len(block):
            return
        try:
            self.file.write(block.take(self.rng.permutation(len(block))).view(np.uint8).data)
            self.file.flush()
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: the shuffled rows are kept in {tempfile.gettempdir()}. Set "
                "TMPDIR to a folder with more room",
            ) from error
        self.blocks.append(len(block))

    def read(self, start: int, stop: int, parts: int, skip: np.ndarray, seed: int) -> Batch:
        """Parts `start` to `stop`, out of `parts`, of every block, shuffled together."""
        size, first, data = self.record.itemsize, 0, bytearray()
        for n in self.blocks:
            low, high = first + n * start // parts, first + n * stop // parts
            data += os.pread(self.file.fileno(), (high - low) * size, low * size)
            first += n
        records = np.frombuffer(data, self.record)
        order = np.random.default_rng(seed).permutation(np.flatnonzero(~skip[records["tag"]]))
        records = records.take(order)
        return Batch.of(_tensor(records[name]) for name in self.names)


@dataclass(frozen=True)
class SpillBatches:
    """`count` batches that cover a spill, whatever it holds, so that ranks stay in step.

    `skip` says for each tag whether to leave its rows out.
    """

    spill: Spill
    skip: np.ndarray
    count: int
    mean_rows: float
    generator: torch.Generator

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        device = self.generator.device
        rng = np.random.default_rng(self.generator.initial_seed())
        n_buckets = np.clip(-(-sum(self.spill.blocks) // self.spill.block_rows), 1, self.count)
        steps = even_sizes(self.count, int(n_buckets))
        ends = np.cumsum(steps).tolist()
        order = rng.permutation(n_buckets).tolist()

        def read(k: int) -> Batch:
            seed = int(rng.integers(2**63))
            return self.spill.read(ends[k] - steps[k], ends[k], self.count, self.skip, seed)

        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, order[0])
            for k, following in zip(order, [*order[1:], None], strict=True):
                bucket = Batch.of(tensor.to(device) for tensor in ahead.result().tensors)
                if following is not None:
                    ahead = reader.submit(read, following)
                yield from bucket.split(even_sizes(len(bucket.target), steps[k]))


def _tensor(field: np.ndarray) -> torch.Tensor:
    # NumPy keeps a record's odd strides on an empty field, and PyTorch refuses them.
    packed = np.empty(field.shape, field.dtype)
    packed[...] = field
    return torch.from_numpy(packed)
