"""Fitted models and model files to `Ensemble`. No tree library is imported to read a file."""

from __future__ import annotations

import json
import math
import numbers
import os
import re
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..ensemble import Ensemble
from . import catboost, cbm, lightgbm, sklearn, ubjson, xgboost
from .common import Options

MAX_FILE_BYTES = 1 << 32
_HEAD = 1024  # bytes that tell the formats apart
_UNKNOWN = (
    "its format is unknown: expected XGBoost JSON or UBJ, LightGBM text, or CatBoost JSON or "
    ".cbm, uncompressed, as written by save_model (not dump_model)"
)
_JSON = re.compile(rb"[\s\x00\xbb\xbf\xef\xfe\xff]*\{")  # after any byte order mark
_UBJSON = re.compile(rb"\{[iUIlL#]")
_LIGHTGBM = re.compile(rb"(\xef\xbb\xbf)?\s*tree\s")
# 136 bytes of parameters, then the names of the objective and the booster after their lengths.
_OLD_XGBOOST = re.compile(rb"(?s)(binf)?.{137}\0{7}[\w:]+.\0{7}(gbtree|dart|gblinear)")


@dataclass(frozen=True)
class ModelFile:
    """A model file's content, which stands for a fitted model. Pickles name this class."""

    path: str
    data: bytes = field(repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> ModelFile:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"from_file takes the path of a model file, got a {type(path).__name__}. For a "
                "fitted model, call from_model."
            )
        with _blamed_on(os.fspath(path)):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("it is a folder, a pipe or a device, not a file")
            if (size := status.st_size) > MAX_FILE_BYTES:
                raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
            with open(path, "rb") as file:
                _reader(file.read(_HEAD))
            return cls(os.fspath(path), Path(path).read_bytes())


def import_model(
    model: Any, *, n_rounds: int | None = None, missing: float | None = None
) -> Ensemble:
    """Read a fitted XGBoost, LightGBM, CatBoost or scikit-learn model."""
    options = _options(n_rounds, missing)
    if isinstance(model, ModelFile):
        with _blamed_on(model.path):
            return _reader(model.data[:_HEAD])(model.data, options)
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
        hint = " To read a model file, call from_file, not from_model."
    elif bases & {"sklearn.Pipeline", "sklearn.BaseSearchCV"}:
        hint = " Pass the fitted ensemble inside it: pipeline[-1], or search.best_estimator_."
    raise TypeError(
        f"cannot read trees from a model of type {type(model).__name__}: expected a fitted "
        "XGBoost, LightGBM or CatBoost model, or scikit-learn's decision tree, random forest, "
        f"extra trees, bagging, AdaBoost, gradient boosting or histogram gradient boosting.{hint}"
    )


def import_file(
    path: str | os.PathLike[str], *, n_rounds: int | None = None, missing: float | None = None
) -> Ensemble:
    """Read a model file. Its content, not its name, says which format it is."""
    _options(n_rounds, missing)
    return import_model(ModelFile.read(path), n_rounds=n_rounds, missing=missing)


@contextmanager
def _blamed_on(path: str) -> Iterator[None]:
    failure = f"cannot read the model file {path}"
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{failure}: it is damaged, and lacks the field {error}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, struct.error) as error:
        raise ValueError(f"{failure}: it is truncated or damaged ({error})") from error
    except ValueError as error:
        raise ValueError(f"{failure}: {error}") from error
    except (TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{failure}: it is damaged ({error})") from error


def _reader(head: bytes) -> Callable[[bytes, Options], Ensemble]:
    if head.startswith(cbm.MAGIC):
        return catboost.from_binary
    if _LIGHTGBM.match(head):
        return lambda data, options: lightgbm.from_text(data.decode("utf-8-sig"), options)
    if _UBJSON.match(head):
        return lambda data, options: xgboost.from_document(ubjson.loads(data), options)
    if _OLD_XGBOOST.match(head):
        raise ValueError(
            "it is in XGBoost's old binary format. Convert it with XGBoost 3.0 or earlier: "
            'xgboost.Booster(model_file=path).save_model("model.ubj")'
        )
    if not head.strip():
        raise ValueError("it is empty")
    if head.startswith(b"\x80"):
        raise ValueError(
            "it is a pickle, which can run code and is never opened. If you trust it, load it "
            "yourself and pass the model to from_model"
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
