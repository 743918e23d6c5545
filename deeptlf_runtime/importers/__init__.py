"""Fitted models and model files to `Ensemble`. No tree library is imported to read a file."""

import json
import numbers
import os
import re
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..ensemble import Ensemble
from ..plan import set_bytes
from . import catboost, lightgbm, sklearn, xgboost  # noqa: F401 (each says what it reads)
from .common import DOCUMENTS, FILES, MODELS, Options
from .probing import verified

MAX_FILE_BYTES = 1 << 32
_HEAD = 1024  # bytes that tell the formats apart
_UNKNOWN = (
    "its format is unknown: expected a tree library's own model file, uncompressed, as written by "
    "save_model (not dump_model)"
)
_JSON = re.compile(rb"[\s\x00\xbb\xbf\xef\xfe\xff]*\{")  # after any byte order mark
# What a file's sets of categories may take in memory: a fixed amount, and so much for each byte.
_FREE_BYTES, _BYTES_A_BYTE = 1 << 25, 64


@dataclass(frozen=True)
class ModelFile:
    """A model file's content, which stands for a fitted model. Pickles name this class."""

    path: str
    data: bytes = field(repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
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
    """Read a fitted XGBoost, LightGBM, CatBoost or scikit-learn model, or a `ModelFile`."""
    if isinstance(n_rounds, bool) or not isinstance(n_rounds, numbers.Integral | None):
        raise TypeError(f"n_rounds must be an integer or None, got {n_rounds!r}")
    if not isinstance(missing, numbers.Real | None):
        raise TypeError(f"missing must be a number or None, got {missing!r}")
    options = Options(n_rounds and int(n_rounds), None if missing is None else float(missing))
    if isinstance(model, ModelFile):
        with _blamed_on(model.path):
            return _from_bytes(model.data, options._replace(file_size=len(model.data)))
    # Going by the names of base classes avoids importing libraries that the model is not from.
    bases = [f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(model).__mro__]
    if "sklearn.FrozenEstimator" in bases:
        return import_model(model.estimator, n_rounds=n_rounds, missing=missing)
    name = type(model).__name__
    for read in (MODELS[base] for base in bases if base in MODELS):
        try:
            whole, reference = read(model, Options())
            wanted = whole if options == Options() else read(model, options)[0]
        except KeyError as error:
            raise ValueError(
                f"cannot import this {name}: it lacks the field {error}. It may come from a newer "
                "release of its library than this package knows."
            ) from error
        return verified(wanted, whole, reference, name)
    hint = ""
    if isinstance(model, str | os.PathLike):
        hint = " To read a model file, call from_file, not from_model."
    elif {"sklearn.Pipeline", "sklearn.BaseSearchCV"}.intersection(bases):
        hint = " Pass the fitted ensemble inside it: pipeline[-1], or search.best_estimator_."
    packages = ", ".join(sorted({base.partition(".")[0] for base in MODELS}))
    raise TypeError(
        f"cannot read trees from a model of type {name}: expected a fitted decision tree, forest "
        f"or booster from one of {packages}.{hint}"
    )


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


def _from_bytes(data: bytes, options: Options) -> Ensemble:
    ensemble = _reader(data[:_HEAD])(data, options)
    limit = _FREE_BYTES + _BYTES_A_BYTE * len(data)
    if (needed := set_bytes(ensemble.trees)) > limit:
        raise ValueError(
            f"its categorical splits would take {needed:,} bytes, a bit for each split and "
            f"category, and the limit for a file of its size is {limit:,}"
        )
    return ensemble


def _reader(head: bytes) -> Callable[[bytes, Options], Ensemble]:
    for start, read in FILES.items():
        if re.match(start, head):
            return read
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
    for key, read in DOCUMENTS.items():
        if key in document:
            return read(document, options)
    raise ValueError(_UNKNOWN)
