"""What a loss is balanced on: a model's margins, predicted once and then read in passes."""

import pickle
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..ranks import ALONE, Ranks

# Margins past this size go to a scratch file, since there is one for each row and class.
_MEMORY_BYTES = 2**25


class Margins:
    """This rank's scaled margins, each with its row's y and weight.

    `late` tells a search that makes many passes that it has no time for another.
    """

    def __init__(self, late: Callable[[], bool], ranks: Ranks = ALONE) -> None:
        self.late, self.ranks, self.n_runs = late, ranks, 0
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def add(self, margin: Tensor, y: Tensor, weight: Tensor) -> None:
        pickle.dump([part.float().numpy(force=True) for part in (margin, y, weight)], self._file)
        self.n_runs += 1

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        """Runs of rows in float64, as they were added."""
        self._file.seek(0)
        for _ in range(self.n_runs):
            yield tuple(torch.from_numpy(part).double() for part in pickle.load(self._file))

    def means(self, terms: Callable[[Tensor, Tensor], tuple[Tensor, ...]]) -> list[np.ndarray]:
        """The weighted mean, over the rows of all ranks, of each of `terms(margin, y)`."""
        own = sum(
            np.stack(np.broadcast_arrays(weight.sum(), *(weight.T @ t for t in terms(margin, y))))
            for margin, y, weight in self
        )
        weight, *sums = np.sum(np.broadcast_arrays(*self.ranks.gather(lambda: own)), axis=0)
        return [(each / weight)[0] for each in sums]
