"""Parquet files, folders of them or a pyarrow dataset, read in chunks of bounded size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import limits
from ..arguments import is_paths
from ..ranks import ALONE, Ranks
from . import parquet_files
from .parquet_files import conform, ds, pa, pc, plain_type

CHUNK_CELLS = 2**20


class ParquetSource:
    """Rows are numbered through the whole source, and each rank reads one run of them."""

    def __init__(self, source: Any, name: str = "source") -> None:
        self.name = name
        self.dataset: Any = source
        self.files: list[parquet_files.File] | None
        if is_paths(source):
            self.files, schema = parquet_files.of_paths(source)
        elif isinstance(source, ds.Dataset):
            self.files, schema = parquet_files.of_dataset(source), source.schema
        elif isinstance(source, list | tuple) and not source:
            raise ValueError(f"{name} is an empty list of files")
        else:
            raise TypeError(
                f"{name} must be a Parquet file, a folder, a list of them or a pyarrow dataset, "
                f"got a {type(source).__name__}. For a table in memory, use fit."
            )
        counts = [source.count_rows()] if self.files is None else [f.n_rows for f in self.files]
        self.n_rows: int = sum(counts)
        self.types = {field.name: plain_type(field.type) for field in schema}
        if len(self.types) < len(schema):
            raise ValueError(f"{name} has two columns of the same name: {schema.names}")
        schemas = [schema, *(file.schema for file in self.files or ())]
        self.categories = set().union(*map(parquet_files.categories, schemas))
        self._extensions = [*map(parquet_files.extensions, schemas)]
        index = set().union(*map(parquet_files.indexes, schemas))
        self.columns = [column for column in self.types if column not in index]

    def require(self, columns: Sequence[str]) -> None:
        if absent := [column for column in columns if column not in self.types]:
            raise ValueError(f"{self.name} lacks the columns {absent}. It has {self.columns[:50]}")
        for file in self.files or ():
            if file.n_rows:
                _require_stored(columns, {*file.schema.names, *file.keys}, file.path)

    def chunks(self, columns: Sequence[str], ranks: Ranks = ALONE) -> Iterator[tuple[int, Any]]:
        """This rank's rows, as tables, each with the number of its first row."""
        for first, table in self._plain_chunks(columns, ranks):
            yield first, self._as_written(table)

    def _plain_chunks(self, columns: Sequence[str], ranks: Ranks) -> Iterator[tuple[int, Any]]:
        self.require(columns)
        schema = pa.schema({column: self.types[column] for column in columns})
        start, stop = (self.n_rows * r // ranks.size for r in (ranks.rank, ranks.rank + 1))
        size = min(max(CHUNK_CELLS // len(schema), 256), 2**16)
        waiting: list[Any] = []
        n_waiting = 0
        for first, batch in self._batches(schema, start, stop, size):
            if first >= stop and stop < self.n_rows:
                break
            low = max(start - first, 0)
            waiting.append(batch.slice(min(low, len(batch)), max(stop - first - low, 0)))
            n_waiting += len(waiting[-1])
            # Small files and row groups are joined, because each chunk has a fixed cost.
            if n_waiting >= size:
                yield start, pa.Table.from_batches(waiting)
                start, waiting, n_waiting = start + n_waiting, [], 0
        if n_waiting:
            yield start, pa.Table.from_batches(waiting)

    def tables(self, columns: Sequence[str]) -> Iterator[Any]:
        """All the rows, in at least one table."""
        yield from (table for _, table in self.chunks(columns))
        if not self.n_rows:
            schema = pa.schema({column: self.types[column] for column in columns})
            yield self._as_written(schema.empty_table())

    def sample(self, columns: Sequence[str], rows: np.ndarray, ranks: Ranks) -> Any:
        """The table of the sorted `rows`, on every rank."""

        def share() -> list[Any]:
            return [
                table.take(rows[within(rows, first, len(table))] - first)
                for first, table in self._plain_chunks(columns, ranks)
            ]

        table = pa.concat_tables([t for part in ranks.gather(share) for t in part])
        return self._as_written(table.combine_chunks())

    def _as_written(self, table: Any) -> Any:
        """With the types that reading leaves out: categories, periods, UUIDs and the like."""
        arrays = []
        for name, values in zip(table.column_names, table.columns, strict=True):
            kinds = {str(each[name]): each[name] for each in self._extensions if name in each}
            if len(kinds) > 1:
                raise ValueError(f"column {name!r} of {self.name} mixes the types {sorted(kinds)}")
            if kinds:
                values = parquet_files.extended(values, *kinds.values())
            elif name in self.categories:
                values = values.dictionary_encode()
            arrays.append(values)
        return pa.table(arrays, table.column_names)

    def holds_labels(self, column: str) -> bool:
        text_or_uuid = (pa.large_string(), pa.large_binary(), pa.binary(16))
        return self.types[column] in text_or_uuid or column in self.categories

    def survey(
        self, complete: Sequence[str], labelled: Sequence[str], rows: np.ndarray, ranks: Ranks
    ) -> dict[str, np.ndarray]:
        """For each `labelled` column, two more rows of each value that `rows` hardly show.

        A column with more values than there may be classes is left out. A gap in a column that
        must be `complete` is refused here, where its row is known.
        """

        def share() -> dict[str, list[Any]]:
            found: dict[str, list[Any]] = {column: [] for column in labelled}
            columns = list(dict.fromkeys([*complete, *labelled]))
            for first, table in self._plain_chunks(columns, ranks):
                for column in complete:
                    if (gap := _first_gap(table[column])) >= 0:
                        raise ValueError(
                            f"column {column!r} contains NaN, infinity or a missing value, in row "
                            f"{first + gap} of {self.name}. Drop or fill those rows."
                        )
                number = np.arange(first, first + len(table))
                drawn = np.zeros(len(table), np.int64)
                drawn[rows[within(rows, first, len(table))] - first] = 1
                for column in list(found):
                    tally = pa.table([_keys(table[column]), number, number, drawn], _TALLY)
                    found[column] = [_merge([*found[column], tally])]
                    if len(found[column][0]) > limits.MAX_CLASSES:
                        del found[column]
            return found

        shares, wanted = ranks.gather(share), {}
        for column in labelled:
            if all(column in found for found in shares):
                tally = _merge([part for found in shares for part in found[column]])
                if len(tally) <= limits.MAX_CLASSES:
                    rare = tally.filter(pc.less(tally["drawn"], 2))
                    wanted[column] = np.union1d(rare["first"], rare["last"]).astype(np.int64)
        return wanted

    def _batches(self, schema: Any, start: int, stop: int, size: int) -> Iterator[tuple[int, Any]]:
        """Numbered batches that cover at least the rows from `start` to `stop`."""
        if self.files is None:
            yield from self._scan(schema, size)
            return
        first, names = 0, schema.names
        for file in self.files:
            if file.n_rows and first < stop and first + file.n_rows > start:
                for at, batch in file.batches(names, start - first, stop - first, size):
                    yield first + at, conform(batch, schema, file.keys, file.path)
            first += file.n_rows

    def _scan(self, schema: Any, size: int) -> Iterator[tuple[int, Any]]:
        first, names = 0, schema.names
        options = {"batch_size": size, "batch_readahead": 0, "fragment_readahead": 0}
        for batch, part in self.dataset.scanner(columns=names, **options).scan_batches():
            path = getattr(part, "path", self.name)
            keys = ds.get_partition_keys(part.partition_expression)
            _require_stored(names, {*part.physical_schema.names, *keys}, path)
            if first + len(batch) > self.n_rows:
                break
            yield first, conform(batch, schema, {}, path)
            first += len(batch)
        else:
            if first == self.n_rows:
                return
        raise ValueError(f"{self.name} has changed since it was opened, with {self.n_rows:,} rows")


def _require_stored(wanted: Sequence[str], found: set[str], path: str) -> None:
    if absent := [name for name in wanted if name not in found]:
        raise ValueError(
            f"{path} lacks the columns {absent[:10]}. Write them to that file, as nulls if they "
            "are gaps there, or fit without them: fit_dataset takes columns=."
        )


def within(rows: np.ndarray, first: int, count: int) -> slice:
    """Which of the sorted `rows` lie in a chunk."""
    return slice(*np.searchsorted(rows, [first, first + count]))


def _first_gap(values: Any) -> int:
    if pa.types.is_floating(values.type):
        return pc.index(pc.is_finite(values.cast(pa.float64())).fill_null(False), False).as_py()
    return pc.index(values.is_null(), True).as_py()


def _keys(values: Any) -> Any:
    """Arrow cannot group by a struct, which is how it holds a pandas interval."""
    if not pa.types.is_struct(values.type):
        return values
    return pc.binary_join_element_wise(*(end.cast(pa.string()) for end in values.flatten()), " ")


_TALLY = ["value", "first", "last", "drawn"]


def _merge(tallies: Sequence[Any]) -> Any:
    groups = pa.concat_tables(tallies).group_by("value", use_threads=False)
    merged = groups.aggregate([("first", "min"), ("last", "max"), ("drawn", "sum")])
    return merged.select(["value", "first_min", "last_max", "drawn_sum"]).rename_columns(_TALLY)
