"""On a GPU machine: build in place against the PyTorch that is there, then test and benchmark.

It installs nothing and needs no network. Every step after the build runs even if another fails.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
SELF_CHECK = [sys.executable, "-m", "deeptlf_kernels"]
MODULES = ["setuptools", "pybind11", "triton", "pytest", "sklearn"]
MODULES += ["narwhals", "safetensors", "tqdm"]  # for the estimators
STEPS = ["self-check", "tests", "benchmarks", "memcheck", "racecheck"]
PROGRAMS = ["nvcc", "cmake", "ninja"]


def sanitized(tool: str, *options: str) -> list[str]:
    # Without PyTorch's cache each tensor is its own allocation, so an overrun leaves it.
    uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    flags = ["--error-exitcode", "1", "--report-api-errors", "no", "--tool", tool]
    return [*uncached, "compute-sanitizer", *flags, *options]


def sanitizer_steps() -> dict[str, list[str]]:
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
    if not shutil.which("compute-sanitizer"):
        print("Skipping compute-sanitizer: it is not on PATH")
        return {}
    if subprocess.run([*sanitized("memcheck"), *probe]).returncode:
        print("Skipping compute-sanitizer: it fails on plain PyTorch on this machine")
        return {}
    only_cuda_kernels = ["--kernel-name", "kns=deeptlf"]
    return {
        "memcheck": [*sanitized("memcheck"), *PYTEST, "tests/cuda/test_device.py", "-k", "matches"],
        "racecheck": [*sanitized("racecheck", *only_cuda_kernels), *SELF_CHECK],
    }


def steps(wanted: list[str]) -> Iterator[tuple[str, list[str]]]:
    tests = ["tests/cuda/test_device.py", "tests/cuda/test_estimators.py"]
    tests += ["tests/triton", "tests/ops", "tests/nn"]
    if importlib.util.find_spec("xdist"):
        # Most of the time goes to compiling Triton kernels.
        tests += ["-n", "logical", "--maxprocesses", "16", "--dist", "worksteal"]
    benchmarks = ["benchmarks.kernels", "--device", "cuda", "--json", "build/gpu-kernels.json"]
    yield "self-check", SELF_CHECK
    yield "tests", [*PYTEST, *tests]
    yield "benchmarks", [sys.executable, "-m", *benchmarks]
    if {"memcheck", "racecheck"} & set(wanted):
        yield from sanitizer_steps().items()


def run(name: str, command: list[str]) -> bool:
    print(f"\n== {name}: {' '.join(command)}")
    start = time.monotonic()
    passed = subprocess.run(command, cwd=ROOT).returncode == 0
    print(f"== {name} {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="steps to run")
    wanted = parser.parse_args().only
    # This process's own lines must come out in order, and survive a time limit.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and PyTorch {torch.__version__} finds none")
    # Programs that pip installed lie beside the interpreter.
    cuda = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    folders = [str(Path(sys.executable).parent), os.environ["PATH"], f"{cuda}/bin"]
    os.environ.update(PATH=os.pathsep.join(folders), DEEPTLF_CUDA="1", PYTHONUNBUFFERED="1")
    missing = [name for name in MODULES if not importlib.util.find_spec(name)]
    missing += [name for name in PROGRAMS if not shutil.which(name)]
    if missing:
        sys.exit(f"gpu-check needs {', '.join(missing)}")
    if not run("build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]):
        sys.exit(1)
    results = {name: run(name, command) for name, command in steps(wanted) if name in wanted}
    print(
        "\n" + ", ".join(f"{name} {'passed' if ok else 'FAILED'}" for name, ok in results.items())
    )
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
