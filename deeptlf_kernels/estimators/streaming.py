"""The `fit_dataset` method."""

import json
import os
import tempfile
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from . import arguments, limits, saving, settings
from .fitting.committee import fit_committee
from .fitting.design import TrainingSet, fit_design
from .fitting.review import for_whole_source
from .fitting.splitting import Splitting
from .ranks import join
from .storage.checkpoints import Checkpoints
from .table_model import TableModel
from .training.clock import Clock
from .training.spill import Spill

_SAMPLE_ROWS, _SAMPLE_CELLS = 200_000, 20_000_000


class StreamingModel(TableModel):
    """A family whose members are all trained by gradient descent, so that they can stream."""

    def fit_dataset(
        self,
        source: Any,
        target: str | Sequence[str],
        *,
        columns: Sequence[str] | None = None,
        sample_weight: str | None = None,
        offset: str | Sequence[str] | None = None,
        eval_set: Any = None,
        sample_rows: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Fit to Parquet in bounded memory. Under `torchrun`, the processes share the work.

        Parameters
        ----------
        source : a Parquet file, a folder of them, a list of either, or a pyarrow dataset
        target : str or list of str
            The column of y; several for several targets, or for labels of 0 and 1.
        columns : list of str, optional
            The features. By default, all the columns that have no other role.
        sample_weight, offset : str, optional
            Their columns. `offset` may list one for each output. Predictions must then be passed an
            offset; with `offset_column` in its place, they read it from their own rows.
        eval_set : a second source, optional
            Up to `sample_rows` of its rows stop training, in place of a split.
        sample_rows : int, optional
            The random rows on which trees and column statistics are fitted. By default 200,000,
            and fewer beyond 100 columns.
        checkpoint_dir : path, optional
            A folder that is written after each epoch, so that the same call resumes a killed run.
        """
        from .datasets import training  # these need pyarrow
        from .datasets.roles import assign_roles, with_offset_column
        from .datasets.sample import draw
        from .tables.parquet import ParquetSource

        for name, instead in (("cv", "an eval_set"), ("time_limit", "max_epochs or a callback")):
            if getattr(self, name) is not None:
                raise ValueError(f"fit_dataset does not take {name}: use {instead}")
        rows = ParquetSource(source)
        held = None if eval_set is None else ParquetSource(eval_set, "eval_set")
        roles = assign_roles(rows, held, columns, target, sample_weight, offset)
        offset_columns = None
        if self.offset_column is not None:
            roles, offset_columns = with_offset_column(roles, self.offset_column, rows.columns)
        if sample_rows is None:
            sample_rows = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // len(roles.columns), 2000))
        size = arguments.whole("sample_rows", sample_rows, 1, limits.MAX_ROWS // 4)
        options = self._options(rows.n_rows, settings.own_device(self.device), Clock())
        options, ranks = options.with_offset(roles.offset, offset_columns), join(options.device)
        options.progress.shown &= ranks.rank == 0
        if len(set(ranks.gather(lambda: (rows.n_rows, *roles.columns)))) > 1:
            raise ValueError("every rank must be given the same source: each takes its own share")

        seed = ranks.lead(lambda: int(settings.random(self.random_state).integers(2**63)))
        checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir, seed, ranks)
        if checkpoints:
            checkpoints.insist("settings", self._settings(sample_rows=size, **roles._asdict()))
        rng = np.random.default_rng(checkpoints.run["seed"] if checkpoints else seed)

        def sample(of: ParquetSource) -> tuple[np.ndarray, Any]:
            labelled = options.categorical_features
            drawn = draw(of, roles, size, is_classifier(self), labelled, rng, ranks)
            return drawn, of.sample(roles.columns, drawn, ranks)

        sampled, table = sample(rows)
        X, y, weight, offsets = roles.split(table)
        with training.located("a sample of source"):
            task = self._task(y, weight)
            outcome = task.read(y, weight, offsets)
        families = self._families(options, task)
        # The ranks' exchanges must come in one order.
        options = options._replace(concurrent=options.concurrent and ranks.size == 1)
        with options.conditions(), tempfile.TemporaryFile() as file:
            design, x = fit_design(X, task, outcome, options, rng)
            design = training.agreed(design, ranks)
            others = [sample(held)[1]] if held else []
            known = roles.read(design, others[0], options.owner) if held else None
            data = TrainingSet(
                design, x, outcome, known, Splitting(), options.clock, [table, *others]
            )
            shuffling = np.random.default_rng([int(rng.integers(2**63)), ranks.rank])
            train = training.Streamed(Spill(file, data.batch, shuffling), ranks, checkpoints)
            train.fill(rows, roles, sampled, design, (x, outcome), options.owner)
            if checkpoints:
                facts = training.facts(design, options, known and (others[0], *known), train.digest)
                checkpoints.insist("data", facts)
            every = train.all_rows(data)
            fitted, interrupt = fit_committee(data, families, options, rng, train, every, ranks)
            fitted = for_whole_source(fitted, sampled, rows.n_rows)
            return self._adopt(fitted, options.device, interrupt)

    def _settings(self, **given: Any) -> dict[str, str]:
        values = saving.parameters(self, deep=True) | given | {"model": type(self).__name__}
        if self.eval_metric is not None:
            values["eval_metric"] = settings.name_of_metric(self.eval_metric)
        # These only say when to stop, so a resumed fit may go further than first planned.
        values |= dict.fromkeys(["max_epochs", "patience", "n_networks", "verbose", "callback"])
        return {name: json.dumps(value) for name, value in values.items()}
