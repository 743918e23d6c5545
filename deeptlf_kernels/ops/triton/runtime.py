"""How a kernel is launched, what that asks of PyTorch, and what differs in Triton's interpreter."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Card(NamedTuple):
    """A GPU, as far as tiles and grids depend on it. Architecture 75 is sm_75."""

    architecture: int
    multiprocessors: int


H100 = Card(90, 132)


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


class Launch:
    """A kernel with its grid and all its arguments but the tensors, which come first.

    Triton spends far longer finding the compiled kernel for a call than launching it. With the
    device, the dtypes and the numbers fixed, as the caller must keep them, only the tensors'
    alignment can change what it finds.
    """

    def __init__(
        self, kernel: triton.JITFunction, grid: tuple[int, ...], *numbers: object, **options: object
    ) -> None:
        self.kernel, self.grid, self.numbers = kernel, (*grid, 1, 1)[:3], numbers
        self.options = options | {"enable_fp_fusion": True}
        self.found: dict[tuple[int, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        alignment = tuple([address % 16 for address in addresses])
        if run := self.found.get(alignment):
            run(*addresses, *self.numbers)
        # The interpreter compiles nothing.
        elif compiled := self.kernel[self.grid](*tensors, *self.numbers, **self.options):
            self.found[alignment] = compiled[self.grid]


def tf32_allowed() -> bool:
    # The older switches set this too, whereas reading them raises once the newer ones are used.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def cdiv(count: int, size: int) -> int:
    # triton.cdiv costs microseconds a call on the host.
    return -(-count // size)


@triton.jit
def of_member(pointers: tl.tuple, strides: tl.tuple) -> tl.tuple:
    """The grid's second dimension is the members of a stack. With no stack, `strides` is None."""
    if strides is not None:
        member = tl.program_id(1).to(tl.int64)
        moved = (pointers[0] + member * strides[0],)
        for i in tl.static_range(1, len(pointers)):
            moved += (pointers[i] + member * strides[i],)  # type: ignore[assignment]
        pointers = moved
    return pointers


if triton.knobs.runtime.interpret:

    def span(start: Any, stop: Any, step: Any = 1, **hints: int) -> Iterator[Any]:
        # Triton 3.6 cannot interpret a range with run-time bounds, and never pipelines a `while`.
        while start < stop:
            yield start
            start += step

    def reciprocal(value: tl.tensor) -> tl.tensor:
        return 1.0 / value

else:
    span = tl.range

    @triton.jit
    def reciprocal(value: tl.tensor) -> tl.tensor:
        # One instruction, good to an ulp. A division adds four more to rescale denormals.
        if value.dtype == tl.float32:
            return tl.inline_asm_elementwise(
                "rcp.approx.ftz.f32 $0, $1;", "=f,f", [value], tl.float32, is_pure=True, pack=1
            )
        else:
            return 1.0 / value
