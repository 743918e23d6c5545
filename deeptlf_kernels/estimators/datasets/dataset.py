"""`fit_dataset`: the usual fit on a sample, with each network trained on the whole source."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..fitting.committee import fit_committee
from ..fitting.design import Design, TrainingSet, fit_design
from ..fitting.families import Family
from ..fitting.fitted import Fitted
from ..fitting.options import FitOptions
from ..fitting.splitting import Splitting
from ..fitting.task import Task
from ..ranks import Ranks
from ..storage import model_file
from ..storage.checkpoints import Checkpoints, digest
from ..tables.readers import matrix
from ..tables.targets import Outcome
from ..training.losses import OwnLoss
from ..training.spill import Spill
from .roles import Roles, draw
from .training import Streamed, spill_rows

if TYPE_CHECKING:
    from ..tables.parquet import ParquetSource

_SAMPLE_ROWS, _SAMPLE_CELLS = 200_000, 20_000_000


def default_sample_rows(roles: Roles) -> int:
    return min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // len(roles.columns), 2000))


@dataclass(frozen=True)
class Dataset:
    """A source and any `eval_set`, as `owner` reads them."""

    source: ParquetSource
    held: ParquetSource | None
    roles: Roles
    sample_rows: int
    classifies: bool
    categorical: Any
    owner: str
    ranks: Ranks

    def __post_init__(self) -> None:
        if len(set(self.ranks.gather(lambda: (self.source.n_rows, *self.roles.columns)))) > 1:
            raise ValueError("every rank must be given the same source: each takes its own share")

    def sample(self, source: ParquetSource, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        """The numbers of some rows, and their table."""
        roles, ranks = self.roles, self.ranks
        rows = draw(source, roles, self.sample_rows, self.classifies, self.categorical, rng, ranks)
        return rows, source.sample(roles.columns, rows, ranks)

    def read(self, design: Design, table: Any) -> tuple[Tensor, Outcome]:
        X, *given = self.roles.split(table)
        outcome = design.task.read(*given)
        return matrix(design.reader, X, self.owner, outcome), outcome

    def chunks(self, design: Design) -> Iterator[tuple[int, Tensor, Outcome]]:
        """This rank's rows, each run with the number of its first."""
        for first, table in self.source.chunks(self.roles.columns, self.ranks):
            with located(f"the rows of source from {first} on"):
                x, outcome = self.read(design, table)
            yield first, x, outcome


def fit(
    data: Dataset,
    sample: tuple[np.ndarray, Any],
    task: Task,
    families: Sequence[Family],
    options: FitOptions,
    rng: np.random.Generator,
    checkpoints: Checkpoints | None,
) -> tuple[Fitted, KeyboardInterrupt | None]:
    ranks, sampled = data.ranks, sample[0]
    X, y, weight, offset = data.roles.split(sample[1])
    with located("a sample of source"):
        outcome = task.read(y, weight, offset)
    design, x = fit_design(X, task, outcome, options, rng)
    design = _agreed(design, ranks)
    held = data.read(design, data.sample(data.held, rng)[1]) if data.held else None
    prepared = TrainingSet(design, x, outcome, held, Splitting(), options.clock)

    unit = outcome.weight[prepared.rows].mean()
    shuffling = np.random.default_rng([int(rng.integers(2**63)), ranks.rank])
    with tempfile.TemporaryFile() as file:
        spill = Spill(file, prepared.batch, shuffling)
        chunks, hashed = data.chunks(design), checkpoints is not None
        hashes = ranks.gather(lambda: spill_rows(spill, chunks, design, sampled, unit, hashed))
        if checkpoints:
            checkpoints.insist("data", _facts(design, options, held, sum(hashes)))
        n_rows = sum(ranks.gather(lambda: sum(spill.blocks)))
        # The ranks' exchanges must come in one order.
        options = options._replace(concurrent=options.concurrent and ranks.size == 1)
        train = Streamed(spill, n_rows, ranks, checkpoints)
        return fit_committee(
            prepared, families, options, rng, train, train.all_rows(prepared), ranks
        )


def _agreed(design: Design, ranks: Ranks) -> Design:
    """Sums may round differently on other machines, so the first rank's results hold."""
    own = {name: tensor.cpu() for name, tensor in design.normalizer.state_dict().items()}
    center, scale, normal = ranks.lead(lambda: (design.target.center, design.target.scale, own))
    design.normalizer.load_state_dict(normal)
    return replace(design, target=replace(design.target, center=center, scale=scale))


def _facts(
    design: Design, options: FitOptions, held: tuple[Tensor, Outcome] | None, rows_hash: int
) -> dict[str, str]:
    """What a checkpoint must have been made with."""
    facts = {
        "columns": json.dumps(design.reader.to_json()),
        "classes": repr(design.task.classes.tolist()),
        "rows": str(rows_hash % 2**64),
    }
    if held:
        facts["eval_set"] = str(digest(0, held[0].numpy(), *held[1]))
    if isinstance(own := design.target.loss, OwnLoss):
        # All lambdas have one name, so a function is known by what it makes of the sample.
        facts["loss"] = " ".join(f"{value:.4g}" for value in (own.unit, *design.target.center))
    if options.ensemble and options.ensemble.frozen:
        facts["estimator"] = model_file.checksum("", design.bits.forest.state())
    return {name: model_file.checksum(fact, {}) for name, fact in facts.items()}


@contextmanager
def located(where: str) -> Iterator[None]:
    """The checks count rows from the start of what they are given, so say what that was."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {where}: {error}") from None
