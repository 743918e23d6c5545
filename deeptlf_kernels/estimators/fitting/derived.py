"""The further columns that a fit makes of a table's own: from text, numbers and labels."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from deeptlf_runtime.reading.columns import Column
from deeptlf_runtime.reading.table import read_table

from ..tables.combined import MEASURED, Combined, Cross, Pair, keys_of
from ..tables.readers import Reader
from ..tables.schema import Schema
from ..tables.targets import Outcome
from ..tables.words import Words
from ..training.batches import Batch
from ..training.target import Target
from .cross_fitting import (
    GROUPS,
    MAX_OUTPUTS,
    Evidence,
    Learned,
    Learner,
    residuals,
    ridge,
    statistics,
)
from .options import FitOptions
from .search import Search

# Of many classes or targets, only so many get a score from a text.
_MOST_SCORES = 32
_MOST_TOPICS, _ROWS_A_TOPIC, _TOPIC_ROWS = 16, 200, 20_000
# Of a cross's combinations, only the commonest so many are kept.
_MOST_KEYS = 2**17
# Of a `time_limit`, the search for combinations must end within this share.
_SEARCH_SHARE = 0.2


def derive(
    schema: Schema,
    X: Any,
    x: Tensor,
    outcome: Outcome,
    target: Target,
    blocks: np.ndarray | None,
    constrained: Container[int],
    options: FitOptions,
) -> tuple[Schema, Tensor, Learned | None]:
    """The schema and the fit's matrix `x`, both with the further columns."""

    def holding(*kinds: str) -> list[int]:
        return [j for j, c in enumerate(schema.columns) if c.kind in kinds and j not in constrained]

    if not (holding("text") or options.combinations):
        return schema, x, None
    y, weight, offset = map(torch.from_numpy, target.scaled(outcome))
    rows, objective = Batch((x,), y, weight[:, None], offset), target.objective(x.device)
    rng = np.random.default_rng(0)
    groups = (rng.permutation(len(x)) if blocks is None else blocks) % GROUPS
    evidence = Evidence(
        residuals(rows, objective, most=_MOST_SCORES).numpy(), weight.double().numpy(), groups
    )
    made, clock = _Derivation(schema, x.numpy(), evidence), options.clock
    for j in holding("text"):
        made.add_words(j, read_table(X).column(j))
    if options.combinations:

        def late() -> bool:
            return clock.used > _SEARCH_SHARE * clock.limit

        rows = rows._replace(inputs=(torch.from_numpy(made.x),))
        search = Search(rows, evidence, made.schema.n_labels, objective, late, rng)
        if any(found := search.run(holding(*MEASURED), holding("category"))):
            made.combine(*found)
    return made.schema, torch.from_numpy(made.x), made.learned if made.learned.columns else None


def learned_columns(reader: Reader, target: Target) -> list[int]:
    """The places in a fitted model's matrix of those that were learned from y."""
    if not isinstance(reader, Schema):
        return []
    end, found = len(reader.columns) + len(reader.calendar), list[int]()
    for words in reader.words:
        end += words.directions.shape[1]
        found += range(end - min(target.n_outputs, MAX_OUTPUTS), end)
    end += len(reader.combined.pairs) if reader.combined else 0
    return [*found, *range(end, len(reader.sources))]


class _Derivation:
    """A schema and the fit's matrix, which grow together."""

    def __init__(self, schema: Schema, x: np.ndarray, evidence: Evidence) -> None:
        self.schema, self.x, self.learned = schema, x, Learned(evidence, [], [])

    def add_words(self, position: int, column: Column) -> None:
        """Its main topics, and then what its words foretell."""
        words = Words.fit(position, column)
        if not words.terms:
            return
        terms = words.weighed(column)
        sample = terms[:: len(self.x) // _TOPIC_ROWS + 1]
        count = min(_MOST_TOPICS, len(self.x) // _ROWS_A_TOPIC + 1, *sample.shape)
        topics = randomized_svd(sample, count, n_iter=3, random_state=0)[2].T
        self._append([terms @ topics])
        directions = np.hstack([topics, self._learn(partial(ridge, terms))])
        words = replace(words, directions=directions)
        self.schema = replace(self.schema, words=(*self.schema.words, words))

    def combine(self, pairs: Sequence[Pair], crosses: Sequence[Cross]) -> None:
        kept = []
        for column in keys_of(self.x, crosses).T:
            keys, counts = np.unique(column, return_counts=True)
            kept.append(keys[np.argsort(-counts, kind="stable")[:_MOST_KEYS]])
        keys = np.sort(np.concatenate([*kept, [np.inf]]))
        combined = Combined(tuple(pairs), (), keys, np.zeros((len(keys), 0), np.float32))
        self._append(combined.columns(self.x))
        if crosses:
            combined = replace(combined, crosses=tuple(crosses))
            table = self._learn(partial(statistics, combined.places(self.x), len(keys)))
            combined = replace(combined, table=table)
        self.schema = replace(self.schema, combined=combined)

    def _append(self, columns: Sequence[np.ndarray]) -> None:
        self.x = np.hstack([self.x, *columns])

    def _learn(self, learner: Learner) -> np.ndarray:
        evidence, columns, learners = self.learned
        stored, values = learner(evidence)
        places = range(self.x.shape[1], self.x.shape[1] + values.shape[1])
        self.learned = Learned(evidence, [*columns, *places], [*learners, learner])
        self._append([values])
        return stored
