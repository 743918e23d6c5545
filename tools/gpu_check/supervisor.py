"""Runs one step: starts its workers, replaces those that die, and stops them at the deadline.

This process never touches the GPU, so nothing that goes wrong there can stop it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .report import Report

ROOT = Path(__file__).parents[2]


class Step(NamedTuple):
    name: str
    # Each is a function in `cases`, or arguments for pytest.
    sources: Sequence[str]
    seconds: float
    case_seconds: float
    workers: int = 1
    environment: Mapping[str, str] = {}
    # A command that runs the worker, such as a sanitizer.
    prefix: Sequence[str] = ()


@dataclass
class _Worker:
    process: subprocess.Popen[bytes]
    events: Path
    read: int = 0
    # The case in progress and when it began; whether there has been one; whether any is left.
    case: tuple[str, float] | None = None
    has_begun: bool = False
    done: bool = False

    def stop(self) -> None:
        """End it, and any compiler that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may not go at once.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)


def run(step: Step, report: Report) -> None:
    report.begin(step.name)
    deadline = time.monotonic() + step.seconds
    with tempfile.TemporaryDirectory() as folder:
        workers = [_start(step, report, Path(folder)) for _ in range(step.workers)]
        try:
            while workers and time.monotonic() < deadline:
                time.sleep(0.1)
                for worker in list(workers):
                    ended = worker.process.poll() is not None
                    _listen(worker, report)
                    if ended:
                        worker.stop()
                        workers.remove(worker)
                        if _bury(worker, step, report):
                            workers.append(_start(step, report, Path(folder)))
                report.save()
        finally:
            for worker in workers:
                worker.stop()
                _listen(worker, report)
                if worker.case:
                    report.add(worker.case[0], "cut", "the step's time ran out")
            report.end(cut=not all(worker.done for worker in workers))


def _start(step: Step, report: Report, folder: Path) -> _Worker:
    events = Path(tempfile.mkdtemp(dir=folder), "events")
    events.touch()
    arguments = [str(folder), str(events), str(step.case_seconds), *step.sources]
    threads = {"OMP_NUM_THREADS": "1"} if step.workers > 1 else {}
    with report.log.open("ab") as log:
        process = subprocess.Popen(
            [*step.prefix, sys.executable, "-m", "tools.gpu_check.worker", *arguments],
            cwd=ROOT,
            env={**os.environ, **threads, **step.environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return _Worker(process, events)


def _listen(worker: _Worker, report: Report) -> None:
    # What follows the last newline is still being written.
    lines = worker.events.read_text().split("\n")[worker.read : -1]
    worker.read += len(lines)
    for kind, *values in map(json.loads, lines):
        if kind == "expect":
            report.expect(values)
        elif kind == "begin":
            worker.case, worker.has_begun = (values[0], values[1]), True
        elif kind == "end":
            worker.case = None
            report.add(*values)
        else:
            worker.done = True


def _bury(worker: _Worker, step: Step, report: Report) -> bool:
    """Record how a worker ended, and say whether another should take its place."""
    code = worker.process.returncode
    how = f"signal: {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
    if worker.case:
        name, began = worker.case
        if time.monotonic() - began >= step.case_seconds:
            report.add(name, "hung", f"no end in {step.case_seconds:.0f} s; the log has its stack")
        else:
            report.add(name, "crashed", how)
    elif code or not (worker.has_begun or worker.done):
        # It could not start, or a sanitizer found something.
        report.add("a worker, outside any case", "crashed", f"{how}; see the log")
    return worker.has_begun and not worker.done
