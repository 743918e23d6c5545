"""Ctrl-C while XGBoost works.

It calls back into Python as it builds a matrix, and a KeyboardInterrupt raised there leaves its C++
with half of one: the process crashes, or the interrupt comes out as another error.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Ctrl-C waits for the end of the block, or for a call of the function that this gives."""
    usual: Any = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield lambda: None
        return
    pending: list[Any] = []

    def deliver() -> None:
        if pending:
            usual(*pending.pop())

    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, usual)
        deliver()


def fit_ensemble(model: Any, X: Any, y: Any, **arguments: Any) -> Any:
    """`model.fit`. One of XGBoost's takes Ctrl-C between its rounds."""
    if not hasattr(model, "get_xgb_params"):
        return model.fit(X, y, **arguments)
    from xgboost.callback import TrainingCallback

    class BetweenRounds(TrainingCallback):
        def after_iteration(self, *_: Any, **__: Any) -> bool:
            deliver()
            return False

    own = model.callbacks
    with deferred_interrupts() as deliver:
        if model.get_num_boosting_rounds() > 1:  # its random forests refuse any callback
            model.callbacks = [*(own or ()), BetweenRounds()]
        try:
            return model.fit(X, y, **arguments)
        finally:
            model.callbacks = own
