"""Python values to JSON and back, for classes and parameters."""

import datetime as dt
from collections.abc import Callable, Mapping, Set
from decimal import Decimal
from typing import Any

import numpy as np


def to_json(value: Any, otherwise: Callable[[Any], str]) -> Any:
    """JSON's own types as they are, and a few others as `{type: content}`."""
    match value:
        case np.generic():
            return to_json(value.item(), otherwise)
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"bytes": value.hex()}
        case Decimal():
            return {"decimal": str(value)}
        case dt.datetime():
            return {"datetime": value.isoformat()}
        case dt.date():
            return {"date": value.isoformat()}
        case dt.timedelta():
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        case Mapping():
            return {"dict": [to_json([key, item], otherwise) for key, item in value.items()]}
        case tuple() if type(value) is tuple:
            return {"tuple": to_json(list(value), otherwise)}
        case list() | range() | Set():
            return [to_json(item, otherwise) for item in value]
        case _ if hasattr(value, "tolist"):
            return to_json(value.tolist(), otherwise)
    return otherwise(value)


_READERS: dict[str, Callable[[Any], Any]] = {
    "bytes": bytes.fromhex,
    "decimal": Decimal,
    "datetime": dt.datetime.fromisoformat,
    "date": dt.date.fromisoformat,
    "timedelta": lambda parts: dt.timedelta(*parts),
    "dict": dict,
    "tuple": tuple,
}


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if isinstance(value, dict):
        ((kind, content),) = value.items()
        return _READERS[kind](from_json(content))
    return value
