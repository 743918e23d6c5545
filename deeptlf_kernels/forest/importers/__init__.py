"""Fitted models and model files to `Ensemble`. No tree library is imported to read a file."""

from __future__ import annotations

import json
import math
import numbers
import os
import re
import struct
from pathlib import Path
from typing import Any

from ..ensemble import Ensemble
from . import catboost, cbm, lightgbm, sklearn, ubjson, xgboost
from .common import Options

_FORMATS = "XGBoost JSON or UBJ, LightGBM text, or CatBoost JSON or .cbm, as written by save_model"
_UBJSON = re.compile(rb"\{[iUIlL#]")
_LIGHTGBM = re.compile(rb"(\xef\xbb\xbf)?\s*tree\s")


def import_model(
    model: Any, *, n_rounds: int | None = None, missing: float | None = None
) -> Ensemble:
    """Read a fitted XGBoost, LightGBM, CatBoost or scikit-learn model."""
    options = _options(n_rounds, missing)
    # Going by the names of base classes avoids importing libraries that the model is not from.
    bases = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(model).__mro__}
    if "sklearn.FrozenEstimator" in bases:
        return import_model(model.estimator, n_rounds=n_rounds, missing=missing)
    for library in (xgboost, lightgbm, catboost, sklearn):
        for name, read in library.READERS.items():
            if name in bases:
                return read(model, options)
    hint = ""
    if isinstance(model, str | os.PathLike):
        hint = " To read a model file, use Forest.from_file."
    elif bases & {"sklearn.Pipeline", "sklearn.BaseSearchCV"}:
        hint = " Pass the fitted ensemble inside it: pipeline[-1], or search.best_estimator_."
    raise TypeError(
        f"cannot read trees from a model of type {type(model).__name__}: expected a fitted "
        "XGBoost, LightGBM or CatBoost model, or scikit-learn's decision tree, random forest, "
        f"extra trees, gradient boosting or histogram gradient boosting.{hint}"
    )


def import_file(
    path: str | os.PathLike[str], *, n_rounds: int | None = None, missing: float | None = None
) -> Ensemble:
    """Read a model file. Its content, not its name, says which format it is."""
    options = _options(n_rounds, missing)
    data = Path(path).read_bytes()
    failure = f"cannot read the model file {os.fspath(path)}"
    try:
        return _import_bytes(data, options)
    except KeyError as error:
        raise ValueError(f"{failure}: it is damaged, and lacks the field {error}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, struct.error) as error:
        raise ValueError(f"{failure}: it is truncated or damaged ({error})") from error
    except ValueError as error:
        raise ValueError(f"{failure}: {error}") from error
    except (TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{failure}: it is damaged ({error})") from error


def _import_bytes(data: bytes, options: Options) -> Ensemble:
    if data.startswith(cbm.MAGIC):
        return catboost.from_binary(data, options)
    if _LIGHTGBM.match(data):
        return lightgbm.from_text(data.decode("utf-8-sig"), options)
    if _UBJSON.match(data):
        return xgboost.from_document(ubjson.loads(data), options)
    if not data.strip():
        raise ValueError("it is empty")
    if data.startswith(b"\x80"):
        raise ValueError(
            "it is a pickle, which can run code and is never opened. If you trust it, load it "
            "yourself and pass the model to Forest.from_model"
        )
    if b"{" in data[:16]:
        document = json.loads(data)
        if "learner" in document:
            return xgboost.from_document(document, options)
        if "features_info" in document:
            return catboost.from_document(document, options)
    raise ValueError(f"its format is unknown: expected {_FORMATS} (not dump_model)")


def _options(n_rounds: Any, missing: Any) -> Options:
    if isinstance(n_rounds, bool) or not isinstance(n_rounds, numbers.Integral | None):
        raise TypeError(f"n_rounds must be an integer or None, got {n_rounds!r}")
    if not isinstance(missing, numbers.Real | None):
        raise TypeError(f"missing must be a number or None, got {missing!r}")
    return Options(
        n_rounds=None if n_rounds is None else int(n_rounds),
        missing=math.nan if missing is None else float(missing),
        missing_given=missing is not None,
    )
