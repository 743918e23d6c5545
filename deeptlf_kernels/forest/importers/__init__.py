"""Fitted models and model files to `Ensemble`. No tree library is imported to read a file."""

from __future__ import annotations

import json
import math
import numbers
import os
import re
import stat
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..ensemble import Ensemble
from . import catboost, cbm, lightgbm, sklearn, ubjson, xgboost
from .common import Options

MAX_FILE_BYTES = 1 << 32
_UNKNOWN = (
    "its format is unknown: expected XGBoost JSON or UBJ, LightGBM text, or CatBoost JSON or "
    ".cbm, uncompressed, as written by save_model (not dump_model)"
)
_JSON = re.compile(rb"[\s\x00\xbb\xbf\xef\xfe\xff]*\{")  # after any byte order mark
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
    failure = f"cannot read the model file {os.fspath(path)}"
    try:
        return _import_file(Path(path), options)
    except KeyError as error:
        raise ValueError(f"{failure}: it is damaged, and lacks the field {error}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, struct.error) as error:
        raise ValueError(f"{failure}: it is truncated or damaged ({error})") from error
    except ValueError as error:
        raise ValueError(f"{failure}: {error}") from error
    except (TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{failure}: it is damaged ({error})") from error


def _import_file(path: Path, options: Options) -> Ensemble:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is a folder, a pipe or a device, not a file")
    if status.st_size > MAX_FILE_BYTES:
        raise ValueError(f"it has {status.st_size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    with path.open("rb") as file:
        read = _reader(file.read(1024))
    return read(path.read_bytes(), options)


def _reader(head: bytes) -> Callable[[bytes, Options], Ensemble]:
    if head.startswith(cbm.MAGIC):
        return catboost.from_binary
    if _LIGHTGBM.match(head):
        return lambda data, options: lightgbm.from_text(data.decode("utf-8-sig"), options)
    if _UBJSON.match(head):
        return lambda data, options: xgboost.from_document(ubjson.loads(data), options)
    if not head.strip():
        raise ValueError("it is empty")
    if head.startswith(b"\x80"):
        raise ValueError(
            "it is a pickle, which can run code and is never opened. If you trust it, load it "
            "yourself and pass the model to Forest.from_model"
        )
    if not _JSON.match(head):
        raise ValueError(_UNKNOWN)
    return _from_json


def _from_json(data: bytes, options: Options) -> Ensemble:
    document = json.loads(data)
    if "learner" in document:
        return xgboost.from_document(document, options)
    if "features_info" in document:
        return catboost.from_document(document, options)
    raise ValueError(_UNKNOWN)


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
