"""Which rows of a source make the sample, on which all but the networks is fitted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arguments import listed
from ..limits import MAX_CLASSES
from ..ranks import Ranks
from ..tables.parquet import ParquetSource, within
from ..tables.parquet_files import pa, pc
from .roles import Roles

# For each value of a column: its first and last row, and how many of its rows were drawn.
_TALLY = ["value", "first", "last", "drawn"]


def draw(
    data: ParquetSource,
    roles: Roles,
    size: int,
    classifies: bool,
    categorical: Any,
    rng: np.random.Generator,
    ranks: Ranks,
) -> np.ndarray:
    """Sorted random rows, and two more for each class or label that they hardly show."""
    rows = np.sort(rng.choice(data.n_rows, min(size, data.n_rows), replace=False))
    classes, declared = listed(roles.target) if classifies else [], set(listed(categorical))
    labelled = classes + [
        name
        for j, name in enumerate(roles.features)
        if data.holds_labels(name) or name in declared or j in declared
    ]
    shares = ranks.gather(lambda: _survey(data, roles.outcome, labelled, rows, ranks))
    extra: list[int] = []
    for name in labelled:
        tally = _merge([share[name] for share in shares if name in share])
        if len(tally) <= MAX_CLASSES:
            rare = tally.filter(pc.less(tally["drawn"], 2))
            extra += np.union1d(rare["first"], rare["last"]).tolist()
        elif name in classes:
            raise ValueError(
                f"column {name!r} has more than {MAX_CLASSES:,} classes, which is the limit. If it "
                "holds quantities, use a regressor."
            )
    return np.union1d(rows, np.array(extra[: size + 2 * MAX_CLASSES], np.int64))


def _survey(
    data: ParquetSource, complete: list[str], labelled: list[str], rows: np.ndarray, ranks: Ranks
) -> dict[str, Any]:
    """This rank's tally of each `labelled` column, until it has more values than classes may.

    A gap in a column that must be `complete` is refused here, where its row is known.
    """
    tallies: dict[str, Any] = {}
    for first, table in data.chunks(list(dict.fromkeys(complete + labelled)), ranks):
        for name in complete:
            if (gap := _first_gap(table[name])) >= 0:
                raise ValueError(
                    f"column {name!r} contains NaN, infinity or a missing value, in row "
                    f"{first + gap} of {data.name}. Drop or fill those rows."
                )
        number = np.arange(first, first + len(table))
        drawn = np.isin(number, rows[within(rows, first, len(table))]).astype(np.int64)
        for name in dict.fromkeys(labelled):
            new = pa.table([_keys(table[name]), number, number, drawn], _TALLY)
            if len(old := tallies.get(name, new[:0])) <= MAX_CLASSES:
                tallies[name] = _merge([old, new])
    return tallies


def _first_gap(values: Any) -> int:
    if pa.types.is_floating(values.type):
        return pc.index(pc.is_finite(values).fill_null(False), False).as_py()
    return pc.index(values.is_null(), True).as_py()


def _keys(values: Any) -> Any:
    """Arrow cannot group by a struct, which is how it holds a pandas interval."""
    if not pa.types.is_struct(values.type):
        return values
    return pc.binary_join_element_wise(*(end.cast(pa.string()) for end in values.flatten()), " ")


def _merge(tallies: Sequence[Any]) -> Any:
    groups = pa.concat_tables(tallies).group_by("value", use_threads=False)
    merged = groups.aggregate([("first", "min"), ("last", "max"), ("drawn", "sum")])
    return merged.select(["value", "first_min", "last_max", "drawn_sum"]).rename_columns(_TALLY)
