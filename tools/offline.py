"""Compile kernels for a GPU that is not there, and read what they would use of it."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from deeptlf_kernels.ops.triton import runtime

from . import loops, wgmma

CSRC = Path(__file__).parents[1] / "csrc"


class Kernel(NamedTuple):
    name: str
    registers: int
    # Bytes: of shared memory for each block, and of stack for each thread. Spills go to the stack.
    shared: int
    stack: int
    # Instructions that write to an operand of a product in flight.
    overwrites: list[str]
    # The instructions that take a row down one level of a numeric tree, if it has such a loop.
    level: float | None = None


class _AbsentGpu:
    """As much of a driver as Triton needs to specialise and compile a kernel."""

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_device(self) -> int:
        # Triton keeps its kernels and their target by device.
        return self.architecture

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)


def compile_triton(
    launcher: Callable[[], object], architecture: int, only: Collection[str] | None = None
) -> list[Kernel]:
    """Call the launcher, stopping each launch once Triton's own code has compiled it."""
    compiled = {}
    run = triton.JITFunction.run

    def compile_only(self: triton.JITFunction, *args: Any, **kwargs: Any) -> None:
        if only is None or self.__name__ in only:
            kernel = run(self, *args, **kwargs | {"warmup": True})
            compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(_AbsentGpu(architecture))
    card = runtime.Card(architecture, runtime.H100.multiprocessors)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(runtime, "card", lambda device: card),
    ):
        launcher()
    return [_read_triton(kernel) for kernel in compiled.values()]


def _read_triton(compiled: Any) -> Kernel:
    cubin = compiled.asm["cubin"]
    has_wgmma = compiled.metadata.target.arch == 90
    overwrites = wgmma.overwrites(_dump(cubin, "-sass")) if has_wgmma else []
    return _read(cubin)[0]._replace(shared=compiled.metadata.shared, overwrites=overwrites)


def compile_cuda(source: Path, architecture: int) -> list[Kernel]:
    """The kernels of a .cu file. Their launchers size their shared memory, so it shows as 0."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        options = [
            "-std=c++20",
            "-O3",
            "-cubin",
            f"-arch=sm_{architecture}",
            "-Werror=all-warnings",
        ]
        subprocess.run(["nvcc", *options, f"-I{CSRC}", source, "-o", file.name], check=True)
        cubin = Path(file.name).read_bytes()
    kernels = _read(cubin)
    sass = _dump(cubin, "-sass") if source.stem == "hard_forest" else ""
    code = {text.split()[0]: text for text in sass.split("Function : ")[1:]}
    names = _output(["c++filt", "-p", *(kernel.name for kernel in kernels)]).splitlines()
    return [
        kernel._replace(
            name=name.replace("deeptlf::cuda::", ""),
            shared=0,
            level=level(code.get(kernel.name, "")),
        )
        for kernel, name in zip(kernels, names, strict=True)
    ]


def level(sass: str) -> float | None:
    """The instructions for each edge in the numeric loop of `walk_packed`, branch included.

    Only `read_if` loads through the read-only path. The loop for categories also loads from sets.
    """
    levels = [
        len(loop) / edges
        for loop in loops.innermost(sass, loops.SASS)
        if (edges := loops.count(loop, r"LDG\S*\.64\S*\.CONSTANT"))
        and edges == loops.count(loop, "LDG")
    ]
    return max(levels, default=None)


def _dump(cubin: bytes, option: str) -> str:
    """What `cuobjdump` prints: "-sass" gives the instructions."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return _output([triton.knobs.nvidia.cuobjdump.path, option, file.name])


def _read(cubin: bytes) -> list[Kernel]:
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    return [
        Kernel(name, int(registers), int(shared), int(stack), [])
        for name, registers, stack, shared in re.findall(pattern, _dump(cubin, "-res-usage"))
    ]


def _output(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
