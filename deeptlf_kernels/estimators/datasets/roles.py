"""What each column of a source is for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import limits
from ..arguments import listed
from ..fitting.design import Design
from ..fitting.offsets import OffsetColumns
from ..tables.parquet import ParquetSource
from ..tables.readers import matrix
from ..tables.targets import Outcome, as_array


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

    def read(self, design: Design, table: Any, owner: str) -> tuple[Tensor, Outcome]:
        X, *given = self.split(table)
        outcome = design.task.read(*given)
        return matrix(design.reader, X, owner, outcome), outcome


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


def with_offset_column(roles: Roles, given: Any, present: list[str]) -> tuple[Roles, OffsetColumns]:
    """`offset_column` need not be among the `columns` that were asked for."""
    if roles.offset is not None:
        raise ValueError("offset_column and offset both give the offset: pass only one")
    unlisted = [c for c in listed(given) if c in present and c not in roles.columns]
    columns = OffsetColumns.among(given, roles.features + unlisted)
    own = columns.own_names
    features = [name for name in roles.features if name not in own]
    return roles._replace(features=features, offset=own if len(own) > 1 else own[0]), columns
