"""Parquet files, folders of them or a pyarrow dataset, read in chunks of bounded size."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..arguments import is_paths
from ..ranks import ALONE, Ranks
from . import parquet_files
from .parquet_files import conform, ds, pa, plain_type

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
        """This rank's rows, as tables of `types`, each with the number of its first row."""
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
        if n_waiting or not self.n_rows:
            yield start, pa.Table.from_batches(waiting, schema)

    def tables(self, columns: Sequence[str]) -> Iterator[Any]:
        """All the rows, in at least one table."""
        return (self.as_written(table) for _, table in self.chunks(columns))

    def sample(self, columns: Sequence[str], rows: np.ndarray, ranks: Ranks) -> Any:
        """The table of the sorted `rows`, on every rank."""

        def share() -> list[Any]:
            return [
                table.take(rows[within(rows, first, len(table))] - first)
                for first, table in self.chunks(columns, ranks)
            ]

        table = pa.concat_tables([t for part in ranks.gather(share) for t in part])
        return self.as_written(table.combine_chunks())

    def as_written(self, table: Any) -> Any:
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
        for batch, part in parquet_files.scan(self.dataset, names, size):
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
