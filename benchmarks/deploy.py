"""One row's latency and a batch's throughput, beside XGBoost: `python -m benchmarks.deploy`.

The table is generated. Every way starts from the same float32 array, and returns probabilities.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import xgboost

import deeptlf_kernels as dk

from . import measure
from .kernels import arguments, start

TRAINING_ROWS, BATCH_ROWS, COLUMNS = 4096, 2048, 28
RIVAL = "XGBoost, inplace_predict"
Predict = Callable[[np.ndarray], Any]


def generated(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, COLUMNS), np.float32)
    signal = np.sin(2 * x[:, :8]).sum(1) + (x[:, 8:14] * x[:, 14:20] > 0).sum(1) - 3
    x[rng.random(x.shape) < 0.02] = np.nan
    return x, signal + rng.normal(size=rows) > 0


def in_onnx_runtime(model: Any, threads: int) -> Predict:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        model.export_onnx(path := Path(folder) / "model.onnx")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def describe(model: Any) -> str:
    """What a Hybrid keeps depends on the table, and so does its time."""
    kinds = Counter(type(member).__name__ for member in model.module_.members)
    model.prepare()
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items())


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, seconds=0.5)
    parser.add_argument("--networks", type=int, default=5, help="n_networks of each estimator")
    parser.add_argument("--epochs", type=int, default=5, help="max_epochs of each estimator")
    parser.add_argument("--onnx", action="store_true", help="also time each model's export")
    args = parser.parse_args(argv)
    if args.device != "cpu":
        parser.error("this benchmark runs on the CPU only")
    start(args)
    X, y = generated(TRAINING_ROWS, 0)
    batch = generated(BATCH_ROWS, 1)[0]
    booster = xgboost.XGBClassifier(n_estimators=200, max_depth=5, n_jobs=args.threads).fit(X, y)
    ways: dict[str, Predict] = {RIVAL: booster.get_booster().inplace_predict}
    members = []
    for kind in (dk.DeepTLFClassifier, dk.NeuroTreeClassifier, dk.HybridClassifier):
        if args.only not in (name := kind.__name__.removesuffix("Classifier")):
            continue
        model = kind(n_networks=args.networks, max_epochs=args.epochs, device="cpu", random_state=0)
        ways[f"{name}, predict_proba"] = model.fit(X, y).predict_proba
        members.append(f"{name}: {describe(model)}.")
        if not args.onnx:
            continue
        ways[f"{name}, ONNX Runtime"] = exported = in_onnx_runtime(model, args.threads)
        # The array is its own `to_tensor`, or this would fail.
        np.testing.assert_allclose(exported(batch), model.predict_proba(batch), rtol=0, atol=1e-4)

    one, many = (
        measure.seconds({k: partial(f, x) for k, f in ways.items()}, "cpu", args.seconds)
        for x in (batch[:1], batch)
    )
    print(*members, "", sep="\n")
    print(f"| Model and way | One row, µs | Ratio | {BATCH_ROWS:,} rows, ms | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for name in ways:
        alone = f"{1e6 * one[name]:,.0f} | {one[name] / one[RIVAL]:.2f}"
        print(f"| {name} | {alone} | {1e3 * many[name]:,.1f} | {many[name] / many[RIVAL]:.1f} |")


if __name__ == "__main__":
    main()
