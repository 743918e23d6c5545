"""What earlier releases stored of an estimator, converted as it is read.

`deeptlf_kernels.released` leads the names in old pickles to the classes here.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from deeptlf_runtime.released import rules_from_json

from ...nn import TreeLinear
from ..fitting.fitted import Fitted
from ..networks.committee import Committee, Rescale, architecture_from_json
from ..networks.deeptlf import BitWeights
from ..networks.weights import Dense
from ..serving.predictor import device_of, one_thread
from ..tables.column import FittedColumn
from ..training import losses
from .models import split_columns


def upgraded_file(document: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """Format 3, from format 1 or 2. The second only added keys to the first."""
    columns, labels = dict(document["columns"]), document["labels"]
    if "source" in columns:
        columns["source"] = rules_from_json(columns["source"]).stored()
    else:
        columns["columns"] = [*map(_column, columns["columns"])]
    columns, tables = split_columns(columns)
    loss, classes, row_shape = losses.from_json(document["loss"]), labels, labels["values"]
    if loss.classifies:
        row_shape = loss.row_shape((len(labels["values"]),))
    else:
        classes = {"dtype": "<f8", "values": []}
    return document | {
        "columns": columns,
        "offset_columns": None,
        "had_offset": "had_offset" in document,
        "spread": 0.0,
        "classes": classes,
        "row_shape": row_shape,
        "architectures": [*map(_architecture, document["architectures"])],
    }, tensors | tables


def _column(old: Mapping[str, Any]) -> dict[str, Any]:
    """It had a decimal mark, where it now has its notations."""
    comma = {"notations": ("decimal comma",)} if old.get("decimal") == "," else {}
    return {key: value for key, value in old.items() if key != "decimal"} | comma


def _architecture(old: Mapping[str, Any]) -> dict[str, Any]:
    """Only the Hybrid's members named their family."""
    return {"family": "deeptlf" if "hidden_sizes" in old else "neurotree", **old}


class OldColumn:
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_column(state))
        self.__class__ = FittedColumn  # type: ignore[assignment]


class OldLoss:
    """One class stood for every loss. It becomes the class of its name."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        loss = losses.from_json(state)
        vars(self).update(vars(loss))
        self.__class__ = type(loss)  # type: ignore[assignment]


class OldPredictor:
    def __init__(self, module: nn.Module, unit: float) -> None:
        self.module = module


class OldFitted:
    """As 1d7e983 pickled it: the fields of a `Fitted`, with an `OldPredictor` for the networks."""

    def upgraded(self) -> Fitted:
        fields = dict(vars(self))
        module = fields.pop("predictor").module
        return _with_module(Fitted(**fields, committee=None), module)


class OldestFitted(NamedTuple):
    """As 8702b4f pickled it."""

    reader: Any
    target: Any
    architectures: list[dict[str, Any]]
    module: nn.Module
    history: list[dict[str, Any]]
    classes_or_shape: np.ndarray

    def upgraded(self) -> Fitted:
        reader, target, described, module, history, both = self
        architectures = [architecture_from_json(_architecture(each)) for each in described]
        classes, shape = (both, ()) if target.loss.classifies else (np.empty(0), both.tolist())
        for name, part in module.named_modules():
            if type(part) is TreeLinear and name.endswith(".bits"):
                part.__class__ = BitWeights  # type: ignore[assignment]
            elif type(part) is nn.Linear and part.bias is not None:
                part.__class__ = Dense  # type: ignore[assignment]
        fitted = Fitted(reader, target, architectures, None, history, classes, tuple(shape))
        return _with_module(fitted, module)


def _with_module(fitted: Fitted, module: nn.Module) -> Fitted:
    """The old `module_` gave scaled outputs, and its owner may have altered it."""
    with one_thread():
        if twin := Committee.twin_of(module, fitted.architectures, fitted.target.n_outputs):
            return replace(fitted, committee=twin.place(device_of(module)))
    return replace(fitted, lent=nn.Sequential(module, Rescale(*fitted.target.rescaling)).eval())
