"""Ctrl-C while XGBoost builds a matrix.

XGBoost then calls back into Python, and a KeyboardInterrupt raised there leaves its C++ with half a
matrix: the process crashes, or the interrupt comes out as another error.
"""

from __future__ import annotations

import _thread
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_RETRY_SECONDS = 0.05


@contextmanager
def safe_interrupts() -> Iterator[None]:
    """Put an interrupt off until the matrix is built. At any other moment it acts at once."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    retries: list[threading.Timer] = []

    def handle(number: int, frame: FrameType | None) -> None:
        while retries:
            retries.pop().cancel()
        if any(_makes_or_frees_a_matrix(each) for each, _ in traceback.walk_stack(frame)):
            retries.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
            retries[-1].start()
        else:
            usual(number, frame)

    try:
        signal.signal(signal.SIGINT, handle)
        yield
    finally:
        try:
            if retries:
                signal.raise_signal(signal.SIGINT)
        finally:
            signal.signal(signal.SIGINT, usual)


def _makes_or_frees_a_matrix(frame: FrameType) -> bool:
    """Python would swallow an interrupt in `__del__`."""
    in_xgboost = frame.f_globals.get("__name__", "").startswith("xgboost.")
    return in_xgboost and frame.f_code.co_name in ("__init__", "__del__")
