"""The most that the estimators take. docs/estimators.md states the same figures."""

from typing import Any

MAX_ROWS = 2**31 - 1
MAX_COLUMNS = 100_000
# 64 GiB as float32. Only a table in memory has this limit and the one on rows.
MAX_CELLS = 2**34
MAX_CLASSES = 10_000
MAX_LABELS = 32_768
MAX_CHARACTERS = 1_000_000  # in a cell of free text
# For a setting that sizes the model: trees, networks, layers and their widths.
MAX_SIZE = 100_000
MAX_FILE_BYTES = 2**33
# safetensors reads no header of more than 100 MB.
MAX_DOCUMENT_BYTES = 90_000_000


def check_table(X: Any) -> None:
    """Refuse a table by its shape alone, before any of it is read."""
    shape: Any = getattr(X, "shape", ())
    if len(shape) != 2 or not isinstance(shape[0], int):
        return
    check("X", shape[1], "columns", MAX_COLUMNS)
    advice = "Use fit_dataset, and predict from Parquet."
    check("X", shape[0], "rows", MAX_ROWS, advice)
    check("X", shape[0] * shape[1], "cells", MAX_CELLS, advice)


def check(name: str, count: int, what: str, most: int, advice: str = "") -> None:
    if count > most:
        raise ValueError(
            f"{name} has {count:,} {what}, and the limit is {most:,}. {advice}".strip()
        )
