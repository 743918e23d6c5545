"""What each column of a source is for, and which of its rows make the sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import limits
from ..arguments import listed
from ..ranks import Ranks
from ..tables.targets import as_array

if TYPE_CHECKING:
    from ..tables.parquet import ParquetSource


class Roles(NamedTuple):
    """The columns of a source, by what they are for."""

    features: list[str]
    target: str | list[str]
    weight: str | None
    offset: str | list[str] | None

    @property
    def outcome(self) -> list[str]:
        return list(dict.fromkeys(name for role in self[1:] for name in listed(role)))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.features + self.outcome))

    def split(self, table: Any) -> tuple[Any, ...]:
        """X, y, sample_weight and offset."""

        def pick(role: str | list[str] | None) -> np.ndarray | None:
            arrays = [as_array(table[name], name) for name in listed(role)]
            return np.stack(arrays, axis=1) if isinstance(role, list) else next(iter(arrays), None)

        return table.select(self.features), *map(pick, self[1:])


def assign_roles(
    data: ParquetSource,
    held: ParquetSource | None,
    columns: Any,
    target: Any,
    weight: Any,
    offset: Any,
) -> Roles:
    given = {"target": target, "sample_weight": weight, "offset": offset, "columns": columns}
    for name, value in given.items():
        names = listed(value) if isinstance(value, str | Sequence) or name == "columns" else [value]
        needed = name == "target" or value is not None
        if needed and not (names and all(isinstance(item, str) for item in names)):
            raise TypeError(f"{name} must name columns of source, got a {type(value).__name__}")
    outcome: list[Any] = [
        v if v is None or isinstance(v, str) else list(v) for v in (target, weight, offset)
    ]
    roles = Roles([], *outcome)
    taken = set(roles.outcome)
    others = [name for name in data.columns if name not in taken]
    roles = roles._replace(features=others if columns is None else listed(columns))
    for source in filter(None, (data, held)):
        if not source.n_rows:
            raise ValueError(f"{source.name} has no rows")
        source.require(roles.columns)
    if leaked := [name for name in listed(target) if name in roles.features]:
        raise ValueError(f"columns lists {leaked[0]!r}, which is the target")
    if not roles.features:
        raise ValueError("source has no columns to learn from")
    limits.check("source", len(roles.features), "columns", limits.MAX_COLUMNS)
    return roles


def draw(
    data: ParquetSource,
    roles: Roles,
    size: int,
    classifies: bool,
    categorical: Any,
    rng: np.random.Generator,
    ranks: Ranks,
) -> np.ndarray:
    """Sorted random rows, and a few more for the classes and labels that they miss."""
    rows = np.sort(rng.choice(data.n_rows, min(size, data.n_rows), replace=False))
    classes = listed(roles.target) if classifies else []
    declared = set(listed(categorical))
    labelled = [
        name
        for j, name in enumerate(roles.features)
        if data.holds_labels(name) or name in declared or j in declared
    ]
    rare = data.survey(roles.outcome, classes + labelled, rows, ranks)
    if any(name not in rare for name in classes):
        raise ValueError(
            f"column {classes[0]!r} has more than {limits.MAX_CLASSES:,} classes, which is the "
            "limit. If it holds quantities, use a regressor."
        )
    extra = np.concatenate([rows[:0], *rare.values()])[: size + 2 * limits.MAX_CLASSES]
    return np.union1d(rows, extra)
