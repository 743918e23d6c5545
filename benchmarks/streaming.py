"""`fit_dataset` on generated Parquet files of HIGGS's width, beside `fit` on a table in memory.

    python -m benchmarks.streaming [--rows 1000000 11000000] [--models NeuroTree DeepTLF]

Each fit trains one network in a process of its own. Its peak is that process's whole resident
memory, PyTorch included, which needs Linux. The table in memory is the smallest file. An
epoch's time is what further epochs add to a fit of one.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.metrics import log_loss

import deeptlf_kernels

from .measure import hardware

COLUMNS, ROW_GROUP, TEST_ROWS = 28, 2**20, 20_000


class Result(NamedTuple):
    """Times are pairs of wall and CPU seconds. The CPU's include the thread that reads ahead."""

    peak_bytes: int
    fit: np.ndarray
    throughput: np.ndarray
    test_loss: float


def generate(n_rows: int, rng: np.random.Generator) -> pa.Table:
    x = rng.standard_normal((COLUMNS, n_rows), np.float32)
    margin = x[0] * x[1] + np.sin(2 * x[2]) + (x[3] > 0.5) * x[4] + 0.3 * x[5:12].sum(0)
    y = margin + rng.logistic(size=n_rows) > 0
    return pa.table({**{f"x{j}": column for j, column in enumerate(x)}, "y": y})


def write(path: Path, n_rows: int) -> None:
    rng = np.random.default_rng(0)
    with pq.ParquetWriter(path, generate(0, rng).schema, use_dictionary=False) as writer:
        for first in range(0, n_rows, ROW_GROUP):
            writer.write_table(generate(min(ROW_GROUP, n_rows - first), rng))


def fit(family: str, path: Path, streamed: bool, arguments: argparse.Namespace) -> Result:
    torch.set_num_threads(arguments.threads)
    kind = getattr(deeptlf_kernels, f"{family}Classifier")
    model = kind(n_networks=1, validation_fraction=0, random_state=0, device=arguments.device)
    test = generate(TEST_ROWS, np.random.default_rng(1))
    model.set_params(max_epochs=1).fit(test[:100].drop_columns("y"), test["y"][:100])  # imports

    def seconds(epochs: int) -> np.ndarray:
        model.set_params(max_epochs=epochs)
        start = np.array([time.perf_counter(), time.process_time()])
        if streamed:
            model.fit_dataset(path, "y")
        else:
            table = pq.read_table(path)
            model.fit(table.drop_columns("y"), table["y"])
        return np.array([time.perf_counter(), time.process_time()]) - start

    one = seconds(1)
    loss = log_loss(test["y"], model.predict_proba(test))
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    epoch = (seconds(1 + arguments.epochs) - one) / arguments.epochs
    return Result(1024 * int(peak), one, pq.read_metadata(path).num_rows / epoch, loss)


def report(family: str, files: dict[int, Path], arguments: argparse.Namespace) -> None:
    results: list[Result] = []
    for n_rows, streamed in [(min(files), False), *((n, True) for n in files)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(fit, family, files[n_rows], streamed, arguments).result()
        results.append(result)
        share = result.throughput / results[0].throughput
        print(
            f"| {family} | `{'fit_dataset' if streamed else 'fit'}` | {n_rows:,} "
            f"| {result.peak_bytes / 1e9:.2f} | {result.fit[0]:.0f} / {result.fit[1]:.0f} "
            f"| {result.throughput[0]:,.0f} / {result.throughput[1]:,.0f} "
            f"| {share[0]:.0%} / {share[1]:.0%} | {result.test_loss:.4f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 11_000_000])
    families = ["NeuroTree", "DeepTLF"]
    parser.add_argument("--models", nargs="+", choices=families, default=families)
    parser.add_argument("--epochs", type=int, default=2, help="the further epochs")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(
        f"{hardware(arguments.device)}, {arguments.threads} thread(s), "
        f"{COLUMNS} generated float32 columns. Pairs are by wall / CPU time.\n\n"
        "| Model | Call | Rows | Peak GB | Fit of one epoch, s | Rows a second in an epoch "
        "| Of `fit`'s | Test log loss |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        files = {n: Path(folder, f"{n}.parquet") for n in sorted(arguments.rows)}
        for n_rows, path in files.items():
            write(path, n_rows)
        for family in arguments.models:
            report(family, files, arguments)


if __name__ == "__main__":
    main()
