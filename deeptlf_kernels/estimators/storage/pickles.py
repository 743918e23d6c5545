"""A fitted model inside a pickle: the model file's document and arrays, and no class of ours.

Arrays also keep `multiprocessing` from moving the model's tensors to shared memory.
"""

import json
from dataclasses import replace
from typing import Any

import torch

from ..fitting.fitted import Fitted
from ..networks.committee import training_state
from ..serving.predictor import CPU, device_of, fork_safe, one_thread
from . import model_file, models


def pack(fitted: Fitted) -> dict[str, Any]:
    """A `module_` of which a model file would lose anything is left to be pickled as it is."""
    with fork_safe():
        core = fitted.taken_back()
        if fitted.committee is None and core.committee is not None:
            restored = core.on_link_scale(core.committee)
            core = core if training_state(restored) == training_state(fitted.module) else fitted
        document, tensors = models.describe(core)
        return {
            "format_version": model_file.FORMAT_VERSION,
            "model": json.dumps(document),
            "tensors": {name: tensor.numpy(force=True) for name, tensor in tensors.items()},
            "classes": core.classes,
            "oof": core.oof,
            "device": str(device_of(core.module)),
            "is_lent": fitted.committee is None,
            "module": core.lent if core.committee is None else None,
        }


def unpack(packed: dict[str, Any]) -> Fitted:
    model_file.require_known("the pickle", packed["format_version"])
    with one_thread():
        tensors = {name: torch.tensor(a, device=CPU) for name, a in packed["tensors"].items()}
        document = json.loads(packed["model"])
        fitted = models.rebuild(document, tensors, packed["classes"], packed["module"])
    fitted = replace(fitted, oof=packed.get("oof"))
    fitted.place(_if_present(packed["device"]))
    return fitted.lend() if packed["is_lent"] else fitted


def _if_present(device: str) -> torch.device:
    """A model that was fitted on a GPU opens on a machine without one."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError):
        return CPU
