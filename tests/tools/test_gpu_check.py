"""`tools.gpu_check` keeps its findings through whatever a case does."""

import json

import pytest

from benchmarks import gpu, gpu_rivals
from tools.gpu_check import cases
from tools.gpu_check.__main__ import PLANTED
from tools.gpu_check.report import Report
from tools.gpu_check.supervisor import Step, run


def statuses(folder, step):
    found = json.loads((folder / "report.json").read_text())[step]["cases"]
    return {name.split("::test_")[-1]: case["status"] for name, case in found.items()}


def test_a_failure_a_crash_and_a_hang_cost_only_themselves(tmp_path):
    report = Report(tmp_path)
    run(Step("planted", [PLANTED], seconds=120, case_seconds=3), report)
    expected = {"failure": "failed", "crash": "crashed", "hang": "hung", "after_them": "passed"}
    assert statuses(tmp_path, "planted") == expected
    assert report.status == 1
    assert {file.name for file in tmp_path.iterdir()} == {"log.txt", "report.json", "summary.txt"}
    log = (tmp_path / "log.txt").read_text()
    assert all(f"in test_{name}" in log for name in ("failure", "crash", "hang"))
    assert "CRASHED planted.py::test_crash: signal: Segm" in (tmp_path / "summary.txt").read_text()


def test_a_step_ends_at_its_deadline(tmp_path):
    report = Report(tmp_path)
    run(Step("planted", [f"{PLANTED} -k hang"], seconds=2, case_seconds=120), report)
    # A slow machine may not have reached the case.
    assert set(statuses(tmp_path, "planted").values()) <= {"cut", "not run"}
    assert report.status == 2


@pytest.mark.parametrize(
    ("source", "prefix"),
    [
        ("tests/tools/absent.py --noconftest", []),
        (f"{PLANTED} -k 'no such test'", []),
        (f"{PLANTED} -k after", ["sh", "-c", '"$@"; exit 1', "a sanitizer that found something"]),
    ],
)
def test_a_fault_outside_any_case_is_reported(tmp_path, source, prefix):
    report = Report(tmp_path)
    run(Step("step", [source], 120, 120, prefix=prefix), report)
    assert statuses(tmp_path, "step")["a worker, outside any case"] == "crashed"


def test_the_table_fits_a_screen_and_judges_the_targets(tmp_path):
    report = Report(tmp_path)
    for name in ("machine", "build", "kernels", "models", "tests", "racecheck", "memcheck"):
        report.begin(name)
        for number in range(99):
            report.add(f"case {number}", "failed", "a long\nmessage " * 99)
    report.begin("timings")
    for case in gpu.cases("cpu"):
        for form, seconds in {"kernel": 1e-3, **dict.fromkeys(case.rivals, 4e-3)}.items():
            target = case.most_seconds if form == "kernel" else case.targets.get(form)
            figures = {"work": case.name, "form": form, "target": target, "limit": 5e-4}
            report.add(case.name + form, "passed", "", figures | {"device": seconds, "host": 0.1})
    report.begin("libraries")
    for case in gpu.cases("cpu"):
        for library in case.libraries:
            figures = {"work": case.name, "library": library, "ours": 1e-3, "theirs": 3e-3}
            report.add(case.name + library, "passed", "", figures)
    report.begin("fits")
    for family in ("NeuroTree", "DeepTLF", "Hybrid"):
        figures = {"family": family, "side": "GPU", "rows": 20_000, "fit": 1, "r2": 0.9}
        report.add(family, "passed", "", figures)
    lines = report.table().splitlines()
    assert len(lines) <= 52 and max(map(len, lines)) <= 100
    words = " ".join(report.table().split())
    assert "neurotree 65,536 x 28 1.000 100.000 50% 4x eager, 4x compiled" in words
    assert "hard_forest forward 1,024, 500 trees 1.000 3x FIL, 3x XGBoost" in words
    assert "8x eager missed, 3x compiled met" in words and "0.6 ms missed" in words


@pytest.mark.parametrize(
    "case", [c for c in gpu.cases("cpu", tiny=True) if c.libraries], ids=lambda case: case.name
)
def test_a_library_is_timed_only_if_it_gives_the_kernels_result(case, monkeypatch):
    monkeypatch.setattr(cases, "REHEARSAL", True)
    monkeypatch.setattr(cases, "DEVICE", "cpu")
    figures = cases.libraries()[f"{case.name}: XGBoost"]().figures
    assert figures.keys() == {"work", "library", "ours", "theirs"}
    workload = case.workload()
    x, forest, leaves, *cover = workload.inputs
    workload.inputs = x, forest, leaves.flip(0), *cover
    with pytest.raises(AssertionError, match="not close"):
        gpu_rivals.prepared("XGBoost", workload)
