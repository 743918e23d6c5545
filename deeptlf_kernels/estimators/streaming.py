"""The `fit_dataset` method."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from . import arguments, limits, saving, settings
from .datasets import dataset
from .datasets.roles import Roles, assign_roles
from .fitting.offsets import OffsetColumns
from .ranks import join
from .storage.checkpoints import Checkpoints
from .table_model import TableModel
from .training.clock import Clock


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
        from .tables.parquet import ParquetSource

        for name, instead in (("cv", "an eval_set"), ("time_limit", "max_epochs or a callback")):
            if getattr(self, name) is not None:
                raise ValueError(f"fit_dataset does not take {name}: use {instead}")
        rows = ParquetSource(source)
        held = None if eval_set is None else ParquetSource(eval_set, "eval_set")
        roles = assign_roles(rows, held, columns, target, sample_weight, offset)
        offset_columns = None
        if self.offset_column is not None:
            roles, offset_columns = _take_offset(self.offset_column, roles, rows.columns)
        size = dataset.default_sample_rows(roles) if sample_rows is None else sample_rows
        size = arguments.whole("sample_rows", size, 1, limits.MAX_ROWS // 4)
        options = self._options(rows.n_rows, settings.own_device(self.device), Clock())
        options = options.with_offset(roles.offset, offset_columns)
        ranks, owner = join(options.device), type(self).__name__
        data = dataset.Dataset(
            rows, held, roles, size, is_classifier(self), options.categorical_features, owner, ranks
        )

        seed = ranks.lead(lambda: int(settings.random(self.random_state).integers(2**63)))
        checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir, seed, ranks)
        if checkpoints:
            checkpoints.insist("settings", self._settings(data))
        rng = np.random.default_rng(checkpoints.run["seed"] if checkpoints else seed)
        sample = data.sample(rows, rng)
        _, y, weight, _ = roles.split(sample[1])
        with dataset.located("a sample of source"):
            task = self._task(y, weight)
        families = self._families(options, task)
        with options.conditions():
            fitted, interrupt = dataset.fit(data, sample, task, families, options, rng, checkpoints)
            return self._adopt(fitted, options.device, interrupt)

    def _settings(self, data: dataset.Dataset) -> dict[str, str]:
        values = saving.parameters(self, deep=True) | data.roles._asdict()
        values |= {"model": data.owner, "sample_rows": data.sample_rows}
        # These only say when to stop, so a resumed fit may go further than first planned.
        values |= dict.fromkeys(["max_epochs", "patience", "n_networks", "verbose", "callback"])
        return {name: json.dumps(value) for name, value in values.items()}


def _take_offset(given: Any, roles: Roles, present: list[str]) -> tuple[Roles, OffsetColumns]:
    """`offset_column` need not be among the `columns` that were asked for."""
    if roles.offset is not None:
        raise ValueError("offset_column and offset both give the offset: pass only one")
    unlisted = [c for c in arguments.listed(given) if c in present and c not in roles.columns]
    columns = OffsetColumns.among(given, roles.features + unlisted)
    own = columns.own_names
    features = [name for name in roles.features if name not in own]
    return roles._replace(features=features, offset=own if len(own) > 1 else own[0]), columns
