"""`time_limit`: whether the work in hand must stop, so that the fit can still end in time."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class OutOfTime(ValueError):
    """No model fits in the time."""


class Clock:
    """It runs from its making. The work that must follow training is booked on it in advance."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit, self._start, self._booked = limit, time.monotonic(), 0.0
        self._booking = threading.Lock()
        self.cancelled = False  # by Ctrl-C or an error, for the fit's other threads to see

    @property
    def used(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.limit - self._booked - self.used

    def book(self, trial: Callable[[], object], times: float) -> None:
        """Set aside the time for `times` as much work as `trial`, or raise if there is none."""
        if self.limit < math.inf:
            # A first run also pays for what is done only once.
            seconds = times * min(_seconds(trial), _seconds(trial))
            with self._booking:
                # Callers book about twice what they expect to need.
                if (self._booked + seconds) / 2 > self.limit - self.used:
                    raise self.too_short()
                self._booked += seconds

    def too_short(self) -> OutOfTime:
        return OutOfTime(
            f"time_limit={self.limit:g} is too short for any model: {self.used:.2g} seconds have "
            "gone, and the rest would not do to train one and then predict every row"
        )

    @contextmanager
    def keeping(self, share: float) -> Iterator[None]:
        """Keep this share of the time that is left for after the block."""
        seconds = share * max(self.left, 0) if self.limit < math.inf else 0
        self._booked += seconds
        yield
        self._booked -= seconds


def _seconds(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start
