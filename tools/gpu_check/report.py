"""What has been found so far: log.txt, report.json and summary.txt, each kept up to date."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FAULTS = ("failed", "crashed", "hung")
STATUSES = ("passed", *FAULTS, "skipped", "cut", "not run")
OUT_OF_TIME = "out of time"
WIDTH, FAULTS_SHOWN = 100, 6


class Report:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.log = folder.resolve(), folder.resolve() / "log.txt"
        self.log.write_text("")
        self.steps: dict[str, dict[str, Any]] = {}
        self.started, self.changed = time.monotonic(), False

    def begin(self, name: str) -> None:
        self.step: dict[str, Any] = {"seconds": 0.0, "note": "running", "cases": {}}
        self.steps[name] = self.step
        self.name, self.began = name, time.monotonic()
        self._note(f"== {name}")

    def expect(self, names: list[str]) -> None:
        for name in names:
            self.step["cases"].setdefault(name, {"status": "not run"})

    def add(
        self, name: str, status: str, detail: str, figures: Any = None, seconds: float | None = None
    ) -> None:
        case = {"status": status, "detail": detail, "figures": figures, "seconds": seconds}
        self.step["cases"][name] = {key: value for key, value in case.items() if value}
        self._note(" ".join(str(part) for part in (status, name, detail, figures) if part))

    def end(self, cut: bool) -> None:
        self.step |= {"seconds": time.monotonic() - self.began, "note": OUT_OF_TIME * cut}
        self.changed = True
        self.save()
        print(self._step_line(self.name), flush=True)

    def skip(self, name: str, reason: str) -> None:
        self.begin(name)
        self.step["note"] = reason
        self.save()

    def _note(self, text: str) -> None:
        self.changed = True
        with self.log.open("a", errors="replace") as file:
            file.write(f"[{time.monotonic() - self.started:5.1f} s] {text}\n")

    def save(self) -> None:
        if self.changed:
            files = {"report.json": json.dumps(self.steps, indent=1), "summary.txt": self.table()}
            for name, text in files.items():
                # A reader never finds half a file, however this process ends.
                (self.folder / "partial").write_text(text + "\n", errors="replace")
                (self.folder / "partial").replace(self.folder / name)
        self.changed = False

    @property
    def machine(self) -> dict[str, Any]:
        return next(self._figures("machine"), {})

    @property
    def status(self) -> int:
        if any(self._faults()):
            return 1
        return 2 * any(step["note"] == OUT_OF_TIME for step in self.steps.values())

    def _figures(self, step: str) -> Iterator[dict[str, Any]]:
        cases = self.steps.get(step, {}).get("cases", {})
        return (case["figures"] for case in cases.values() if "figures" in case)

    def _faults(self) -> Iterator[str]:
        for step in self.steps.values():
            for name, case in step["cases"].items():
                if case["status"] in FAULTS:
                    text = f"{case['status'].upper()} {name.split('/')[-1]}: {case.get('detail')}"
                    yield " ".join(text.split())

    def table(self) -> str:
        """At most 52 lines of 100 columns."""
        machine = ", ".join(f"{key} {value}" for key, value in self.machine.items())
        lines = [machine.removeprefix("gpu "), *map(self._step_line, self.steps)]
        lines += [*self._timings(), *self._libraries(), *self._fits()]
        if faults := list(self._faults()):
            lines += ["", *faults[:FAULTS_SHOWN]]
        if len(faults) > FAULTS_SHOWN:
            lines += [f"and {len(faults) - FAULTS_SHOWN} more, in report.json"]
        return "\n".join(line[:WIDTH] for line in lines)

    def _step_line(self, name: str) -> str:
        step = self.steps[name]
        counts = Counter(case["status"] for case in step["cases"].values())
        parts = [f"{counts[status]} {status}" for status in STATUSES if counts[status]]
        return (
            f"{name:10}{step['seconds']:5.0f} s  {', '.join(filter(None, [*parts, step['note']]))}"
        )

    def _timings(self) -> Iterator[str]:
        works: dict[str, dict[str, Any]] = {}
        for figures in self._figures("timings"):
            works.setdefault(figures["work"], {})[figures["form"]] = figures
        if works:
            yield f"\n{'':38}{'device ms':>10}{'host ms':>9}{'of limit':>9}  device speed-up"
        targets = []
        for work, forms in works.items():
            if ours := forms.pop("kernel", None):
                device, host = ours["device"], ours["host"]
                ratios = {form: rival["device"] / device for form, rival in forms.items()}
                times = f"{1e3 * device:10.3f}{1e3 * host:9.3f}{ours['limit'] / device:9.0%}"
                yield f"{work:38}{times}  {', '.join(f'{r:.3g}x {f}' for f, r in ratios.items())}"
                goals = [(f"{1e3 * t:g} ms", device <= t) for t in [ours["target"]] if t]
                goals += [(f"{t}x {f}", ratios[f] >= t) for f in forms if (t := forms[f]["target"])]
                if verdicts := [f"{goal} {'met' if met else 'missed'}" for goal, met in goals]:
                    targets.append(f"{work:38}targets for an H100: {', '.join(verdicts)}")
        yield from [""] * bool(targets) + targets

    def _libraries(self) -> Iterator[str]:
        works: dict[str, list[dict[str, Any]]] = {}
        for figures in self._figures("libraries"):
            works.setdefault(figures["work"], []).append(figures)
        if works:
            yield f"\n{'':38}{'whole ms':>10}  whole call's speed-up"
        for work, rivals in works.items():
            ratios = ", ".join(f"{r['theirs'] / r['ours']:.3g}x {r['library']}" for r in rivals)
            yield f"{work:38}{1e3 * rivals[0]['ours']:10.3f}  {ratios}"

    def _fits(self) -> Iterator[str]:
        families: dict[str, list[str]] = {}
        for fit in self._figures("fits"):
            text = f"{fit['side']} {fit['fit']:5.1f} s, R2 {fit['r2']:.3f}"
            families.setdefault(f"{fit['family']} fit, {fit['rows']:,} rows", []).append(text)
        yield from [""] * bool(families)
        yield from (f"{family:38}{'     '.join(sides)}" for family, sides in families.items())
