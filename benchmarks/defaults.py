"""Scores a setting against the defaults, on validation rows alone.

    python -m benchmarks.defaults --data DIR --model hybrid --set n_networks=5
    python -m benchmarks.defaults --data DIR --model hybrid --against OTHER_CHECKOUT

The test rows of the first fold of `benchmarks.accuracy` are left out. A fifth of the rest is
scored, and no fit sees it. The two sides take turns, each on one thread.
"""

from __future__ import annotations

import argparse
import ast
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

import deeptlf_kernels
from benchmarks.accuracy import evaluate, split, workers
from benchmarks.accuracy_models import MODELS
from benchmarks.accuracy_report import OURS, TABLES
from benchmarks.datasets import Dataset, load


def validation_split(data: Dataset, fold: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Rows to fit and rows to score, both among the first fold's training rows."""
    rows, _ = split(data, 0)
    fitted, scored = split(data.take(rows), fold)
    return rows[fitted], rows[scored]


def _score(directory: Path, table: str, fold: int, model: str, settings: Any) -> dict[str, float]:
    data = load(directory, table)
    return evaluate(partial(MODELS[model], **settings), data, *validation_split(data, fold))


def _package() -> Path:
    return Path(deeptlf_kernels.__file__).resolve().parent


@contextmanager
def _worker(package: Path) -> Iterator[Executor]:
    """A process with these benchmarks, and that package."""
    with tempfile.TemporaryDirectory() as folder, workers(1) as pool:
        Path(folder, package.name).symlink_to(package)
        sys.path.insert(0, folder)  # a spawned process starts with its parent's
        try:
            found = pool.submit(_package).result()
        finally:
            sys.path.remove(folder)
        if found != package:
            raise ValueError(f"{package} is not a built package")
        yield pool


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, ast.literal_eval(value)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", nargs="+", choices=list(OURS), default=["hybrid"])
    parser.add_argument("--set", nargs="+", type=_setting, default=[], metavar="NAME=LITERAL")
    parser.add_argument("--against", type=Path, help="take the defaults from this built checkout")
    parser.add_argument("--tables", nargs="+", default=TABLES[:-1])
    parser.add_argument("--folds", type=int, default=1, choices=range(1, 6))
    args = parser.parse_args(arguments)

    other = (args.against / "deeptlf_kernels").resolve() if args.against else _package()
    with _worker(other) as before, _worker(_package()) as after:
        for model in args.model:
            print(f"\n| {model} | Loss before | After | Ratio | Fit before | After | Speed-up |")
            print("|---|" + "--:|" * 6)
            ratios = []
            for table in args.tables:
                total = np.zeros((2, 2))
                for fold in range(args.folds):
                    for side, (pool, settings) in enumerate(
                        zip((before, after), (list[Any](), args.set), strict=True)
                    ):
                        job = pool.submit(_score, args.data, table, fold, model, dict(settings))
                        total[:, side] += job.result()["loss"], job.result()["fit_s"]
                loss, seconds = total / args.folds
                ratios.append((loss[1] / loss[0], seconds[0] / seconds[1]))
                print(
                    f"| {table} | {loss[0]:.5g} | {loss[1]:.5g} | {ratios[-1][0]:.4f} "
                    f"| {seconds[0]:.1f} | {seconds[1]:.1f} | {ratios[-1][1]:.2f} |",
                    flush=True,
                )
            ratio, speed = map(geometric_mean, zip(*ratios, strict=True))
            print(f"| Geometric mean | | | {ratio:.4f} | | | {speed:.2f} |")


if __name__ == "__main__":
    main()
