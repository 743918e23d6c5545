"""The host's cost of a call to the Triton operators, measured without a GPU.

Everything runs as on an H100, down to Triton's own launcher, but on CPU tensors and with a CUDA
driver that returns at once. So the time leaves out the real driver's, and no result is computed.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import deeptlf_kernels as dk
from deeptlf_kernels.ops import backend


@contextlib.contextmanager
def stub_driver() -> Iterator[ctypes.c_int]:
    """Send CPU tensors to the compiled kernels, and give the count of launches.

    The driver stays loaded, so this is for a process of its own.
    """
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        subprocess.run(["cc", *options, source, "-o", library], check=True)
        launches = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "launches")
        triton.knobs.nvidia.libcuda_path = folder
        # Triton names more of the driver than it calls.
        sys.setdlopenflags(os.RTLD_LAZY)
        driver = CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        with mock.patch.object(backend, "TRITON_ON_CPU", True):
            yield launches


def neurotree_cost(launches: ctypes.c_int, repeats: int) -> tuple[int, float]:
    """The launches and the least seconds of a forward and backward pass, with all gradients."""
    layer, rows = dk.NeuroTree(28, 1, n_trees=64, depth=4), 65_536
    inputs = [torch.empty(rows, 28, requires_grad=True), *layer.parameters()]
    grad = torch.empty(rows, 1)

    def step() -> None:
        torch.autograd.grad(dk.neurotree(*inputs), inputs, grad)

    step()
    launches.value = 0
    seconds = min(timeit.repeat(step, number=10, repeat=repeats)) / 10
    return launches.value // (10 * repeats), seconds


def main() -> None:
    torch.set_num_threads(1)
    with stub_driver() as launches:
        count, seconds = neurotree_cost(launches, repeats=1000)
    print(f"PyTorch {torch.__version__}, Triton {triton.__version__}")
    print(f"neurotree forward and backward: {count} launches, {1e6 * seconds:.0f} µs on the host")


if __name__ == "__main__":
    main()
