"""On a GPU machine: build in place against the PyTorch that is there, then test and time.

It installs nothing, and needs neither a network nor XGBoost. The steps go in order of value, each
with a deadline, and DIR holds what has been found at every moment. The exit status is 1 if anything
went wrong, 2 if nothing did but time ran out, and otherwise 0.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from .report import OUT_OF_TIME, Report
from .supervisor import Step, run

SECONDS = 480
# Kept back from the total, for this process to start and to stop the last workers.
RESERVE = 10
MODULES = ["torch", "triton", "setuptools", "pybind11", "pytest", "pandas", "sklearn"]
MODULES += ["joblib", "safetensors", "scipy", "tqdm"]
PROGRAMS = ["nvcc", "cmake", "ninja"]

DEVICE, MODELS = "tests/kernels/cuda/test_device.py", "tests/kernels/cuda/test_estimators.py"
OTHERS = f"tests/kernels --ignore tests/kernels/onnx --ignore {DEVICE} --ignore {MODELS}"
PLANTED = "tests/tools/planted.py --noconftest -m ''"
INTERPRETER = {"DEEPTLF_CPU": "triton", "TRITON_INTERPRET": "1"}


def sanitizer(tool: str, *options: str) -> list[str]:
    # Without PyTorch's cache each tensor is its own allocation, so an overrun leaves it.
    uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    flags = ["--error-exitcode", "1", "--report-api-errors", "no", "--tool", tool]
    # A worker may find every case taken, and so never use the GPU.
    return [*uncached, "compute-sanitizer", "--require-cuda-init", "no", *flags, *options]


def steps(workers: int, rehearsal: bool) -> list[Step]:
    """The deadlines add up to more than the total, since most steps should end before theirs."""
    planted = [PLANTED] * rehearsal
    interpreter = INTERPRETER if rehearsal else {}
    racecheck = [] if rehearsal else sanitizer("racecheck", "--kernel-name", "kns=deeptlf")
    memcheck = [] if rehearsal else sanitizer("memcheck")
    return [
        Step("machine", ["machine"], 40, 40),
        Step("build", ["build"], 200, 200),
        # Comparing the benchmarks' results also compiles, on every core, what the next step times.
        Step("kernels", [*planted, "agreement", DEVICE], 100, 60, workers, interpreter),
        Step("timings", ["timings"], 80, 30, 1, interpreter),
        Step("models", [MODELS], 50, 40, workers),
        Step("libraries", ["libraries"], 60, 30),
        Step("fits", ["fits"], 70, 40),
        Step("tests", [OTHERS], 90, 60, workers),
        Step("racecheck", [f"{DEVICE} -k tall_tiles"], 50, 40, min(workers, 4), {}, racecheck),
        Step("memcheck", [f"{DEVICE} -k matches"], 50, 40, workers, {}, memcheck),
    ]


def obstacle(step: Step, seconds: float) -> str | None:
    """Why the step cannot run."""
    if seconds < 5:
        return OUT_OF_TIME
    if step.prefix:
        probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
        if not shutil.which("compute-sanitizer"):
            return "no compute-sanitizer on PATH"
        try:
            subprocess.run([*step.prefix, *probe], capture_output=True, timeout=seconds, check=True)
        except subprocess.SubprocessError:
            return "compute-sanitizer fails on plain PyTorch here, or is too slow"
    return None


def check(plan: list[Step], report: Report, seconds: float) -> None:
    end, scale = time.monotonic() + seconds - RESERVE, seconds / SECONDS
    for step in plan:
        if reason := obstacle(step, min(end - time.monotonic(), 20 * scale + 5)):
            report.skip(step.name, reason)
            continue
        allowed = min(scale * step.seconds, end - time.monotonic())
        run(step._replace(seconds=allowed, case_seconds=scale * step.case_seconds), report)
        if not report.machine:
            return
        # The build is for this GPU alone.
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", report.machine["capability"])


def main() -> int:
    workers = max(len(os.sched_getaffinity(0)) - 2, 2)
    names = [step.name for step in steps(workers, False)[1:]]
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), metavar="DIR")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="scales every deadline")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="steps to run")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="on the CPU and Triton's interpreter, with a planted failure, crash and hang",
    )
    options = parser.parse_args()
    # Programs that pip installed lie beside the interpreter.
    cuda = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    folders = [str(Path(sys.executable).parent), os.environ["PATH"], f"{cuda}/bin"]
    os.environ.update(PATH=os.pathsep.join(folders), PYTHONUNBUFFERED="1")
    if options.rehearse:
        os.environ.update(DEEPTLF_REHEARSAL="1", CUDA_VISIBLE_DEVICES="")
    missing = [name for name in MODULES if not importlib.util.find_spec(name)]
    missing += [name for name in PROGRAMS if "build" in options.only and not shutil.which(name)]
    if missing:
        sys.exit(f"gpu_check needs {', '.join(missing)}")

    plan = [s for s in steps(workers, options.rehearse) if s.name in ("machine", *options.only)]
    report = Report(options.out)
    # A caller's own time limit then stops the workers too, and still gets the table.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        check(plan, report, options.seconds)
    finally:
        print(f"\n{report.table()}")
    return report.status


if __name__ == "__main__":
    sys.exit(main())
