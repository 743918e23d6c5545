"""`verbose`: one bar for a whole fit, or in a log file a line for each of its stages."""

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from .clock import Clock

_FORMAT = "{percentage:3.0f}%|{bar:10}| {elapsed}<{remaining} {desc}"
# The part of the bar that training fills, and the seconds between a log's lines within one stage.
_TRAINING, _QUIET_SECONDS = 0.95, 30


class Progress:
    """Families differ in cost, so the members that are left count by what their like have taken."""

    def __init__(self, clock: Clock, shown: bool) -> None:
        self.clock, self.shown, self._lock = clock, shown, threading.Lock()
        self._bar: Any = None
        self._planned: dict[str, float] = {}
        self._done: dict[str, float] = defaultdict(float)
        self._seconds: dict[str, float] = defaultdict(float)
        self._last: dict[int, tuple[float, float]] = {}
        self._in_log, self._logged = False, 0.0

    @contextmanager
    def showing(self) -> Iterator[None]:
        if self.shown:
            # A notebook is no terminal, but it too draws a line over the last one.
            self._in_log = not (sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__)
            delay = float("inf") if self._in_log else 0
            self._bar = tqdm(total=1, bar_format=_FORMAT, smoothing=0, miniters=0, delay=delay)
        end = "stopped", 0
        try:
            self.stage("reading the table", 0)
            yield
            end = "done", 1
        finally:
            self.stage(*end)
            if self.shown:
                self._bar.close()

    def plan(self, families: Iterable[str]) -> None:
        """Name the family of each member that is still to be trained."""
        self._planned = {f: self._done[f] + count for f, count in Counter(families).items()}

    def advance(self, member: int, family: str, share: float, text: str) -> None:
        """That `share` of a member's work is done. Its first call starts its time."""
        if self._bar is None:
            return
        with self._lock:
            now, done, seconds = self.clock.used, self._done, self._seconds
            before, then = self._last.get(member, (0, now))
            self._last[member] = share, now
            done[family] += share - before
            seconds[family] += now - then
            spent, left = sum(seconds.values()), 0.0
            for name, count in self._planned.items():
                cost = (
                    seconds[name] / done[name] if done[name] else spent / max(sum(done.values()), 1)
                )
                left += cost * max(count - done[name], 0)
            filled = max(spent / (spent + left or 1), min(now / self.clock.limit, 1))
            self.stage(text, _TRAINING * filled, share == 1 or now > self._logged + _QUIET_SECONDS)

    def stage(self, text: str, filled: float = _TRAINING, notable: bool = True) -> None:
        """The bar never goes back. Unless it is `notable`, a log gets no line."""
        if self._bar is None:
            return
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(max(filled - self._bar.n, 0))
        if notable and self._in_log:
            self._logged = self.clock.used
            print(self._bar, file=sys.stderr, flush=True)
        elif notable:
            self._bar.refresh()
            print(end="\r", file=sys.stderr)  # so that a warning starts at the left
