"""Time, peak memory, and the limits of the machine."""

import ctypes
import functools
import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Call = Callable[[], object]


def seconds(calls: Mapping[str, Call], device: str, budget: float = 1.0) -> dict[str, float]:
    """The time of each call, spending about `budget` seconds on each.

    On a GPU it is the device's own time: the median of replays of a graph, each with a cold L2
    cache. A shared CPU slows for seconds on end, so there the calls take turns, and each is given
    its shortest time.
    """
    if device == "cuda":
        from triton.testing import do_bench

        def replayed(call: Call) -> float:
            graph = _captured(call)
            return do_bench(graph.replay, rep=200 * budget, return_mode="median") / 1e3

        return {name: replayed(call) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    turns = max(round(10 * budget), 3)
    for _ in range(turns):
        for name, call in calls.items():
            end = time.perf_counter() + budget / turns
            while True:
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
                if start + samples[name][-1] > end:
                    break
    return {name: min(times) for name, times in samples.items()}


def _captured(call: Call) -> torch.cuda.CUDAGraph:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # whatever compiles or caches must do so outside the capture
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph


def apart(call: Call, device: str) -> dict[str, float]:
    """Seconds on the device alone, and those of `on_the_host`."""
    return {"device": seconds({"": call}, device, 0.3)[""]} | on_the_host(call, device)


def on_the_host(call: Call, device: str) -> dict[str, float]:
    """The least seconds until the call returns, and until its result is there."""
    wait, host, whole = torch.get_device_module(device).synchronize, list[float](), list[float]()
    end = time.perf_counter() + 0.2
    while not host or time.perf_counter() < end:
        wait()
        start = time.perf_counter()
        call()
        host.append(time.perf_counter() - start)
        wait()
        whole.append(time.perf_counter() - start)
    return {"host": min(host), "whole": min(whole)}


def peak_bytes(call: Call, device: str) -> int:
    """What a call adds to the memory in use, results included. On a CPU this needs Linux."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    # Resident memory, since PyTorch's profiler would miss the kernels' own scratch.
    def status(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    result = call()
    peak = max(status("VmHWM"), status("VmRSS"))
    del result
    return max(peak - before, 0)


def kept_bytes(forward: Call) -> int:
    """The memory that autograd holds between the two passes, inputs included."""
    storages: dict[int, int] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = forward()
    del result
    return sum(storages.values())


@functools.cache
def flops(device: str, tensor_cores: bool = False) -> float:
    """Operations a second in a large float32 product.

    Tensor cores, where the GPU has them for TF32, need three products for float32's accuracy.
    """
    if tensor_cores and device == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
        usual = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            return flops.__wrapped__(device) / 3
        finally:
            torch.set_float32_matmul_precision(usual)
    n = 4096 if device == "cuda" else 1536
    a, b = torch.randn(2, n, n, device=device)
    product = torch.empty_like(a)
    calls: dict[str, Call] = {"blas": lambda: torch.mm(a, b, out=product)}
    if device == "cpu":
        # NumPy's BLAS is the faster on some processors.
        calls["numpy"] = lambda: a.numpy() @ b.numpy()
    return 2 * n**3 / min(seconds(calls, device).values())


def seconds_to_move(n_bytes: float, device: str) -> float:
    """The time to only write that many bytes, or to read half and write half, if that is less."""
    both = torch.ones(2, int(n_bytes) // 8, device=device)
    source, target = both
    calls: dict[str, Call] = {"fill": lambda: both.fill_(1), "copy": lambda: target.copy_(source)}
    return min(seconds(calls, device, 0.3).values())


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()
