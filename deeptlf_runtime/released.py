"""What earlier releases stored of a model's input rules, converted as it is read."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from .derived import LAYOUT, Derived
from .importers import catboost_features, lightgbm, sklearn, xgboost
from .rules import InputRules, as_tuples

_CONVENTIONS = {
    "xgboost": xgboost.CONVENTIONS,
    "lightgbm": lightgbm.CONVENTIONS,
    "lightgbm-sklearn": lightgbm.WRAPPER_CONVENTIONS,
    "catboost": catboost_features.CONVENTIONS,
    "sklearn": sklearn.CONVENTIONS,
    "histogram": sklearn.HISTOGRAM_CONVENTIONS,
}


def _converted(old: dict[str, Any]) -> InputRules:
    library, lists, labelled = old.pop("library"), old.pop("labels") or (), old.pop("labelled")
    if library not in _CONVENTIONS:
        raise ValueError(f"unknown tree library {library!r}")
    old.pop("open_ended", None)
    return InputRules(
        _CONVENTIONS[library],
        labels=dict(zip(labelled, lists if labelled else (), strict=True)),
        lists=lists if library.startswith("lightgbm") else (),
        unseen="error" if library == "xgboost" else "missing",
        **old,
    )


def rules_from_json(stored: Mapping[str, Any]) -> InputRules:
    """The rules in a model file of format 1 or 2."""
    old = {key: as_tuples(value) for key, value in stored.items()}
    if arrays := old.get("derived"):
        flat = {
            n: np.frombuffer(base64.b64decode(arrays[n]["base64"]), LAYOUT[n][0]) for n in LAYOUT
        }
        old["derived"] = Derived(**{n: a.reshape(arrays[n]["shape"]) for n, a in flat.items()})
    return _converted(old)


class PickledRules:
    """Rules that named their library. They become `InputRules` as they are read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(_converted(dict(state))))
        self.__class__ = InputRules  # type: ignore[assignment]
