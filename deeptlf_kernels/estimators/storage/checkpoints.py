"""A folder with one file for each network, replaced atomically after each of its epochs."""

import io
import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..ranks import Ranks
from . import model_file


class Checkpoints:
    """Only the first rank touches the folder, so machines need not share it.

    `run` describes the fit: its `seed`, which a resumed fit takes over, and what `insist` adds.
    """

    def __init__(self, folder: str | os.PathLike[str], seed: int, ranks: Ranks) -> None:
        self.folder, self.ranks = Path(folder), ranks
        ranks.lead(lambda: self.folder.mkdir(parents=True, exist_ok=True))
        self.earlier: dict[str, Any] | None = ranks.lead(lambda: self._open(0)[0])
        self.run: dict[str, Any] = {"seed": self.earlier["seed"] if self.earlier else seed}

    def insist(self, what: str, facts: dict[str, str]) -> None:
        """Record `facts`, and refuse a checkpoint that has others."""
        self.run[what] = facts
        before = self.earlier[what] if self.earlier else facts
        if changed := [name for name in before | facts if before.get(name) != facts.get(name)]:
            raise ValueError(
                f"the checkpoint in {self.folder} was made with other {what} "
                f"({', '.join(changed)}). Delete it, or choose another checkpoint_dir."
            )

    def read(self, index: int) -> dict[str, Any] | None:
        def read() -> Any:
            run, data = self._open(index)
            if run is None:
                return None
            if run != self.run:
                raise ValueError(f"{self._path(index)} belongs to another fit: delete it")
            try:
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                raise ValueError(f"{self._path(index)} cannot be read safely: {error}") from None

        return self.ranks.lead(read)

    def write(self, index: int, state: dict[str, Any]) -> None:
        def write() -> None:
            # An optimizer's state may nest in any way. The container adds a version and a checksum.
            buffer = io.BytesIO()
            torch.save(state, buffer)
            data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
            document = {"checkpoint": self.run, "network": index}
            model_file.write(self._path(index), document, {"state": data})

        self.ranks.lead(write)

    def _open(self, index: int) -> tuple[Any, bytes]:
        if not (path := self._path(index)).exists():
            return None, b""
        version, document, tensors = model_file.read(path)
        if "checkpoint" not in document:
            raise ValueError(f"{path} is not a checkpoint")
        if version < model_file.FORMAT_VERSION:
            raise ValueError(f"{path} was written by an earlier release: finish that fit with it")
        if document["network"] != index:
            raise ValueError(f"{path} is the checkpoint of network {document['network']}")
        return document["checkpoint"], tensors["state"].numpy().tobytes()

    def _path(self, index: int) -> Path:
        return self.folder / f"network-{index}.checkpoint"


def digest(first: int, *arrays: np.ndarray) -> int:
    """A hash of numbered rows. Chunks add up, modulo 2**64, to the same however they are cut."""
    columns = np.hstack([a.reshape(len(a), -1) for a in arrays], dtype=np.float64).T
    state = np.arange(first, first + columns.shape[1], dtype=np.uint64)
    for column in np.ascontiguousarray(columns).view(np.uint64):
        state = (state ^ (state >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15) + column
    return int(((state ^ (state >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)).sum())
