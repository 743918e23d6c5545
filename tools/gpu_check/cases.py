"""The cases that are not tests. Each function gives a step's cases by name, in order of value.

They import what they need themselves, since the first two run before the package is built.
"""

import functools
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

REHEARSAL = bool(os.environ.get("DEEPTLF_REHEARSAL"))
DEVICE = "cpu" if REHEARSAL else "cuda"


class Outcome(NamedTuple):
    status: str = "passed"
    detail: str = ""
    figures: dict[str, Any] | None = None


Cases = dict[str, Callable[[], Outcome]]


def machine() -> Cases:
    def describe() -> Outcome:
        import torch
        import triton

        if not REHEARSAL and not torch.cuda.is_available():
            return Outcome("failed", f"PyTorch {torch.__version__} finds no GPU")
        major, minor = (9, 0) if REHEARSAL else torch.cuda.get_device_capability()
        return Outcome(
            figures={
                "gpu": "REHEARSAL, tiny shapes" if REHEARSAL else torch.cuda.get_device_name(),
                "capability": f"{major}.{minor}",
                "cores": len(os.sched_getaffinity(0)),
                "python": platform.python_version(),
                "torch": torch.__version__,
                "triton": triton.__version__,
            }
        )

    return {"machine": describe}


def build() -> Cases:
    def in_place() -> Outcome:
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        if not subprocess.run(command, env=os.environ | {"DEEPTLF_CUDA": "1"}).returncode:
            return Outcome()
        subprocess.run(command, env=os.environ | {"DEEPTLF_CUDA": "0"}, check=True)
        return Outcome("failed", "built without CUDA, so forests run in plain PyTorch from here on")

    return {"build": in_place}


def agreement() -> Cases:
    from benchmarks import gpu, workloads

    def agree(case: workloads.Case) -> Outcome:
        workloads.check(case.workload())
        return Outcome()

    return {
        f"{case.name} agrees with its rivals": functools.partial(agree, case)
        for case in gpu.cases(DEVICE, tiny=REHEARSAL)
    }


def timings() -> Cases:
    """A case for each form of each workload, so that a rival that fails takes no other with it."""
    from benchmarks import gpu, measure

    listed = {case.name: case for case in gpu.cases(DEVICE, tiny=REHEARSAL)}
    make = functools.lru_cache(1)(lambda name: listed[name].workload())

    def time(name: str, form: str) -> Outcome:
        workload = make(name)
        figures: dict[str, Any] = {"work": name, "form": form} | measure.apart(
            workload.calls[form], DEVICE
        )
        if form == "kernel":
            figures["limit"] = max(workload.floors(DEVICE).values())
        target = listed[name].most_seconds if form == "kernel" else listed[name].targets.get(form)
        return Outcome(figures=figures | {"target": None if REHEARSAL else target})

    return {
        f"{name}: {form}": functools.partial(time, name, form)
        for name, case in listed.items()
        for form in ("kernel", *case.rivals)
    }


def libraries() -> Cases:
    from benchmarks import gpu, gpu_rivals, measure

    def time(case: Any, library: str) -> Outcome:
        if reason := gpu_rivals.obstacle(library, DEVICE):
            return Outcome("skipped", reason)
        workload = case.workload()
        calls = {"ours": workload.calls["kernel"], "theirs": gpu_rivals.prepared(library, workload)}
        times = {side: measure.on_the_host(call, DEVICE)["whole"] for side, call in calls.items()}
        return Outcome(figures={"work": case.name, "library": library} | times)

    return {
        f"{case.name}: {library}": functools.partial(time, case, library)
        for case in gpu.cases(DEVICE, tiny=REHEARSAL)
        for library in case.libraries
    }


def fits() -> Cases:
    from benchmarks import gpu

    def fit(family: str, side: str, device: str) -> Outcome:
        if family == "Hybrid" and not find_spec("xgboost"):
            return Outcome("skipped", "it needs XGBoost")
        figures = gpu.fit(family, device, rows=1000 if REHEARSAL else gpu.FIT_ROWS)
        return Outcome(figures={"family": family, "side": side} | figures)

    return {
        f"{family} on the {side}": functools.partial(fit, family, side, device)
        for family in ("NeuroTree", "DeepTLF", "Hybrid")
        for side, device in (("GPU", DEVICE), ("CPU", "cpu"))
    }
