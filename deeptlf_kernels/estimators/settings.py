"""From parameters such as `device`, `optimizer` and `random_state` to what they stand for."""

import math
import os
import re
import threading
from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import torch
from sklearn.metrics import get_scorer, get_scorer_names

from ..ops.device import auto_device
from .arguments import real, whole
from .fitting.options import Metric
from .training.clock import Clock


def device(value: Any) -> torch.device:
    if value == "auto":
        return auto_device()
    try:
        return torch.empty(0, device=torch.device(value)).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device={value!r} cannot be used: {error}") from None


def own_device(value: Any) -> torch.device:
    """Under `torchrun`, a GPU without an index is the one that goes with this process."""
    if (index := os.environ.get("LOCAL_RANK")) is None:
        return device(value)
    if value == "auto":
        return auto_device(int(index))
    return device(f"cuda:{index}" if str(value) == "cuda" else value)


def optimizer(value: Any) -> Callable[..., torch.optim.Optimizer]:
    kind = getattr(torch.optim, value, None) if isinstance(value, str) else value
    if not callable(kind):
        raise ValueError(
            f"optimizer must be an optimizer class, or its name in torch.optim, got {value!r}"
        )
    return kind


def clock(limit: Any) -> Clock:
    unlimited = limit is None or limit == math.inf
    return Clock() if unlimited else Clock(real("time_limit, in seconds,", limit, 0))


def callback(value: Any) -> Callable[[dict[str, Any]], bool] | None:
    if value is None:
        return None
    if not callable(value):
        raise ValueError(f"callback must be a function of an entry of history_, got {value!r}")
    return _one_at_a_time(lambda entry: bool(value(dict(entry))))


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Networks train on several threads, and a user's function need not be ready for that."""
    lock = threading.Lock()

    def locked(*given: Any, **named: Any) -> Any:
        with lock:
            return function(*given, **named)

    return locked


def metric(value: Any, stand_in: Callable[..., Any]) -> Metric | None:
    if value is None:
        return None
    by_name = isinstance(value, str) and value in get_scorer_names()
    # A metric such as `roc_auc_score` takes y first, and does not say which way is better.
    if not (by_name or (callable(value) and "y_true" not in [*signature(value).parameters][:1])):
        raise ValueError(
            "eval_metric must be one of sklearn.metrics.get_scorer_names(), such as 'roc_auc' or "
            "'neg_mean_absolute_error', or a scorer(estimator, X, y), such as make_scorer makes "
            f"of a metric; got {value!r}. A loaded model keeps only the name of such a function."
        )
    return Metric(name_of_metric(value), _one_at_a_time(get_scorer(value)), by_name, stand_in)


def name_of_metric(value: Any) -> str:
    """The same in every process."""
    return re.sub(" at 0x[0-9a-f]+", "", str(getattr(value, "__name__", value)))


def random(value: Any) -> np.random.Generator:
    """A generator of the fit's own: None draws fresh entropy, not NumPy's global state."""
    if isinstance(value, np.random.RandomState):
        return np.random.default_rng(value.randint(2**31))
    if value is None or isinstance(value, np.random.Generator):
        return np.random.default_rng(value)
    return np.random.default_rng(whole("random_state", value, 0, math.inf))
