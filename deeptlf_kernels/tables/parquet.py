"""A Parquet file, a folder of them or a pyarrow dataset, read in chunks of bounded size."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .. import limits
from ..training.ranks import ALONE, Ranks

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq
except ImportError as error:
    raise ImportError("reading Parquet needs the parquet extra: pip install pyarrow") from error

CHUNK_CELLS = 2**20


class Source:
    """Rows are numbered through the whole source, and each rank reads one run of them."""

    def __init__(self, source: Any, name: str = "source") -> None:
        self.name = name
        if isinstance(source, str | os.PathLike):
            source = _open(os.fsdecode(source))
        if not isinstance(source, ds.Dataset):
            raise TypeError(
                f"{name} must be a Parquet file, a folder or a pyarrow dataset, got a "
                f"{type(source).__name__}. For a table in memory, use fit."
            )
        self.dataset, self.n_rows = source, source.count_rows()
        self.types = {field.name: _plain(field.type) for field in source.schema}
        if len(self.types) < len(source.schema):
            raise ValueError(f"{name} has two columns of the same name: {source.schema.names}")
        # pandas stores a frame's index as columns, which `read_parquet` would not show.
        index = (source.schema.pandas_metadata or {}).get("index_columns", [])
        self.columns = [column for column in self.types if column not in index]

    def require(self, columns: Sequence[str]) -> None:
        if absent := [column for column in columns if column not in self.types]:
            raise ValueError(f"{self.name} lacks the columns {absent}. It has {self.columns[:50]}")

    def chunks(self, columns: Sequence[str], ranks: Ranks = ALONE) -> Iterator[tuple[int, Any]]:
        """This rank's rows, as tables, each with the number of its first row."""
        self.require(columns)
        schema = pa.schema({column: self.types[column] for column in columns})
        start, stop = (self.n_rows * r // ranks.size for r in (ranks.rank, ranks.rank + 1))
        size = min(max(CHUNK_CELLS // len(schema), 256), 2**16)
        waiting: list[Any] = []
        n_waiting = 0
        for first, batch in self._batches(schema, start, stop, size):
            if first >= stop:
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
            yield self.dataset.head(0, columns=list(columns))

    def sample(self, columns: Sequence[str], rows: np.ndarray, ranks: Ranks) -> Any:
        """The table of the sorted `rows`, on every rank."""

        def share() -> list[Any]:
            return [
                table.take(rows[within(rows, first, len(table))] - first)
                for first, table in self.chunks(columns, ranks)
            ]

        return pa.concat_tables([t for part in ranks.gather(share) for t in part]).combine_chunks()

    def holds_labels(self, column: str) -> bool:
        return pa.types.is_large_string(self.types[column]) or pa.types.is_dictionary(
            self.types[column]
        )

    def survey(
        self, complete: Sequence[str], labelled: Sequence[str], rows: np.ndarray, ranks: Ranks
    ) -> dict[str, np.ndarray]:
        """For each `labelled` column, two more rows of each value that `rows` hardly show.

        A column with more values than there may be classes is left out. A gap in a column that
        must be `complete` is refused here, where its row is known.
        """

        def share() -> dict[str, list[Any]]:
            found: dict[str, list[Any]] = {column: [] for column in labelled}
            for first, table in self.chunks(list(dict.fromkeys([*complete, *labelled])), ranks):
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
                    values = table[column]
                    if pa.types.is_dictionary(values.type):
                        values = values.cast(values.type.value_type)
                    tally = pa.table([values, number, number, drawn], _TALLY)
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
        first = 0
        try:
            fragments = list(self.dataset.get_fragments())
        except ValueError:  # a filtered dataset hides its files
            fragments = []
        if not fragments or not all(isinstance(f, ds.ParquetFileFragment) for f in fragments):
            options = {"batch_size": size, "batch_readahead": 0, "fragment_readahead": 0}
            for batch in self.dataset.to_batches(columns=schema.names, **options):
                yield first, batch.cast(schema)
                first += len(batch)
            return
        # A dataset's scanner reads ahead without a bound, so its files are read directly.
        for fragment in fragments:
            keys = ds.get_partition_keys(fragment.partition_expression)
            with _naming(fragment.path), fragment.open() as stream:
                file = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
                stored = [name for name in file.schema_arrow.names if name in schema.names]
                for group in fragment.row_groups:
                    if first >= stop:
                        return
                    if first + group.num_rows <= start:
                        first += group.num_rows
                        continue
                    for batch in file.iter_batches(size, [group.id], stored, use_threads=False):
                        yield first, _conform(batch, schema, keys)
                        first += len(batch)


def within(rows: np.ndarray, first: int, count: int) -> slice:
    """Which of the sorted `rows` lie in a chunk."""
    return slice(*np.searchsorted(rows, [first, first + count]))


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Arrow does not say which file of a folder has a damaged page."""
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from None


def _first_gap(values: Any) -> int:
    if pa.types.is_floating(values.type):
        return pc.index(pc.is_finite(values.cast(pa.float64())).fill_null(False), False).as_py()
    return pc.index(values.is_null(), True).as_py()


def _open(path: str) -> Any:
    try:
        dataset = ds.dataset(path, format="parquet")
        # Polars keeps a partition's column in the files too, and Arrow finds the two types at odds.
        folders = (
            f for file in dataset.files for f in Path(os.path.relpath(file, path)).parts[:-1]
        )
        keys = {folder.partition("=")[0] for folder in folders if "=" in folder}
        partitioning = None if keys <= set(dataset.schema.names) else "hive"
        if partitioning:
            dataset = ds.dataset(path, format="parquet", partitioning=partitioning)
        # Alone, a dataset takes its first file's types, which may be narrower than a later one's.
        schemas = [dataset.schema, *(f.physical_schema for f in dataset.get_fragments())]
        plain = [pa.schema([f.with_type(_plain(f.type)) for f in s], s.metadata) for s in schemas]
        schema = pa.unify_schemas(plain, promote_options="permissive")
        return ds.dataset(path, schema, format="parquet", partitioning=partitioning)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ValueError(f"{path} cannot be read as one Parquet table: {error}") from None


def _plain(kind: Any) -> Any:
    """One type for all text, whose dictionary would otherwise travel whole with every sample."""
    values = kind.value_type if pa.types.is_dictionary(kind) else kind
    text = values in (pa.string(), pa.large_string(), pa.string_view())
    return pa.large_string() if text else kind


def _conform(batch: Any, schema: Any, keys: dict[str, Any]) -> Any:
    """A column that the file lacks comes from its folders' names, or else is all gaps."""
    stored = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = [
        stored[field.name].cast(field.type, safe=False)
        if field.name in stored
        else pa.repeat(pa.scalar(keys.get(field.name), field.type), len(batch))
        for field in schema
    ]
    return pa.record_batch(columns, schema=schema)


_TALLY = ["value", "first", "last", "drawn"]


def _merge(tallies: Sequence[Any]) -> Any:
    groups = pa.concat_tables(tallies).group_by("value", use_threads=False)
    merged = groups.aggregate([("first", "min"), ("last", "max"), ("drawn", "sum")])
    return merged.select(["value", "first_min", "last_max", "drawn_sum"]).rename_columns(_TALLY)
