"""What `device="auto"` means: a GPU on which both kinds of kernel have just run, or the CPU."""

import functools
import warnings

import torch

from . import backend
from .encode import unpack
from .leaf_weights import leaf_weights


def auto_device(index: int | None = None) -> torch.device:
    """The GPU with this index, or the current one, if it serves. If not, say once why."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    tried = torch.cuda.current_device() if index is None else index
    return torch.device(("cuda" if index is None else f"cuda:{index}") if _serves(tried) else "cpu")


@functools.cache
def _serves(index: int) -> bool:
    device = torch.device("cuda", index)
    try:
        reason = backend.why_no_cuda_kernels() or backend.why_no_triton(device) or _try(device)
    # An old driver, a missing C compiler and a full GPU each raise an error of another type.
    except Exception as error:
        reason = f"a trial launch raised {type(error).__name__}: {error}"
    if reason:
        warnings.warn(f'device="auto" takes the CPU rather than {device}: {reason}', stacklevel=4)
    return not reason


def _try(device: torch.device) -> str | None:
    """Launch one CUDA kernel and one Triton kernel, and say what is wrong with their results."""
    bits = unpack(torch.tensor([[0b101]], dtype=torch.int32, device=device), 3)
    shares = leaf_weights(torch.tensor([[[0.25]]], dtype=torch.float32, device=device))
    results = [*bits.flatten().tolist(), *shares.flatten().tolist()]
    return None if results == [1, 0, 1, 0.25, 0.75] else "a trial launch gave wrong results"
