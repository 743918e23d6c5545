"""How a fit uses a machine that it may have to share.

The threads of one operator wait for each other dozens of times a step, so if another process takes
the core of one, all stand still. Whole networks make long tasks that never wait. So those are
spread over the cores first, and operators get more threads only within half of the machine.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import joblib
import torch

# The rows of a batch that keep a thread busy: with a network of its own, since all networks' steps
# take turns at the interpreter; and inside an operator.
_ROWS_A_WORKER, _ROWS_A_THREAD = 128, 512


class Threads(NamedTuple):
    """A fit's allowance of threads, and how many of them its steps can feed."""

    allowed: int
    cores: int
    batch_size: int

    @classmethod
    def here(cls, batch_size: int) -> Threads:
        """PyTorch's count follows joblib's limits, and joblib's a container's quota."""
        cores = joblib.cpu_count()
        with _lock:
            return cls(min(torch.get_num_threads(), cores), cores, batch_size)

    def workers(self, n_tasks: int) -> int:
        return max(min(n_tasks, self.allowed, self.batch_size // _ROWS_A_WORKER), 1)

    def each(self, workers: int) -> int:
        """The threads inside an operator, for each of so many workers."""
        spare = min(self.allowed, self.cores // 2) // workers
        return max(min(spare, self.batch_size // _ROWS_A_THREAD), 1)

    def pool(self, workers: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(workers, "deeptlf", _set_own_threads, (self.each(workers),))


@contextmanager
def conditions(threads: int, device: torch.device) -> Iterator[None]:
    """What a fit runs under, whatever its caller's modes. No other thread is affected."""
    before = _set_own_threads(threads)
    try:
        with torch.inference_mode(False), torch.enable_grad(), full_precision(device):
            yield
    finally:
        _set_own_threads(before)


def full_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def _set_own_threads(count: int) -> int:
    """Returns the count that this thread had."""
    with _lock:
        before = torch.get_num_threads()
        if count != before:
            # The call also sets what new threads start with, so a passing thread puts that back.
            default: list[int] = []
            _in_passing_thread(lambda: default.append(torch.get_num_threads()))
            torch.set_num_threads(count)
            _in_passing_thread(lambda: torch.set_num_threads(*default))
        return before


def _in_passing_thread(work: Callable[[], None]) -> None:
    """Not a pool's, which takes no work once the main thread has ended."""
    (thread := threading.Thread(target=work)).start()
    thread.join()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


_lock = threading.Lock()
os.register_at_fork(after_in_child=_renew_lock)
