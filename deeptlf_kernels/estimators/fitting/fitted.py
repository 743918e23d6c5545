"""The result of a fit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ... import _C
from ..networks.committee import Architecture, Committee, MarginModule, Rescale
from ..serving import predictor
from ..tables.readers import Reader
from ..tables.targets import read_numbers, read_offset
from ..training.batches import chunk_rows
from ..training.target import Target
from .offsets import OffsetColumns


class Review(NamedTuple):
    """What a fit found on its validation rows. Columns are the reader's."""

    metric: str
    score: float | None
    families: dict[str, tuple[int, float]]  # the folds that each was trained on, and its own score
    importances: list[float]
    constant: list[int]  # the columns that had one value


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a prediction needs, whatever `set_params` does afterwards.

    Predictions come from `committee`, which nobody else holds. While there is none they come from
    `lent`, the module that the user was given as `module_` and may change at any time.
    """

    reader: Reader
    target: Target
    architectures: list[Architecture]
    committee: Committee | None
    history: list[dict[str, Any]]
    classes: np.ndarray  # empty for a regressor
    row_shape: tuple[int, ...]  # of one row of y
    offset_columns: OffsetColumns | None = None
    lent: Module | None = None
    # A fit that was interrupted, or made by version 0.1, has neither.
    review: Review | None = None
    oof: np.ndarray | None = None

    @property
    def module(self) -> Any:
        """Whichever of the two predicts, for a look that changes nothing."""
        return self.lent if self.committee is None else self.committee

    @property
    def family_weights(self) -> dict[str, float]:
        total: dict[str, float] = {}
        shares = self.module.weights.tolist() if isinstance(self.module, Committee) else []
        for architecture, share in zip(self.architectures, shares, strict=False):
            total[architecture.family] = total.get(architecture.family, 0) + share
        return total

    @property
    def importances(self) -> np.ndarray:
        """For each of X's columns, with those of the offset."""
        if self.review is None:
            raise AttributeError(
                "feature_importances_ comes from a whole fit, and this model's was interrupted or "
                "made by version 0.1: fit it again, or use sklearn's permutation_importance"
            )
        offsets = sorted({*self.offset_columns.positions}) if self.offset_columns else []
        return np.insert(self.review.importances, [j - k for k, j in enumerate(offsets)], 0)

    def lend(self) -> Fitted:
        lent = self.on_link_scale(self.module) if self.lent is None else self.lent
        return replace(self, committee=None, lent=lent)

    def on_link_scale(self, committee: Committee) -> MarginModule:
        return MarginModule(committee, Rescale(*self.target.rescaling))

    def taken_back(self) -> Fitted:
        """With a copy of `lent` as its committee, unless more than its weights has changed."""
        if self.committee is not None:
            return self
        rescale, n_outputs = Rescale(*self.target.rescaling), self.target.n_outputs
        with predictor.fork_safe():
            twin = Committee.twin_of(self.module, self.architectures, n_outputs, rescale)
            return replace(self, committee=twin and twin.place(predictor.device_of(self.module)))

    def place(self, device: torch.device) -> None:
        if self.committee is not None:
            with predictor.one_thread():
                self.committee.place(device)

    @cached_property
    def program(self) -> _C.Program | None:
        if self.committee is None:
            return None
        sizes = len(self.reader.n_labels), self.target.n_outputs
        return predictor.program_of(self.committee, *sizes, self.target.unit)

    def outputs(self, x: Tensor) -> np.ndarray:
        """The committee's, in float64."""
        if self.program:
            return self.program(x.numpy())
        found = predictor.run(self.module, x)
        if self.committee is not None:
            return found
        shift, factor = self.target.rescaling
        if found.shape != (expected := (len(x), len(shift))):
            raise ValueError(f"module_ must return {list(expected)}, but gave {list(found.shape)}")
        return (found - shift) / factor

    def margins(
        self, tables: Iterable[Tensor], offset: Any
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each run of rows, the margin and the `outputs`."""
        size, width = chunk_rows(self.target.n_outputs), len(self.target.center)
        runs = (
            x for table in tables for x in (table.split(size) if len(table) > size else [table])
        )
        if np.ndim(offset) == 0:
            shift = 0 if offset is None else read_numbers("offset", [offset])[0]
            yield from ((self.target.margin(out) + shift, out) for out in map(self.outputs, runs))
            return
        offset, n_rows = read_numbers("offset", offset), 0
        for x in runs:
            part, n_rows = offset[n_rows : n_rows + len(x)], n_rows + len(x)
            if part.shape in ((len(x),), (len(x), width)):
                output, part = self.outputs(x), part if part.ndim == 2 else part[:, None]
                yield self.target.margin(output) + part, output
        # Only now, since a source on disk gives its number of rows last.
        read_offset("offset", offset, n_rows, width, self.target.loss.link)
