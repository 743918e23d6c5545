"""Reads the benchmark tables: a folder of Parquet files, described by its datasets.json."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

# After a table's name, it keeps the free text that is otherwise left out.
WITH_TEXT = "+text"


@dataclass(frozen=True)
class Dataset:
    name: str
    X: pd.DataFrame
    y: pd.Series
    task: str  # regression, binary, multiclass or ranking
    group: pd.Series | None  # the query of each row, for ranking
    exposure: pd.Series | None
    text: list[str]  # the columns of X that hold free text

    def take(self, rows: np.ndarray) -> "Dataset":
        parts = {name: getattr(self, name) for name in ("X", "y", "group", "exposure")}
        return replace(self, **{k: v.iloc[rows] for k, v in parts.items() if v is not None})


def catalogue(directory: Path | str) -> dict[str, dict[str, Any]]:
    return dict(json.loads((Path(directory) / "datasets.json").read_text(encoding="utf-8")))


def load(directory: Path | str, name: str) -> Dataset:
    entries = catalogue(directory)
    if name.endswith(WITH_TEXT):
        return replace(load(directory, name.removesuffix(WITH_TEXT)), name=name, text=[])
    if name not in entries:
        raise ValueError(f"{directory} has no table {name!r}; it has {', '.join(entries)}")
    entry = entries[name]
    X = pd.read_parquet(Path(directory) / entry["file"]).drop(columns=entry.get("drop", []))
    y = X.pop(entry["target"])
    group, exposure = (X.pop(entry[key]) if key in entry else None for key in ("group", "exposure"))
    return Dataset(name, X, y, entry["task"], group, exposure, entry.get("text", []))


class Numbers:
    """Reads tables like X as float32, for models that take nothing else.

    Dates and numbers held as text become numbers. Other text becomes codes, of which a column has
    `n_labels`.
    """

    def __init__(self, X: pd.DataFrame) -> None:
        self.dates: list[str] = []
        self.labels: dict[str, pd.Index] = {}
        for name, column in X.select_dtypes(exclude=["number", "bool"]).items():
            text = pd.Series(column.dropna().unique()).astype(str)
            if text.str.match(r"\d{4}-\d\d-\d\d").all():
                self.dates.append(name)
            elif pd.to_numeric(text, errors="coerce").notna().mean() < 0.9:
                self.labels[name] = pd.Index(sorted(text))
        self.n_labels = [len(self.labels.get(name, ())) for name in X]

    def transform(self, X: pd.DataFrame) -> np.ndarray:
        columns = [self._read(name, column) for name, column in X.items()]
        return np.column_stack(columns).astype(np.float32)

    def _read(self, name: str, column: pd.Series) -> np.ndarray:
        if name in self.dates:
            column = (pd.to_datetime(column) - pd.Timestamp(0)).dt.days
        elif name in self.labels:
            codes = self.labels[name].get_indexer(column.astype(str))
            return np.where(codes < 0, np.nan, codes)
        return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
