"""Time and peak memory of each kernel beside its rivals, with the results checked to agree.

    python -m benchmarks.kernels [--data DIR] [--device cuda] [--json FILE] [--targets]

With --data, forests are fitted by XGBoost on HIGGS and MSLR (docs/accuracy.md describes DIR).
Without it, rows and forests of the same sizes are generated, and XGBoost is not needed.
The CPU targets are set for AVX-512, and `encode` has one for DEEPTLF_CPU=avx2 as well.
"""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

import deeptlf_kernels as dk

from . import gpu, measure, workloads
from .workloads import Case, Table, Workload


def cases(data: str | None, device: str) -> list[Case]:
    def table(name: str = "higgs", depth: int = 4) -> Table:
        if data:
            return workloads.fitted(data, name, 200, depth, device)
        return workloads.generated({"higgs": 28, "mslr": 136}[name], 200, depth, device)

    def encode(rows: int, name: str = "higgs") -> Callable[[], Workload]:
        return lambda: workloads.encode(table(name), rows)

    def neurotree(rows: int, features: int, depth: int, outputs: int = 1) -> Callable[[], Workload]:
        return lambda: workloads.neurotree(rows, features, 64, depth, outputs, device)

    def torch_forms(eager: float, compiled: float) -> dict[str, float]:
        return {"eager": eager, "compiled": compiled}

    if device == "cuda":
        return gpu.cases(device, data)
    wide = torch_forms(25, 25) | {"xgboost": 5}
    narrow = wide if dk.cpu_backend() == "avx2" else torch_forms(50, 50) | {"xgboost": 10}
    return [
        Case("encode 16,384 x 28", encode(16_384), narrow),
        Case("encode 16,384 x 136", encode(16_384, "mslr"), wide),
        Case("encode 1 x 28", encode(1), {"eager": 2}),
        Case("unpack 1,024 rows", lambda: workloads.unpack(table(), 1024)),
        Case(
            "tree_linear 1,024 x 28 to 256",
            lambda: workloads.tree_linear(table(), 1024, 256),
            {"dense": 12},
        ),
        Case("leaf_weights 2,048 rows", lambda: workloads.leaf_weights(2048, 64, 4, device)),
        Case("neurotree 2,048 x 28, depth 4", neurotree(2048, 28, 4), torch_forms(4, 2.5)),
        Case("neurotree 2,048 x 28, depth 6", neurotree(2048, 28, 6), torch_forms(4, 2.5)),
        Case("neurotree 2,048 x 90, depth 4", neurotree(2048, 90, 4), torch_forms(2, 1.3)),
        Case(
            "vmap, 8 NeuroTrees of 16 trees, 256 x 28",
            lambda: workloads.ensemble(8, 256, 28, 16, device),
            {"loop": 1.3},
        ),
        Case(
            "soft_forest 2,048 x 28",
            lambda: workloads.soft_forest(table(depth=6), 2048, 1),
            torch_forms(4, 2),
        ),
        Case("tree_shap 512 x 28", lambda: workloads.tree_shap(table(depth=6), 512)),
    ]


def scaling(call: measure.Call, threads: int, budget: float) -> float:
    """The speed-up from doubling the threads."""

    def on(count: int) -> measure.Call:
        def run() -> object:
            if torch.get_num_threads() != count:
                torch.set_num_threads(count)
            return call()

        return run

    times = measure.seconds({"more": on(2 * threads), "same": on(threads)}, "cpu", budget)
    return times["same"] / times["more"]


def run(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    workload = case.workload()
    if args.no_compile:
        workload.calls.pop("compiled", None)
    workloads.check(workload)
    calls = {**workload.calls, **workload.others}
    times = measure.seconds(calls, args.device, args.seconds)
    floors = workload.floors(args.device)
    bound = max(floors, key=floors.__getitem__)
    result = {
        "name": case.name,
        "seconds": times,
        "peak_bytes": {name: measure.peak_bytes(call, args.device) for name, call in calls.items()},
        "kept_bytes": {
            name: measure.kept_bytes(call)
            for name, call in workload.forwards.items()
            if name in calls
        },
        "bound": bound,
        "share_of_limit": floors[bound] / times["kernel"],
    }
    if args.device == "cpu":
        result["twice_the_threads"] = scaling(calls["kernel"], args.threads, args.seconds)
        # What the machine allows a kernel that is bound by memory.
        source, target = torch.ones(2, int(workload.bytes_moved) // 8)
        copy = functools.partial(torch.neg, source, out=target)
        result["twice_for_a_copy"] = scaling(copy, args.threads, args.seconds / 3)
    else:
        result["host_seconds"] = measure.apart(calls["kernel"], args.device)["host"]
    return result


def show(result: dict[str, Any], targets: dict[str, float]) -> None:
    line = f"\n{result['name']}: {result['share_of_limit']:.0%} of the {result['bound']} limit"
    if "twice_the_threads" in result:
        line += f", {result['twice_the_threads']:.2f}x on twice the threads"
        line += f" ({result['twice_for_a_copy']:.2f}x for a copy of its bytes)"
    if "host_seconds" in result:
        line += f", {1e3 * result['host_seconds']:.3f} ms on the host"
    print(line)
    for name, time in result["seconds"].items():
        ratio, target = time / result["seconds"]["kernel"], targets.get(name)
        line = f"  {name:16}{1e3 * time:10.3f} ms {ratio:7.1f}x"
        line += f"  peak {result['peak_bytes'][name] / 1e6:8.1f} MB"
        if name in result["kept_bytes"]:
            line += f"  kept {result['kept_bytes'][name] / 1e6:7.1f} MB"
        if target:
            line += f"  target {target}x: {'met' if ratio >= target else 'MISSED'}"
        print(line, flush=True)


def arguments(description: str | None, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=seconds, help="spent timing each call")
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    return parser


def start(args: argparse.Namespace) -> dict[str, Any]:
    """Give every library the same threads, and describe the run."""
    threadpool_limits(args.threads)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    setting = {
        "hardware": measure.hardware(args.device),
        "backend": dk.cpu_backend() if args.device == "cpu" else "cuda",
        "threads": args.threads,
        "torch": torch.__version__,
    }
    print(", ".join(f"{key}: {value}" for key, value in setting.items()))
    return setting


def write(path: Path, report: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(report), parse_float=lambda text: float(f"{float(text):.4g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")
    print(f"\nWrote {path}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, seconds=1.0)
    parser.add_argument("--data", help="a folder of real tables")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, default=Path("build/kernels.json"))
    parser.add_argument("--targets", action="store_true", help="judge each ratio by its target")
    args = parser.parse_args(argv)
    report = start(args) | {"tables": "real" if args.data else "generated"}
    flops, results = measure.flops(args.device, False), []
    print(f"a large product: {flops / 1e9:.0f} GFLOP/s")
    for case in cases(args.data, args.device):
        if args.only in case.name:
            results.append(run(case, args))
            show(results[-1], case.targets if args.targets else {})
    write(args.json, report | {"flops": flops, "cases": results})


if __name__ == "__main__":
    main()
