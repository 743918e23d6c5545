"""The files of a Parquet source: their columns as they were written, and their rows."""

import datetime as dt
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq
except ImportError as error:
    raise ImportError("reading Parquet needs the parquet extra: pip install pyarrow") from error

__all__ = ["ds", "pa", "pc"]  # so that one place says what to install

_NO_KEY = "__HIVE_DEFAULT_PARTITION__"
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_MOMENTS = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_GUESSES = (pa.int64(), pa.float64(), pa.bool_(), pa.date32(), *_MOMENTS)


class File:
    """One file as it was when opened. `keys` are the columns that its folders' names give."""

    def __init__(self, fragment: Any, keys: dict[str, Any]) -> None:
        self.fragment, self.keys, self.path = fragment, keys, fragment.path
        with naming(self.path):
            self.schema = fragment.physical_schema
            self.groups = [(group.id, group.num_rows) for group in fragment.row_groups]
            self.n_rows = sum(count for _, count in self.groups)
            self._stamp = self._now()

    def batches(self, columns: Iterable[str], start: int, stop: int, size: int) -> Iterator[Any]:
        """Numbered batches that cover at least the rows from `start` to `stop`.

        A dataset's scanner holds a whole row group, so the file is read directly.
        """
        self._require_unchanged()
        form = self.fragment.format
        unit = form.read_options.coerce_int96_timestamp_unit
        with naming(self.path), self.fragment.open() as stream:
            file = pq.ParquetFile(stream, coerce_int96_timestamp_unit=unit, **_buffered(form))
            # A dataset remembers each file's footer from the first time that it was used.
            self._require_unchanged(_sizes(file.metadata) == _sizes(self.fragment.metadata))
            stored, first = set(self.schema.names), 0
            names = [name for name in columns if name in stored]
            for group, count in self.groups:
                if first < stop and first + count > start:
                    at = first
                    for batch in file.iter_batches(size, [group], names, use_threads=False):
                        self._require_unchanged()
                        yield at, batch
                        at += len(batch)
                first += count

    def _now(self) -> Any:
        system = self.fragment.filesystem
        return system and ((info := system.get_file_info(self.path)).size, info.mtime_ns)

    def _require_unchanged(self, same: bool = True) -> None:
        if not same or self._now() != self._stamp:
            raise ValueError(
                f"{self.path} has changed since it was opened. Let its writer finish, and pass "
                "its path or a new dataset."
            )


def _sizes(footer: Any) -> list[int]:
    return [footer.row_group(k).num_rows for k in range(footer.num_row_groups)]


def of_dataset(dataset: Any) -> list[File] | None:
    """None if only the dataset's own scanner can read it."""
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:  # a filtered dataset hides its files
        return None
    if not all(_is_plain_parquet(getattr(f, "format", None)) for f in fragments):
        return None
    return [File(f, ds.get_partition_keys(f.partition_expression)) for f in fragments]


def scan(dataset: Any, columns: list[str], size: int) -> Iterator[Any]:
    """Batches and their fragments. With threads, Arrow would read ahead without a bound."""
    options = {"batch_readahead": 0, "fragment_readahead": 0, "use_threads": False}
    if _is_plain_parquet(form := getattr(dataset, "format", None)):
        reading = ds.ParquetFragmentScanOptions(use_buffered_stream=True, **_buffered(form))
        options["fragment_scan_options"] = reading
    return dataset.scanner(columns=columns, batch_size=size, **options).scan_batches()


def _buffered(form: Any) -> dict[str, Any]:
    """The format's own options, but for those by which a file is fetched whole."""
    own = ("thrift_string_size_limit", "thrift_container_size_limit", "page_checksum_verification")
    kept = {name: getattr(form.default_fragment_scan_options, name) for name in own}
    return kept | {"buffer_size": 2**16, "pre_buffer": False}


def _is_plain_parquet(form: Any) -> bool:
    """Parquet without encryption."""
    if not isinstance(form, ds.ParquetFileFormat):
        return False
    for name in ("decryption_config", "parquet_decryption_config", "decryption_properties"):
        with suppress(NotImplementedError):  # a build of Arrow without encryption
            if getattr(form.default_fragment_scan_options, name, None) is not None:
                return False
    return True


