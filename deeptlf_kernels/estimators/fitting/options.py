"""An estimator's parameters, checked, as a fit takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ..arguments import listed
from ..training.clock import Clock
from ..training.loop import Recipe
from ..training.progress import Progress
from ..training.threads import Threads, conditions
from .ensembles import GivenEnsemble
from .offsets import OffsetColumns


class Metric(NamedTuple):
    """`eval_metric`."""

    name: str
    scorer: Callable[..., float]
    by_name: bool
    # Makes the estimator that the scorer is given: from a model, rows, their outputs and offsets.
    stand_in: Callable[..., Any]


class FitOptions(NamedTuple):
    owner: str  # the estimator's name, for errors
    recipe: Recipe
    n_folds: int
    validation_fraction: float
    embedding_size: int
    device: torch.device
    threads: Threads
    concurrent: bool  # whether members may train at the same time
    progress: Progress
    metric: Metric | None
    clock: Clock
    callback: Callable[[dict[str, Any]], bool] | None
    # As they were given, since only the table can check them.
    categorical_features: Any
    text_features: Any
    monotonic_cst: Any
    has_offset: bool = False
    offset_columns: OffsetColumns | None = None
    # The Hybrid's: whether families are weighted out of fold, or all count equally.
    blended: bool = False
    combinations: bool = False  # whether to look for crosses and arithmetic
    # DeepTLF's.
    ensemble: GivenEnsemble | None = None
    use_columns: bool = True

    def with_offset(self, offset: Any, columns: OffsetColumns | None) -> FitOptions:
        """For the offset as it was given, and an X from which its `columns` are dropped."""
        if columns is None:
            return self._replace(has_offset=offset is not None and not np.array_equal(offset, 0))

        def renumbered(name: str) -> list[Any]:
            return [columns.renumbered(name, column) for column in listed(getattr(self, name))]

        return self._replace(
            has_offset=True,
            offset_columns=columns,
            categorical_features=renumbered("categorical_features"),
            text_features=None if self.text_features is None else renumbered("text_features"),
            monotonic_cst=columns.signs(self.monotonic_cst),
        )

    @contextmanager
    def conditions(self) -> Iterator[None]:
        with conditions(self.threads.each(1), self.device), self.progress.showing():
            yield
