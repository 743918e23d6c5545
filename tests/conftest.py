import os
import signal

import pytest
import torch

from deeptlf_kernels import _C
from deeptlf_runtime import _native

GPUS = ["cuda"] if torch.cuda.is_available() else []
# A rehearsal of `tools.gpu_check` runs the GPU's tests on the CPU.
REHEARSAL = bool(os.environ.get("DEEPTLF_REHEARSAL"))

if not GPUS:
    # Triton reads this when a kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")
# A shell starts a background job deaf to Ctrl-C, and some tests press it.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m gpu` selects the tests that use a GPU. Without one, those that need it are skipped."""
    stand_ins = ("cpu", _C.instruction_set()) if REHEARSAL else ("cuda",)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        needs_it = item.get_closest_marker("gpu") or ("gpu" in item.fixturenames and not REHEARSAL)
        if needs_it and not GPUS:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if {"gpu", "triton_device"} & set(item.fixturenames) or any(
            parameters.get(name) in stand_ins for name in ("device", "backend")
        ):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture
def gpu():
    """For a test that needs a GPU, but that can be rehearsed without. Others are marked `gpu`."""
    torch.manual_seed(0)
    return "cuda" if GPUS else "cpu"


@pytest.fixture
def triton_device():
    """The GPU if there is one, and otherwise the CPU, where Triton is interpreted."""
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
    for module in (_C, _native):
        module.use_instruction_set(usual if request.param == "cuda" else request.param)
    yield "cuda" if request.param == "cuda" else "cpu"
    for module in (_C, _native):
        module.use_instruction_set(usual)


@pytest.fixture
def set_threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)
