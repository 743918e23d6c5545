"""A fitted model to and from a document and tensors. docs/saved-models.md describes them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from deeptlf_runtime.derived import LAYOUT

from .. import arguments
from ..fitting.fitted import Fitted, Review
from ..fitting.offsets import OffsetColumns
from ..networks.committee import Committee, architecture_from_json
from ..networks.weights import Stored
from ..tables import readers
from ..training import losses
from ..training.target import Target


def describe(fitted: Fitted) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """All but its classes, which JSON may not hold, and a module that is lent."""
    target = fitted.target
    columns, tensors = split_columns(fitted.reader.to_json())
    document = {
        "columns": columns,
        "had_offset": target.had_offset,
        "offset_columns": fitted.offset_columns and fitted.offset_columns.to_json(),
        "loss": target.loss.to_json(),
        "spread": target.spread,
        "row_shape": list(fitted.row_shape),
        "architectures": [asdict(each) for each in fitted.architectures],
        "history": fitted.history,
    }
    if fitted.review:
        document["review"] = fitted.review._asdict()
    tensors["target.center"], tensors["target.scale"] = map(
        torch.tensor, (target.center, target.scale)
    )
    if target.class_weights is not None:
        tensors["target.class_weights"] = torch.tensor(target.class_weights, dtype=torch.float64)
    if fitted.committee is not None:
        tensors |= fitted.committee.state_dict()
        for name, weight in fitted.committee.named_parameters():
            # A fit trains in float32, but the user's further training may not have.
            if (narrow := weight.detach().float()).to(weight.dtype).equal(weight):
                tensors[name] = narrow
    return document, tensors


def split_columns(columns: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A reader's description without its arrays, which may be far larger than a document."""
    if arrays := columns.get("source", {}).get("derived"):
        arrays = arrays | {"keys": arrays["keys"].view(np.int64)}  # not every reader has uint64
        tensors = {f"derived.{name}": torch.tensor(array) for name, array in arrays.items()}
        return columns | {"source": columns["source"] | {"derived": True}}, tensors
    parts = _with_arrays(columns)
    return columns, {name: torch.tensor(part.pop(key)) for name, part, key, _ in parts}


def _joined_columns(columns: Any, tensors: dict[str, Tensor]) -> Any:
    for name, part, key, dtype in _with_arrays(columns):
        part[key] = tensors.pop(name).numpy().astype(dtype)
    if not columns.get("source", {}).get("derived"):
        return columns
    arrays = {n: tensors.pop(f"derived.{n}").numpy().view(kind) for n, (kind, _) in LAYOUT.items()}
    return columns | {"source": columns["source"] | {"derived": arrays}}


def _with_arrays(columns: Any) -> Iterator[tuple[str, dict[str, Any], str, str]]:
    """For each array of a schema: its tensor's name, where it belongs, and its type."""
    for k, words in enumerate(columns.get("words", ())):
        yield from ((f"words.{k}.{key}", words, key, "f4") for key in ("idf", "directions"))
    if combined := columns.get("combined"):
        yield "combined.keys", combined, "keys", "f8"
        yield "combined.table", combined, "table", "f4"


def rebuild(
    document: Any, tensors: dict[str, Tensor], classes: np.ndarray, lent: Module | None = None
) -> Fitted:
    """The reverse of `describe`. With `lent`, the tensors hold no networks."""
    stored, loss = Stored(tensors), losses.from_json(document["loss"])
    reader = readers.from_json(_joined_columns(document["columns"], stored.left))
    row_shape = tuple(arguments.whole("row_shape", size, 1) for size in document["row_shape"])
    if loss.classifies and row_shape != loss.row_shape(classes.shape):
        raise ValueError("its classes do not match its outputs")
    width = loss.width(classes, row_shape)
    center = stored.reals("target.center", width).numpy()
    scale = stored.reals("target.scale", 1 if loss.classifies else width).numpy()
    if not (scale > 0).all():
        raise ValueError("its target's scale is not positive")
    target = Target(loss, center, scale, bool(document["had_offset"]), float(document["spread"]))
    if "target.class_weights" in stored:
        factors = stored.reals("target.class_weights", len(classes)).numpy()
        if not (factors.min() >= 0 and 0 < factors.sum() < np.inf):
            raise ValueError("its class weights are out of range")
        target = replace(target, class_weights=factors)
    architectures = [architecture_from_json(each) for each in document["architectures"]]
    offsets = document["offset_columns"]
    return Fitted(
        reader=reader,
        target=target,
        architectures=architectures,
        committee=Committee.load(stored, architectures, target.n_outputs) if lent is None else None,
        history=document["history"],
        classes=classes,
        row_shape=row_shape,
        offset_columns=None if offsets is None else OffsetColumns.from_json(offsets),
        lent=lent,
        review=document.get("review") and _review(len(reader.names), **document["review"]),
    )


def _review(
    n_columns: int, metric: Any, score: Any, families: Any, importances: Any, constant: Any
) -> Review:
    if len(importances) != n_columns:
        raise ValueError("its importances do not match its columns")
    return Review(
        str(metric),
        None if score is None else float(score),
        {name: (int(folds), float(own)) for name, (folds, own) in families.items()},
        [arguments.real("an importance", share, 0, 2) for share in importances],
        [arguments.whole("a constant column", j, 0, n_columns - 1) for j in constant],
    )
