"""What the launchers ask of PyTorch, and the two things that differ in Triton's interpreter."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

H100_MULTIPROCESSORS = 132


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return H100_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def tf32_allowed() -> bool:
    # The older switches set this too, whereas reading them raises once the newer ones are used.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cdiv(count: int, size: int) -> int:
    # triton.cdiv costs microseconds a call on the host.
    return -(-count // size)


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
