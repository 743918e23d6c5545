"""Score a Parquet file with a model that XGBoost, LightGBM or CatBoost saved.

OUT gets a row for each row of IN, in the same order. It appears only once it is whole.
"""

import argparse
import json
import signal
import sys
import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .model import TreeModel

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    sys.exit("error: this command needs the parquet extra: pip install pyarrow")

# In one batch, of those read and those written.
CELLS = 2**21


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m deeptlf_runtime", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("source", type=Path, metavar="IN.parquet")
    add("target", type=Path, metavar="OUT.parquet")
    add("--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="copy to OUT")
    add("--margin", action="store_true", help="write the raw score, before the link")
    add("--base-margin", metavar="COLUMN", help="holds each row's offset, on the link scale")
    add("--n-rounds", type=int, metavar="N", help="use only the first N boosting rounds")
    add("--missing", type=float, metavar="NUMBER", help="a number that stands for a gap")
    add("--categories", type=Path, metavar="FILE", help='JSON, as in {"plan": ["basic", "pro"]}')
    add("--unseen", choices=["missing", "error"], help="what to do with a new label")
    add("--n-jobs", type=int, default=-1, metavar="N", help="threads; by default, every core")
    return parser


def _check_paths(options: argparse.Namespace) -> None:
    inputs = [path for path in (options.model, options.source, options.categories) if path]
    for path in inputs:
        if not path.is_file():
            raise ValueError(f"{path} is not {'a single file' if path.exists() else 'there'}")
    if not options.target.resolve().parent.is_dir():
        raise ValueError(f"there is no folder {options.target.parent}")
    if options.target.exists():
        if not options.target.is_file():
            raise ValueError(f"{options.target} is not a file: name the file to write")
        if any(map(options.target.samefile, inputs)):
            raise ValueError(f"{options.target} is an input: name another file to write")


def _read_categories(path: Path | None) -> dict[str, Any]:
    try:
        categories = json.loads(path.read_bytes()) if path else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(categories, dict):
        raise ValueError(f'{path} must give the labels by column, as in {{"plan": ["a", "b"]}}')
    return categories


class _Scorer:
    """From rows of the file to rows of the result."""

    def __init__(self, model: TreeModel, schema: Any, options: argparse.Namespace) -> None:
        self.model, self.options = model, options
        categories = _read_categories(options.categories)
        others = [*options.keep, *filter(None, [options.base_margin])]
        if absent := [name for name in (*others, *categories) if name not in schema.names]:
            raise ValueError(f"there is no column {absent[0]!r}")

        pandas = schema.pandas_metadata or {"columns": [], "index_columns": []}
        if model.feature_names_in_ is None:
            unread = [*others, *pandas["index_columns"]]
            self.features = [name for name in schema.names if name not in unread]
        elif set(model.feature_names_in_) <= set(schema.names):
            self.features = list(model.feature_names_in_)
        else:  # the model may spell a name in its own way, and then finds the column itself
            self.features = schema.names
        self.columns = list(dict.fromkeys([*self.features, *others]))
        if twice := [name for name in self.columns if len(schema.get_all_field_indices(name)) > 1]:
            raise ValueError(f"several columns are named {twice[0]!r}")

        # Parquet keeps the categorical type only for text, and plain integers could be codes.
        stated = [c["name"] for c in pandas["columns"] if c["pandas_type"] == "categorical"]
        self.categorical = {*stated, *categories}
        key = self.features.index if model.feature_names_in_ is None else str
        model.set_categories({key(name): categories[name] for name in categories}, options.unseen)

    def __call__(self, rows: Any) -> Any:
        model, options = self.model, self.options
        columns = [
            rows[name].dictionary_encode() if name in self.categorical else rows[name]
            for name in self.features
        ]
        offset = rows[options.base_margin] if options.base_margin else None
        name = "margin" if options.margin else "prediction"
        method = model.predict_margin if options.margin else model.predict
        scores = np.atleast_2d(np.asarray(method(pa.table(columns, self.features), offset)).T)

        classes = [] if model.classes_ is None else list(model.classes_)
        outputs = classes if len(classes) == len(scores) else list(range(len(scores)))
        names = [f"{name}_{output}" for output in outputs] if len(scores) > 1 else [name]
        if taken := set(names) & set(options.keep):
            raise ValueError(f"--keep names {taken.pop()!r}, which is a column of the result")
        kept = rows.select(list(dict.fromkeys(options.keep)))
        return pa.table([*kept.columns, *scores], [*kept.column_names, *names])


def _scored(file: Any, score: _Scorer, size: int) -> Generator[Any, None, None]:
    with tqdm(total=file.metadata.num_rows, unit=" rows", unit_scale=True) as progress:
        for batch in file.iter_batches(size, columns=score.columns, use_threads=False):
            try:
                yield score(pa.table(batch))
            except (ValueError, TypeError) as error:
                raise ValueError(f"in the batch from row {progress.n:,}: {error}") from None
            progress.update(len(batch))


def _score_file(model: TreeModel, options: argparse.Namespace) -> None:
    target = options.target.resolve()
    with (
        # Without a buffer, Arrow holds a whole row group.
        pq.ParquetFile(options.source, buffer_size=2**16, pre_buffer=False) as file,
        tempfile.TemporaryDirectory(prefix=f".{target.name[:50]}.", dir=target.parent) as folder,
    ):
        score, partial = _Scorer(model, file.schema_arrow, options), Path(folder, "partial")
        schema = score(file.schema_arrow.empty_table()).schema
        size = max(CELLS // (len(score.columns) + len(schema)), 1)
        with (
            pq.ParquetWriter(partial, schema, use_dictionary=options.keep) as writer,
            closing(_scored(file, score, size)) as batches,
        ):
            for batch in batches:
                writer.write_table(batch)
        partial.replace(target)


def main(arguments: Sequence[str] | None = None) -> None:
    options, subject = _parser().parse_args(arguments), ""
    try:
        _check_paths(options)
        model = TreeModel.from_file(
            options.model, n_rounds=options.n_rounds, missing=options.missing, n_jobs=options.n_jobs
        )
        subject = f"{options.source} was not scored: "
        _score_file(model, options)
    except (OSError, ValueError, TypeError, NotImplementedError, pa.ArrowException) as error:
        sys.exit(f"error: {subject}{error}")


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):  # so that the partial file is removed
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    main()
