import os

import pytest
import torch

from deeptlf_kernels import _C

GPUS = ["cuda"] if torch.cuda.is_available() else []

if not GPUS:
    # Triton reads this when a kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture
def triton_device():
    return "cuda" if GPUS else "cpu"


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[*_C.instruction_sets(), *GPUS])
def backend(request):
    """A device, once for each set of kernels that this machine can run."""
    torch.manual_seed(0)
    usual = _C.instruction_set()
    _C.use_instruction_set(usual if request.param == "cuda" else request.param)
    yield "cuda" if request.param == "cuda" else "cpu"
    _C.use_instruction_set(usual)


@pytest.fixture
def set_threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)
