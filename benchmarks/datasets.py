"""Reads the benchmark tables: a folder of Parquet files, described by its datasets.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Dataset:
    name: str
    X: pd.DataFrame
    y: pd.Series
    task: str  # regression, binary, multiclass or ranking
    group: pd.Series | None  # the query of each row, for ranking
    exposure: pd.Series | None
    text: list[str]  # the columns of X that hold free text


def catalogue(directory: Path | str) -> dict[str, dict[str, Any]]:
    return dict(json.loads((Path(directory) / "datasets.json").read_text(encoding="utf-8")))


def load(directory: Path | str, name: str) -> Dataset:
    entries = catalogue(directory)
    if name not in entries:
        raise ValueError(f"{directory} has no table {name!r}; it has {', '.join(entries)}")
    entry = entries[name]
    X = pd.read_parquet(Path(directory) / entry["file"]).drop(columns=entry.get("drop", []))
    y = X.pop(entry["target"])
    group, exposure = (X.pop(entry[key]) if key in entry else None for key in ("group", "exposure"))
    return Dataset(name, X, y, entry["task"], group, exposure, entry.get("text", []))
