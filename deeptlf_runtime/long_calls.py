"""What a call that may be long or large owes its user: progress, and an early refusal."""

import math
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

QUIET_SECONDS = 2.0
_SURELY_FITS = 1 << 26


class Progress:
    """A bar that appears once a call has run for a while. Short calls never import tqdm."""

    def __init__(self, title: str, wanted: bool) -> None:
        self._title, self._start = title, time.monotonic() if wanted else math.inf
        self._bar: Any = None

    def show(self, share: float) -> None:
        if self._bar is not None:
            self._bar.update(max(share - self._bar.n, 0))
        elif share < 1 and time.monotonic() - self._start >= QUIET_SECONDS:
            from tqdm.auto import tqdm

            form = "{l_bar}{bar}| {remaining} left"
            self._bar = tqdm(desc=self._title, total=1, initial=share, bar_format=form)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def zeros_that_fit(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The system grants more memory than it has, and would kill the process hours later."""
    size = math.prod(shape) * dtype.itemsize
    if size > _SURELY_FITS and size > (free := _free_memory()):
        raise MemoryError(
            f"the result, of shape {shape}, needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB "
            f"are free: pass at most {free // 2 // (size // shape[0]):,} rows at a time"
        )
    return np.zeros(shape, dtype)


def _free_memory() -> int:
    """The least of the machine's memory, what Linux has free of it, and a container's limit."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path, pattern, unit in [
        (Path("/proc/meminfo"), r"MemAvailable:\s*(\d+)", 1024),
        (Path("/sys/fs/cgroup/memory.max"), r"\d+", 1),
    ]:
        if path.exists():
            sizes += [unit * int(found) for found in re.findall(pattern, path.read_text())]
    return min(sizes)
