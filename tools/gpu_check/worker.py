"""Runs the cases of a step that no other worker has taken, and tells the supervisor of each.

A case is taken by creating a file for it. So workers share the work as they go, and one that
replaces a dead worker passes over the case that killed it.
"""

import faulthandler
import functools
import hashlib
import json
import os
import shlex
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest

from . import cases
from .cases import Outcome


class Worker:
    def __init__(self, folder: Path, events: Path, case_seconds: float) -> None:
        self.folder, self.events, self.case_seconds = folder, events, case_seconds

    def tell(self, *event: object) -> None:
        with self.events.open("a") as file:
            file.write(json.dumps(event) + "\n")

    def serve(self, work: Mapping[str, Callable[[], Outcome]]) -> None:
        self.tell("expect", *work)
        for name, case in work.items():
            try:
                (self.folder / hashlib.sha256(name.encode()).hexdigest()).touch(exist_ok=False)
            except FileExistsError:
                continue
            began = time.monotonic()
            self.tell("begin", name, began)
            # This watchdog needs no GIL, so it also ends a call that never returns from the driver.
            faulthandler.dump_traceback_later(self.case_seconds, exit=True)
            try:
                outcome = case()
            except Exception as error:
                traceback.print_exc()
                outcome = Outcome("failed", f"{type(error).__name__}: {error}")
            fault = _gpu_fault()
            faulthandler.cancel_dump_traceback_later()
            if fault and outcome.status != "failed":
                outcome = Outcome("failed", fault)
            self.tell("end", name, *outcome, time.monotonic() - began)
            if fault:
                os._exit(0)


def _gpu_fault() -> str | None:
    """Wait for the case's kernels. A fault in one, or a broken capture, would fail later cases."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.rand(1, device="cuda")
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return str(error)
    return None


class Tests:
    """A pytest plugin that makes each test a case."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.worker.serve({report.nodeid: lambda: _failure(report)})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        """Keeps pytest's dots out of the log."""
        return "", "", ""

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self.worker.serve({i.nodeid: functools.partial(self.run, i) for i in session.items})
        return True

    def run(self, item: pytest.Item) -> Outcome:
        self.reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        for report in self.reports:
            if report.failed:
                return _failure(report)
            if report.skipped:
                return Outcome("skipped", report.longreprtext.split("Skipped: ")[-1].rstrip("'\")"))
        return Outcome()


def _failure(report: Any) -> Outcome:
    print(f"\n{report.nodeid}\n{report.longreprtext}\n", end="")
    errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line[:2] == "E "]
    return Outcome("failed", " ".join(errors) or report.longreprtext)


def main(folder: str, events: str, case_seconds: str, *sources: str) -> None:
    faulthandler.enable()
    if cases.REHEARSAL:
        # A GPU machine may have none of these.
        sys.modules.update(dict.fromkeys(["xgboost", "lightgbm", "catboost"]))  # type: ignore[arg-type]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-m", "gpu", "-s", "--tb=short", "--basetemp", str(Path(events).with_name("tmp"))]
    options += ["-qq", "--no-summary", "-p", "no:faulthandler", "-p", "no:cacheprovider"]
    worker = Worker(Path(folder), Path(events), float(case_seconds))
    for source in sources:
        if source.isidentifier():
            worker.serve(getattr(cases, source)())
        elif (code := pytest.main([*options, *shlex.split(source)], [Tests(worker)])) > 1:
            sys.exit(code)
    worker.tell("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
