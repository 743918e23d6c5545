"""Tree models from any library, on NumPy and native kernels."""

import os

from . import _native
from .model import TreeModel
from .version import __version__ as __version__

__all__ = ["TreeModel"]

# "triton" concerns only the PyTorch operators.
if (_requested := os.environ.get("DEEPTLF_CPU")) and _requested != "triton":
    if _requested not in _native.instruction_sets():
        raise RuntimeError(
            f"DEEPTLF_CPU={_requested} is not available; this machine has "
            f"{', '.join(_native.instruction_sets())}"
        )
    _native.use_instruction_set(_requested)
