"""A fitted model to and from its one file. docs/saved-models.md describes the format."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import limits
from ..fitting.fitted import Fitted
from ..networks.committee import Committee, architecture_from_json
from ..networks.weights import Stored
from ..serving.predictor import Predictor
from ..tables import readers
from ..training import losses
from ..training.target import Target
from .json_values import from_json, to_json
from .released import column_fields


def describe(fitted: Fitted, name_families: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The document and the tensors."""
    classifies = fitted.target.loss.classifies
    values = fitted.classes if classifies else np.array(fitted.row_shape, np.int64)
    document = {
        "columns": fitted.reader.to_json(),
        "loss": fitted.target.loss.to_json(),
        "labels": {"dtype": values.dtype.str, "values": to_json(values.tolist(), _refuse_class)},
        "architectures": [
            {key: value for key, value in asdict(each).items() if name_families or key != "family"}
            for each in fitted.architectures
        ],
        "history": fitted.history,
        **({"had_offset": True} if fitted.target.had_offset else {}),
    }
    # The weights were trained in float32, so narrowing them again loses nothing.
    trained = {name for name, _ in fitted.module.named_parameters()}
    tensors = {
        name: tensor.float() if name in trained else tensor
        for name, tensor in fitted.module.state_dict().items()
    }
    tensors["target.center"] = torch.tensor(fitted.target.center)
    tensors["target.scale"] = torch.tensor(fitted.target.scale)
    return document, tensors


def rebuild(document: Any, tensors: dict[str, Tensor], classifies: bool) -> Fitted:
    """A file whose parts do not fit together must fail here, and not at its first prediction."""
    loss, stored = losses.from_json(document["loss"]), Stored(tensors)
    if loss.classifies != classifies:
        raise ValueError("its loss is that of another task")
    values = _array(document["labels"])
    classes, row_shape = (values, loss.row_shape(values.shape))
    if not classifies:
        classes, row_shape = np.empty(0), tuple(values.tolist())
    width = loss.width(classes, row_shape)
    center = stored.reals("target.center", width).numpy()
    scale = stored.reals("target.scale", 1 if classifies else width).numpy()
    target = Target(loss, center, scale, "had_offset" in document)

    architectures = [architecture_from_json(each) for each in document["architectures"]]
    module = Committee.load(stored, architectures, target.n_outputs)
    if stored.left:
        raise ValueError(f"nothing reads its tensor {min(stored.left)}")
    described = dict(document["columns"])
    if "columns" in described:
        described["columns"] = [*map(column_fields, described["columns"])]
    reader = readers.from_json(described)
    predictor, history = Predictor(module, target.unit), document["history"]
    fitted = Fitted(reader, target, architectures, predictor, history, classes, row_shape)
    _try_out(fitted)
    return fitted


def _array(data: Any) -> np.ndarray:
    values, dtype = [from_json(value) for value in data["values"]], np.dtype(data["dtype"])
    limits.check("it", dtype.itemsize * len(values), "bytes of classes", limits.MAX_DOCUMENT_BYTES)
    return np.fromiter(values, dtype)


def _try_out(fitted: Fitted) -> None:
    fitted.place(torch.device("cpu"))
    last = torch.tensor(fitted.reader.n_labels, dtype=torch.float32) - 1
    rows = torch.stack([last, last * 0, last * torch.nan])
    with torch.no_grad():
        if not fitted.target.margin(fitted.module(rows)).isfinite().all():
            raise ValueError("it does not predict numbers")


def _refuse_class(value: Any) -> str:
    raise TypeError(
        f"cannot save the class {value!r} of type {type(value).__name__}: fit with classes that "
        "are text, numbers or dates, or pickle the model"
    )
