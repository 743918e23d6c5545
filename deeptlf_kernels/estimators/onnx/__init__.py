"""`export_onnx`: a fitted estimator as one ONNX file, tried in ONNX Runtime before it is kept."""

import copy
import importlib.util
import json
import os
import threading
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..fitting.fitted import Fitted
from ..networks.columns import Normalizer
from ..networks.committee import Rescale
from ..storage import model_file
from ..tables.readers import SourceReader
from ..tables.schema import Schema

TOLERANCE = 1e-4
_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_PROBE_ROWS = 512
# PyTorch's exporter keeps its state, and changes warning filters, for the whole process.
_EXPORTING = threading.Lock()


def export(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    if absent := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"export_onnx needs the onnx extra: pip install {' '.join(absent)}"
        )
    path = os.fspath(path)
    with _EXPORTING:
        data = _checked_model(fitted.taken_back())
    model_file.write_bytes(path, data)


def _checked_model(fitted: Fitted) -> bytes:
    from . import graph

    classifies = fitted.target.loss.classifies
    given = _probe_rows(fitted)
    schema = fitted.reader if isinstance(fitted.reader, Schema) else None
    if schema and (texts := [column.name for column in schema.columns if column.kind == "text"]):
        raise ValueError(
            f"cannot export to ONNX: the columns {texts} are read as words. Fit without them, or "
            "with text_features=[], which reads them as labels."
        )
    x = given[:, : len(schema.columns)] if schema else given
    with torch.no_grad():
        exact, fast = (_Exported(fitted, schema, t) for t in (torch.float64, torch.float32))
        expected = exact(x).numpy()
        # Float32 is several times faster, but too coarse for a target in the thousands.
        predictor = fast if _error(fast(x).numpy(), expected) < TOLERANCE / 10 else exact
    output = "probabilities" if classifies else "prediction"
    model = graph.to_model(predictor, x[:3].clone(), output, given.shape[1])
    model.producer_name = "deeptlf_kernels"
    for key, value in _metadata(fitted, classifies).items():
        text = json.dumps(value, ensure_ascii=False, default=str)
        model.metadata_props.add(key=key, value=text.encode(errors="backslashreplace"))
    data = model.SerializeToString()
    if not (error := _error(_run(data, given), expected)) <= TOLERANCE:
        raise ValueError(
            f"cannot export to ONNX: on trial rows ONNX Runtime differs from the estimator by "
            f"{error:.2g}, and the limit is {TOLERANCE:g}"
        )
    return data


class _Exported(torch.nn.Module):
    """`predict_proba` or `predict` from X's own columns, with the networks running in `dtype`."""

    def __init__(self, fitted: Fitted, schema: Schema | None, dtype: torch.dtype) -> None:
        super().__init__()
        target = fitted.target
        self.module = copy.deepcopy(fitted.module).to("cpu", dtype).eval().requires_grad_(False)
        self.target, self.schema = target, schema
        self.row_shape = fitted.classes.shape if target.loss.classifies else fitted.row_shape
        # Kept apart where it can be, so that it is in float64.
        self.rescale = (
            torch.nn.Identity() if fitted.committee is None else Rescale(*target.rescaling)
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.schema and (parts := list(self.schema.calendar_parts(x, torch))):
            x = torch.cat([x, torch.stack(parts, 1).float()], 1)
        if self.schema and self.schema.combined:
            x = torch.cat([x, *self.schema.combined.columns(x, torch)], 1)
        margin = self.rescale(self.module(x).double())[:, : len(self.target.center)]
        return self.target.prediction(margin).reshape(-1, *self.row_shape)


def _probe_rows(fitted: Fitted) -> Tensor:
    """Rows of values on and between training quantiles, known codes, gaps, and far outliers."""
    reader = fitted.reader
    normalizers = [part for part in fitted.module.modules() if isinstance(part, Normalizer)]
    rng, shape = np.random.default_rng(0), (_PROBE_ROWS, len(reader.n_labels))
    x = rng.normal(size=shape) * 10 ** rng.uniform(-1, 4, shape)
    for j, knots in (
        pair for n in normalizers for pair in zip(n.numbers.tolist(), n.knots.tolist(), strict=True)
    ):
        places = rng.uniform(0, len(knots) - 1, _PROBE_ROWS - _PROBE_ROWS // 8)
        places[::2] = places[::2].round()
        x[_PROBE_ROWS // 8 :, j] = np.interp(places, np.arange(len(knots)), knots)
    for j, count in enumerate(reader.n_labels):
        if count:
            x[:, j] = rng.integers(count, size=_PROBE_ROWS)
    x[rng.random(shape) < 0.1] = np.nan
    wide = isinstance(reader, SourceReader) and reader.rules.conventions.keeps_float64
    return torch.from_numpy(x if wide else x.astype(np.float32))


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference; relative, times a million, where the prediction is beyond that."""
    with np.errstate(invalid="ignore"):
        error = abs(found - expected) / np.maximum(abs(expected) * 1e-6, 1)
    return float(np.where(found == expected, 0, error).max())


def _run(model: bytes, x: Tensor) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": x.numpy()})[0]


def _metadata(fitted: Fitted, classifies: bool) -> dict[str, Any]:
    reader, names = fitted.reader, fitted.reader.names
    if isinstance(reader, Schema):
        categories: dict[str, Any] = {c.name: c.labels for c in reader.columns if c.labels}
        numbers: dict[str, Any] = {
            c.name: {"kind": c.kind, "origin": c.origin, "scale": c.scale}
            for c in reader.columns
            if not c.labels
        }
    else:
        rules = cast(SourceReader, reader).rules
        names = rules.tensor_names(names)
        labels = rules.labels.items()
        categories = {
            names[j]: [None if code == reader.missing else label for code, label in enumerate(held)]
            for j, held in labels
            if j not in rules.doubtful
        }
        kinds = dict.fromkeys(rules.ignored, "empty")
        kinds |= dict.fromkeys(range(rules.n_features, rules.width), "derived")
        numbers = {
            name: {"kind": kinds.get(j, "number"), "origin": 0.0, "scale": 1.0}
            for j, name in enumerate(names)
            if name not in categories
        }
    metadata: dict[str, Any] = {"column_names": names, "categories": categories, "numbers": numbers}
    if reader.missing is not None:
        metadata["missing"] = reader.missing
    return metadata | ({"classes": fitted.classes.tolist()} if classifies else {})
