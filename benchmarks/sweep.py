"""Each kernel against eager PyTorch, one dimension of its shape at a time, with plots.

    python -m benchmarks.sweep [--device cuda] [--out DIR]

Rows and forests are generated. Eager PyTorch is left out past 32,768 rows, where it needs
gigabytes. The exit status is 1 if any shape is slower than eager.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from . import measure, workloads
from .kernels import arguments, start, write
from .workloads import Workload

EAGER_ROWS = 32_768
USUAL = {"rows": 2048, "features": 28, "trees": 200, "depth": 4, "outputs": 1}
AXES = {
    "rows": [1, 8, 64, 512, 2048, 20_480, 131_072, 1_048_576],
    "features": [8, 28, 90, 280, 519],
    "trees": [1, 8, 64, 200, 640, 2000],
    "depth": [1, 2, 4, 6, 8, 10],
    "outputs": [1, 4, 16, 64, 128],
}
# Each operator's departures from the usual shape. None marks a dimension that it lacks.
OPERATORS: dict[str, dict[str, Any]] = {
    "encode": {"outputs": None},
    "unpack": {"features": None, "outputs": None},
    "tree_linear": {"outputs": 128},
    "leaf_weights": {"trees": 64, "features": None, "outputs": None},
    "neurotree": {"trees": 64},
    "soft_forest": {},
    "leaf_index": {"outputs": None},
    "hard_forest": {"outputs": None},
    "tree_shap": {"rows": 512, "outputs": None},
}
# These take or return many values for each row: too much for a million rows.
UNFUSED = ("unpack", "leaf_weights", "leaf_index", "tree_shap")


def make(operator: str, shape: dict[str, Any], device: str) -> Workload:
    if operator == "leaf_weights":
        return workloads.leaf_weights(shape["rows"], shape["trees"], shape["depth"], device)
    if operator == "neurotree":
        return workloads.neurotree(**shape, device=device)
    table = workloads.generated(shape["features"] or 28, shape["trees"], shape["depth"], device)
    build: Callable[..., Workload] = getattr(workloads, operator)
    return build(table, shape["rows"], *filter(None, [shape["outputs"]]))


def shapes(operator: str) -> Iterator[tuple[str, dict[str, Any]]]:
    usual = USUAL | OPERATORS[operator]
    for axis, values in AXES.items():
        # Few trees, so that eager PyTorch can hold the deepest.
        base = usual | {"trees": 16} if axis == "depth" else usual
        for value in values if usual[axis] else []:
            if operator not in UNFUSED or value <= 131_072:
                yield axis, base | {axis: value}


def run(operator: str, shape: dict[str, Any], device: str, seconds: float) -> dict[str, float]:
    workload = make(operator, shape, device)
    names = ["kernel", "eager"] if shape["rows"] <= EAGER_ROWS else ["kernel"]
    workload.calls = {name: workload.calls[name] for name in names}
    if "eager" in names:
        workloads.check(workload)
    times = measure.seconds(workload.calls, device, seconds)
    return times | {"peak_bytes": measure.peak_bytes(workload.calls["kernel"], device)}


def plot(points: list[dict[str, Any]], title: str, path: Path) -> None:
    figure, grid = plt.subplots(2, 4, figsize=(14, 6.5), layout="constrained")
    panels: list[tuple[str, str, Callable[[dict[str, Any]], float]]] = [
        *((axis, "speed-up over eager", lambda p: p["eager"] / p["kernel"]) for axis in AXES),
        ("rows", "kernel time, ms", lambda p: 1e3 * p["kernel"]),
        ("trees", "kernel time, ms", lambda p: 1e3 * p["kernel"]),
        ("rows", "kernel peak memory, MB (1 or more)", lambda p: max(p["peak_bytes"] / 1e6, 1)),
    ]
    for axes, (axis, label, height) in zip(grid.flat, panels, strict=True):
        ratio = "eager" in label
        for colour, operator in enumerate(OPERATORS):
            line = [p for p in points if (p["operator"], p["axis"]) == (operator, axis)]
            line = [p for p in line if "eager" in p or not ratio]
            x, y = [p[axis] for p in line], [height(p) for p in line]
            axes.plot(x, y, f"C{colour}o-", markersize=3, label=operator)
        if not any(len(line.get_xydata()) for line in axes.lines):  # left out by --only
            axes.set_axis_off()
            continue
        axes.set(xlabel=axis, ylabel=label, yscale="log")
        axes.set_xscale("linear" if axis == "depth" else "log")
        axes.grid(alpha=0.3)
        if ratio:
            axes.axhline(1, color="black", linewidth=0.8)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=8)
    figure.suptitle(title)
    figure.savefig(path, dpi=80)


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments(__doc__, seconds=0.1)
    parser.add_argument("--out", type=Path, default=Path("build"))
    args = parser.parse_args(argv)
    setting, points = start(args), list[dict[str, Any]]()
    for operator in OPERATORS:
        for axis, shape in shapes(operator):
            if args.only not in f"{operator} {axis}":
                continue
            result = run(operator, shape, args.device, args.seconds)
            points.append({"operator": operator, "axis": axis, **shape, **result})
            line = f"{operator:13}{axis:9}{shape[axis]:9,}{1e3 * result['kernel']:11.3f} ms"
            line += f"{result['peak_bytes'] / 1e6:9.1f} MB"
            if "eager" in result:
                line += f"{result['eager'] / result['kernel']:8.1f}x eager"
            print(line, flush=True)
    write(args.out / "sweep.json", setting | {"points": points})
    title = "{hardware}, {backend}, {threads} thread(s)".format(**setting)
    plot(points, title, args.out / "sweep.png")
    slower = [point for point in points if point.get("eager", float("inf")) < point["kernel"]]
    print(f"{len(slower)} of {len(points)} shapes are slower than eager", *slower, sep="\n")
    return bool(slower)


if __name__ == "__main__":
    sys.exit(main())
