"""The setuptools back end, asking for PyTorch only when the target environment lacks it.

The build needs nothing from PyTorch but its stable headers and one library to link against.
Listing it as a build requirement would download a second copy, of several gigabytes.
"""

import os
import sysconfig
from pathlib import Path
from typing import Any

from setuptools.build_meta import *  # noqa: F403

# pip hides the environment's packages from imports during a build, but not from the file system.
_INSTALLED = Path(sysconfig.get_path("platlib")) / "torch"
if (_INSTALLED / "include/torch/csrc/stable/tensor_struct.h").exists():
    os.environ.setdefault("DEEPTLF_TORCH_ROOT", str(_INSTALLED))


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [] if "DEEPTLF_TORCH_ROOT" in os.environ else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_wheel
