"""An estimator's class and parameters, as they are saved beside its fitted model."""

import os
from importlib import import_module
from types import FunctionType
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier

from . import limits, settings
from .fitting.fitted import Fitted
from .serving.predictor import CPU, fork_safe, one_thread, run
from .storage import model_file, models, released
from .storage.json_values import from_json, to_json

# A file names one of these, and never a module to import.
_MODULES = {
    family + task: f".{family.lower()}"
    for family in ("DeepTLF", "NeuroTree", "Hybrid")
    for task in ("Classifier", "Regressor")
}


def save(model: BaseEstimator, fitted: Fitted, path: str | os.PathLike[str]) -> None:
    name = next(kind.__name__ for kind in type(model).__mro__ if kind.__name__ in _MODULES)
    if (fitted := fitted.taken_back()).committee is None:
        raise ValueError(
            "module_ has a hook, a layer or an activation that a model file cannot hold: undo that "
            "change, or pickle the model"
        )
    values = to_json(fitted.classes.tolist(), _refuse_class)
    own = {
        "estimator": name,
        "params": parameters(model),
        "classes": {"dtype": fitted.classes.dtype.str, "values": values},
    }
    with fork_safe():
        document, tensors = models.describe(fitted)
        model_file.write(path, own | document, tensors)


def load(path: str | os.PathLike[str], device: str | torch.device = "auto") -> Any:
    """Read an estimator that `save` wrote. It runs no code from the file and needs no tree library.

    Parameters
    ----------
    path : path
        A file that is damaged, or from a newer release, raises ValueError.
    device : str or torch.device, default "auto"
        Where to predict, whichever device trained the model.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> import deeptlf_kernels as dk
    >>> X, y = load_diabetes(return_X_y=True)
    >>> dk.NeuroTreeRegressor(n_networks=1, max_epochs=2).fit(X, y).save("model.safetensors")
    >>> dk.load("model.safetensors").predict(X).shape
    (442,)
    """
    place = settings.device(device)
    with one_thread():
        version, document, tensors = model_file.read(path)
        try:
            if version < model_file.FORMAT_VERSION:
                document, tensors = released.upgraded_file(document, tensors)
            model = _unfitted(document["estimator"], document["params"], device)
            fitted = models.rebuild(document, tensors, _classes(**document["classes"]))
            _try_out(fitted, is_classifier(model))
        except Exception as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{os.fspath(path)} is not a valid model: {reason}") from error
    return model._adopt(fitted, place)


def _unfitted(name: str, params: dict[str, Any], device: str | torch.device) -> Any:
    if name not in _MODULES:
        raise ValueError(f"it holds a {name!r}, which may need a newer deeptlf_kernels")
    model = getattr(import_module(_MODULES[name], __package__), name)(device=device)
    # No prediction reads a parameter, so another release's may be dropped or left at default.
    known = params.keys() & parameters(model).keys()
    return model.set_params(**{key: from_json(params[key]) for key in known})


def _classes(dtype: str, values: list[Any]) -> np.ndarray:
    size = np.dtype(dtype).itemsize * len(values)
    limits.check("it", size, "bytes of classes", limits.MAX_DOCUMENT_BYTES)
    return np.fromiter(map(from_json, values), dtype)


def _try_out(fitted: Fitted, classifies: bool) -> None:
    """A file whose parts do not fit together must fail now, and not at its first prediction."""
    if fitted.target.loss.classifies != classifies:
        raise ValueError("its loss is that of another task")
    last = torch.tensor(fitted.reader.n_labels, dtype=torch.float32) - 1
    outputs = run(fitted.module.place(CPU), torch.stack([last, last * 0, last * torch.nan]))
    if not np.isfinite(fitted.target.margin(outputs)).all():
        raise ValueError("it does not predict numbers")


def _refuse_class(value: Any) -> str:
    raise TypeError(
        f"cannot save the class {value!r} of type {type(value).__name__}: fit with classes that "
        "are text, numbers or dates, or pickle the model"
    )


def parameters(model: BaseEstimator, deep: bool = False) -> dict[str, Any]:
    """The constructor's arguments as JSON, but for the device."""
    params = model.get_params(deep=deep)
    params.pop("device", None)  # a subclass's constructor may lack any of these
    if isinstance(params.get("random_state"), np.random.RandomState | np.random.Generator):
        params["random_state"] = None
    if isinstance(params.get("cv"), list | tuple):  # as long as the table
        params["cv"] = _name_of(params["cv"])
    if hasattr(params.get("monotonic_cst"), "items"):  # a Series would lose its names
        params["monotonic_cst"] = dict(params["monotonic_cst"].items())
    return {name: to_json(value, _name_of) for name, value in params.items()}


def _name_of(value: Any) -> str:
    """What stands for a class, function or object. Only torch.optim's names can be used again."""
    kind = value if isinstance(value, type | FunctionType) else type(value)
    if getattr(torch.optim, kind.__name__, None) is kind:
        return kind.__name__
    return f"{kind.__module__}.{kind.__qualname__}"
