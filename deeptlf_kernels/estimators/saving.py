"""Estimators to and from their one file. docs/saved-models.md describes the format."""

from __future__ import annotations

import datetime as dt
import math
import os
from collections.abc import Callable, Mapping, Set
from dataclasses import asdict
from decimal import Decimal
from importlib import import_module
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor

from .. import limits
from ..fitting.fitted import Fitted
from ..fitting.target import Target
from ..networks.columns import Normalizer
from ..networks.networks import Committee, under
from ..storage import model_file
from ..storage.released import Fitted1
from ..tables import readers
from ..training.losses import Loss
from . import settings
from .table_model import TableModel

# A file names one of these, and never a module to import.
_MODULES = {
    family + task: f".{family.lower()}"
    for family in ("DeepTLF", "NeuroTree", "Hybrid")
    for task in ("Classifier", "Regressor")
}


def save(model: TableModel, path: str | os.PathLike[str]) -> None:
    fitted = model._fitted
    labels = fitted.classes if len(fitted.classes) else np.array(fitted.row_shape, np.int64)
    document = {
        "estimator": next(k.__name__ for k in type(model).__mro__ if k.__name__ in _MODULES),
        "params": parameters(model),
        "columns": fitted.reader.to_json(),
        "loss": asdict(fitted.target.loss),
        "labels": {
            "dtype": labels.dtype.str,
            "values": [_to_json(label, _refuse_label) for label in labels.tolist()],
        },
        "architectures": fitted.architectures,
        "history": fitted.history,
    }
    # The weights were trained in float32, so narrowing them again loses nothing.
    trained = {name for name, _ in fitted.module.named_parameters()}
    tensors = {
        name: tensor.float() if name in trained else tensor
        for name, tensor in fitted.module.state_dict().items()
    }
    tensors["target.center"] = torch.tensor(fitted.target.center)
    tensors["target.scale"] = torch.tensor(fitted.target.scale)
    model_file.write(path, document, tensors)


def parameters(model: TableModel, deep: bool = False) -> dict[str, Any]:
    """The constructor's arguments as JSON, but for the device."""
    params = model.get_params(deep=deep)
    del params["device"]
    if isinstance(params["random_state"], np.random.RandomState | np.random.Generator):
        params["random_state"] = None
    return {name: _to_json(value, _name_of) for name, value in params.items()}


def load(path: str | os.PathLike[str], device: str | torch.device = "auto") -> Any:
    """Read an estimator that `save` wrote, onto `device`, whichever device trained it.

    This runs no code from the file and needs no tree library. A file that is damaged, or from a
    newer release, raises ValueError.
    """
    place = settings.device(device)
    document, tensors = model_file.read(path)
    try:
        if (name := document["estimator"]) not in _MODULES:
            raise ValueError(f"it holds a {name!r}, which may need a newer deeptlf_kernels")
        kind = getattr(import_module(_MODULES[name], __package__), name)
        model = kind(device=device)
        # No prediction reads a parameter, so another release's may be dropped or left at default.
        known = document["params"].keys() & parameters(model).keys()
        model.set_params(**{name: _from_json(document["params"][name]) for name in known})
        fitted = _rebuild(kind, document, tensors)
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{os.fspath(path)} is not a valid model: {reason}") from error
    model._adopt(fitted, place)
    return model


def _rebuild(kind: type[TableModel], document: Any, tensors: dict[str, Tensor]) -> Fitted:
    reader = readers.from_json(document["columns"])
    center, scale = (tensors.pop(f"target.{name}").numpy() for name in ("center", "scale"))
    target = Target(Loss(**document["loss"]), center, scale)
    normalizer = Normalizer(under("normalizer.", tensors))
    architectures = document["architectures"]
    with _Budget(architectures, tensors):
        members = [
            kind._build(normalizer, target, architecture, under(f"members.{index}.", tensors), 0)
            for index, architecture in enumerate(architectures)
        ]
    module = Committee(normalizer, members, tensors["weights"])
    module.load_state_dict(tensors)
    values = [_from_json(label) for label in document["labels"]["values"]]
    dtype = np.dtype(document["labels"]["dtype"])
    limits.check("it", dtype.itemsize * len(values), "bytes of classes", limits.MAX_DOCUMENT_BYTES)
    labels = np.fromiter(values, dtype)
    fitted = Fitted1(reader, target, architectures, module, document["history"], labels).upgraded()
    _try_out(fitted, issubclass(kind, ClassifierMixin))
    return fitted


def _try_out(fitted: Fitted, classifies: bool) -> None:
    """A file whose parts do not fit together must fail here, and not at its first prediction."""
    target = fitted.target
    width = len(fitted.classes) if classifies else math.prod(fitted.row_shape)
    width -= target.loss.link == "logit"
    shapes = ((width,), (1 if classifies else width,))
    if target.loss.classifies != classifies or (target.center.shape, target.scale.shape) != shapes:
        raise ValueError("its loss, labels and outputs do not agree")
    last = torch.tensor(fitted.reader.n_labels, dtype=torch.float32) - 1
    with torch.no_grad():
        output = fitted.module.double().eval()(torch.stack([last, last * 0, last * torch.nan]))
    if (
        output.shape != (3, target.n_outputs)
        or not np.isfinite(target.margin(output.numpy(), 0)).all()
    ):
        raise ValueError("it does not predict numbers")


class _Budget(torch.overrides.TorchFunctionMode):
    """Stops a description from making networks far larger than the weights stored with it."""

    _FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)

    def __init__(self, architectures: Any, tensors: Mapping[str, Tensor]) -> None:
        self.left = 4 * sum(tensor.numel() for tensor in tensors.values()) + 2**16
        sizes = (v for each in architectures for v in each.values() if isinstance(v, int))
        limits.check("a network", max(sizes, default=0), "parts of one kind", limits.MAX_SIZE)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._FACTORIES:
            self.left -= 16 + abs(math.prod(args if isinstance(args[0], int) else args[0]))
            if self.left < 0:
                raise ValueError("it describes networks larger than its weights")
        return func(*args, **kwargs or {})


def _to_json(value: Any, otherwise: Callable[[Any], str]) -> Any:
    """JSON's own types as they are, and a few others as `{type: content}`."""
    match value:
        case np.generic():
            return _to_json(value.item(), otherwise)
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
            return {"dict": [_to_json([key, item], otherwise) for key, item in value.items()]}
        case tuple() if type(value) is tuple:
            return {"tuple": _to_json(list(value), otherwise)}
        case list() | range() | Set():
            return [_to_json(item, otherwise) for item in value]
        case _ if hasattr(value, "tolist"):
            return _to_json(value.tolist(), otherwise)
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


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    if isinstance(value, dict):
        ((kind, content),) = value.items()
        return _READERS[kind](_from_json(content))
    return value


def _name_of(value: Any) -> str:
    """What stands for an optimizer or an ensemble. Only torch.optim's names can be used again."""
    kind = value if isinstance(value, type) else type(value)
    if getattr(torch.optim, kind.__name__, None) is kind:
        return kind.__name__
    return f"{kind.__module__}.{kind.__qualname__}"


def _refuse_label(label: Any) -> str:
    raise TypeError(
        f"cannot save the class {label!r} of type {type(label).__name__}: fit with labels that "
        "are text, numbers or dates, or pickle the model"
    )