def of_paths(source: Any) -> tuple[list[File], Any]:
    """The files of a path or a list of paths, and one schema that suits them all."""
    # Spark's INT96 has microseconds, and as nanoseconds it would wrap around after 2262.
    form = ds.ParquetFileFormat(read_options={"coerce_int96_timestamp_unit": "us"})
    listed = isinstance(source, list | tuple)
    files = []
    for path in map(os.fsdecode, source if listed else [source]):
        with naming(path):
            # With a schema, Arrow does not look for one in the first file.
            dataset = ds.dataset(path, pa.schema([]), format=form, ignore_prefixes=["."])
        fragments = [f for f in dataset.get_fragments() if not _is_bookkeeping(f.path, path)]
        files += [File(f, _keys(f.path, path, listed)) for f in fragments]
    schemas = {file.schema.remove_metadata(): None for file in files}
    # Polars keeps a partition's column in the files too.
    stored = {name for schema in schemas for name in schema.names}
    names = dict.fromkeys(name for file in files for name in file.keys if name not in stored)
    keys = [_typed_key(name, files) for name in names]
    try:
        plain = [pa.schema([f.with_type(plain_type(f.type)) for f in s]) for s in schemas]
        return files, pa.unify_schemas([*plain, pa.schema(keys)], promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ValueError(f"{source} cannot be read as one Parquet table: {error}") from None


def _is_bookkeeping(file: str, root: str) -> bool:
    """Writers leave such things as `_SUCCESS` and `_temporary/`, but `_year=2020/` holds rows."""
    parts = Path(os.path.relpath(file, root)).parts
    return any(part.startswith("_") and "=" not in part for part in parts)


def _keys(file: str, root: str, listed: bool) -> dict[str, Any]:
    """Folders above a source are no columns, unless it is one of a list and they name keys."""
    folders = list(Path(os.path.relpath(file, root)).parts[:-1])
    if listed:
        above = Path(root).parts if os.path.relpath(file, root) != "." else Path(root).parts[:-1]
        folders[:0] = list(takewhile(lambda folder: "=" in folder, reversed(above)))[::-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(name): None if text == _NO_KEY else unquote(text) for name, text in pairs}


def _typed_key(name: str, files: Sequence[File]) -> Any:
    """Give a partition's values the type that pandas recorded, or else one that loses nothing."""
    texts = pa.array([file.keys.get(name) for file in files], pa.large_string())
    stated = (column for column in _pandas_columns(files[0].schema) if column["name"] == name)
    values = texts
    with suppress(ValueError):
        values = _as_stated(texts, next(stated, {}))
    for file, value in zip(files, values, strict=True):
        if name in file.keys:
            file.keys[name] = value
    return pa.field(name, values.type)


def _as_stated(texts: Any, column: dict[str, Any]) -> Any:
    match kind := column.get("pandas_type", "categorical"):
        case "categorical" | "date" | "datetime" | "datetimetz":
            return _guessed(texts)
        case "decimal":
            return texts.cast(pa.decimal256(**column["metadata"]))
        case "time":
            return pa.array([text and dt.time.fromisoformat(text) for text in texts.to_pylist()])
        case _ if column["numpy_type"].startswith("timedelta64"):
            return texts.cast(pa.int64()).cast(pa.from_numpy_dtype(column["numpy_type"]))
    numeric = kind.startswith(("bool", "int", "uint", "float"))
    return texts.cast(plain_type(pa.type_for_alias(kind))) if numeric else texts


def _guessed(texts: Any) -> Any:
    """Numbers only if they would be written so again: "07" and "7" may be two labels."""
    for kind in _GUESSES:
        with suppress(pa.ArrowInvalid):
            values = texts.cast(kind)
            again = zip(texts.to_pylist(), values.cast(texts.type).to_pylist(), strict=True)
            if pa.types.is_temporal(kind) or all(text in (b, f"{b}.0") for text, b in again):
                return values
    return texts


def plain_type(kind: Any) -> Any:
    """One type for all text, and no dictionary, which would travel whole with every sample."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    kind = pa.float32() if pa.types.is_float16(kind) else kind
    return pa.large_string() if kind in _TEXT else pa.large_binary() if kind in _BYTES else kind


def categories(schema: Any) -> set[str]:
    """The columns that were written as categories. Parquet itself keeps that only for text."""
    stated = {c["name"] for c in _pandas_columns(schema) if c["pandas_type"] == "categorical"}
    return stated | {field.name for field in schema if pa.types.is_dictionary(field.type)}


def extensions(schema: Any) -> dict[str, Any]:
    """Types that are stored as others: Arrow's own, or the name of a pandas dtype."""
    found = {f.name: f.type for f in schema if isinstance(f.type, pa.BaseExtensionType)}
    # Arrow knows pandas's types only once pandas has told it of them.
    return found | {
        c["name"]: c["numpy_type"]
        for c in _pandas_columns(schema)
        if c["numpy_type"].startswith(("period", "interval")) and c["name"] in schema.names
    }


def extended(values: Any, kind: Any) -> Any:
    """Stored values, as one of `extensions`."""
    if isinstance(kind, str):
        import pandas as pd

        kind = pa.array(pd.array([], kind)).type
    return kind.wrap_array(values.cast(kind.storage_type))


def indexes(schema: Any) -> set[str]:
    """The columns in which pandas stored a frame's index, and which `read_parquet` hides."""
    stated = (schema.pandas_metadata or {}).get("index_columns", [])
    named = {name for name in stated if isinstance(name, str)}
    return named | set(filter(_UNNAMED_INDEX.fullmatch, schema.names))


def _pandas_columns(schema: Any) -> list[dict[str, Any]]:
    columns = (schema.pandas_metadata or {}).get("columns", [])
    return [column | {"name": column.get("field_name", column["name"])} for column in columns]


def conform(batch: Any, schema: Any, keys: dict[str, Any], path: str) -> Any:
    """A column that the file lacks comes from its folders' names."""
    columns, stored = [], dict(zip(batch.schema.names, batch.columns, strict=True))
    for name, kind in zip(schema.names, schema.types, strict=True):
        values = stored[name] if name in stored else pa.repeat(keys[name], len(batch))
        try:
            columns.append(values.cast(kind, safe=not pa.types.is_floating(kind)))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(
                f"column {name!r} of {path} cannot be read as {kind}: {error}"
            ) from None
    return pa.record_batch(columns, schema=schema)


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Arrow does not say which file of a folder has a damaged page."""
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None) or isinstance(error, FileNotFoundError):
            raise
        raise ValueError(f"{path} cannot be read: {error}") from None
    except pa.ArrowNotImplementedError as error:
        raise ValueError(
            f"{path} has a column that Arrow cannot read, such as one of Polars's 128-bit "
            f"integers: cast it, and write the file again ({error})"
        ) from None
