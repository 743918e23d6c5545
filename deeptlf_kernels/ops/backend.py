"""Which kernels this machine and this build can run."""

import functools
import importlib.util
import os
import warnings

import torch  # loads the library that _C links against

from .. import _C

_requested = os.environ.get("DEEPTLF_CPU", "")
TRITON_ON_CPU = _requested == "triton"

if TRITON_ON_CPU:
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("DEEPTLF_CPU=triton needs TRITON_INTERPRET=1")
elif _requested:
    if _requested not in _C.instruction_sets():
        raise RuntimeError(
            f"DEEPTLF_CPU={_requested} is not available; this machine has "
            f"{', '.join(_C.instruction_sets())}"
        )
    _C.use_instruction_set(_requested)


def cpu_backend() -> str:
    """The instruction set in use: "avx512", "avx2" or "baseline"; or "triton" if so forced."""
    return "triton" if TRITON_ON_CPU else _C.instruction_set()


@functools.cache
def has_triton(device: torch.device | None = None) -> bool:
    """Whether the Triton kernels run on `device`, or the current GPU. If not, say so once."""
    if importlib.util.find_spec("triton") is None:
        reason = "Triton is not installed"
    elif device is not None and device.type == "cpu":
        return True
    elif torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        # They hold NVIDIA assembly, and without TF32 tensor cores they take minutes to compile.
        reason = "The Triton kernels need an NVIDIA GPU of compute capability 8.0 or newer"
    else:
        return True
    warnings.warn(f"{reason}, so soft trees on CUDA tensors run in plain PyTorch", stacklevel=2)
    return False


@functools.cache
def has_cuda_kernels() -> bool:
    """Whether the build has the CUDA kernels. If not, say so once."""
    if not _C.has_cuda:
        warnings.warn(
            "deeptlf_kernels was built without CUDA, so forests on CUDA tensors run in plain "
            "PyTorch; reinstall it with nvcc on PATH",
            stacklevel=2,
        )
    return _C.has_cuda
