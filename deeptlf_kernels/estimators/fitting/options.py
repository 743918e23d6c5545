"""An estimator's parameters, checked, as a fit takes them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from ..training.clock import Clock
from ..training.loop import Recipe
from ..training.threads import Threads, conditions
from .ensembles import GivenEnsemble


class FitOptions(NamedTuple):
    owner: str  # the estimator's name, for errors
    recipe: Recipe
    n_folds: int
    validation_fraction: float
    embedding_size: int
    device: torch.device
    threads: Threads
    concurrent: bool  # whether members may train at the same time
    verbose: bool
    clock: Clock
    callback: Callable[[dict[str, Any]], bool] | None
    # As they were given, since only the table can check them.
    categorical_features: Any
    monotonic_cst: Any
    # The Hybrid's: whether families are weighted out of fold, or all count equally.
    blended: bool = False
    # DeepTLF's.
    ensemble: GivenEnsemble | None = None
    use_columns: bool = True

    def conditions(self) -> AbstractContextManager[None]:
        return conditions(self.threads.each(1), self.device)
