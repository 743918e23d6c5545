"""Which kernels this machine and this build can run."""

import functools
import importlib.util
import os
import warnings

import torch  # loads the library that _C links against

from deeptlf_runtime import _native

from .. import _C

OLDEST_GPU = (7, 5)

TRITON_ON_CPU = os.environ.get("DEEPTLF_CPU") == "triton"

if TRITON_ON_CPU and os.environ.get("TRITON_INTERPRET") != "1":
    raise RuntimeError("DEEPTLF_CPU=triton needs TRITON_INTERPRET=1")
_C.use_instruction_set(_native.instruction_set())  # which follows DEEPTLF_CPU


def cpu_backend() -> str:
    """The instruction set that the CPU kernels use.

    Returns
    -------
    str
        "avx512", "avx2" or "baseline"; or "triton" under `DEEPTLF_CPU=triton`.

    Examples
    --------
    >>> import deeptlf_kernels as dk
    >>> dk.cpu_backend() in ("avx512", "avx2", "baseline", "triton")
    True
    """
    return "triton" if TRITON_ON_CPU else _C.instruction_set()


def why_no_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    # The kernels hold NVIDIA assembly.
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_GPU
    ):
        return "the kernels need an NVIDIA GPU of compute capability 7.5 or newer"
    return None


def why_no_cuda_kernels() -> str | None:
    if _C.has_cuda:
        return None
    return "deeptlf_kernels was built without CUDA (reinstall it with nvcc 12 or newer on PATH)"


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether the Triton kernels serve `device`. If not, say so once."""
    if reason := why_no_triton(device):
        warnings.warn(f"Soft trees on CUDA tensors run in plain PyTorch: {reason}", stacklevel=2)
    return not reason


@functools.cache
def has_cuda_kernels() -> bool:
    """Whether the build has the CUDA kernels. If not, say so once."""
    if reason := why_no_cuda_kernels():
        warnings.warn(f"Forests on CUDA tensors run in plain PyTorch: {reason}", stacklevel=2)
    return not reason
