"""`python -m deeptlf_kernels`: versions, and each operator's back end checked against its twin."""

import platform
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

import deeptlf_kernels as dk

from . import _C
from .ops.backend import has_triton

_IN_TRITON = ("leaf_weights", "neurotree")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _backend(name: str, device: str) -> str:
    if device == "cpu":
        return dk.cpu_backend() if name in _IN_TRITON else _C.instruction_set()
    if name in _IN_TRITON:
        return "triton" if has_triton(torch.device(device)) else "plain PyTorch"
    return "cuda" if _C.has_cuda else "plain PyTorch"


def _samples(device: str) -> dict[str, list[Any]]:
    def trained(*shape: int) -> Tensor:
        return torch.rand(shape, device=device, requires_grad=True)

    n = 300
    forest = dk.Forest.from_arrays(torch.randint(7, (n,)), torch.rand(n), torch.rand(n) < 0.5)
    forest, x = forest.to(device), torch.rand(100, 7, device=device)
    x[::3, 2] = torch.nan
    return {
        "encode": [x, forest],
        "unpack": [dk.reference.encode(x, forest), n],
        "tree_linear": [x, forest, trained(n, 64), trained(64)],
        "leaf_weights": [trained(100, 3, 15)],
        "neurotree": [trained(100, 7), trained(3, 15, 7), trained(3, 15), trained(3, 16, 2)],
        "soft_forest": [x, forest, trained(n), trained(n), trained(2 * n, 2)],
        "leaf_index": [x, forest],
        "hard_forest": [x, forest, trained(2 * n, 2), trained(2)],
        "tree_shap": [x, forest, trained(2 * n, 2).detach(), trained(2 * n).detach()],
    }


def _results(operator: Callable[..., Tensor], args: list[Any]) -> list[Tensor]:
    out = operator(*args)
    trained = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    return [out, *torch.autograd.grad(out.square().sum(), trained)] if trained else [out]


def _agrees(name: str, args: list[Any]) -> bool:
    ours, twin = (_results(getattr(source, name), args) for source in (dk, dk.reference))
    return all(
        (a - b).abs().max() <= 1e-3 * b.abs().max() if a.is_floating_point() else a.equal(b)
        for a, b in zip(ours, twin, strict=True)
    )


def build() -> str:
    cuda = "with CUDA" if _C.has_cuda else "without CUDA, which needs nvcc 12 or newer"
    return f"deeptlf_kernels {dk.__version__}, built {cuda}"


def main() -> int:
    print(build())
    others = (f"{name} {_version(name)}" for name in ("torch", "triton", "xgboost", "scikit-learn"))
    print(f"Python {platform.python_version()}, {', '.join(others)}")
    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    if torch.cuda.is_available():
        devices["cuda"] = torch.cuda.get_device_name()
    torch.manual_seed(0)
    verdicts = []
    for device, description in devices.items():
        print(f"\n{device}: {description}")
        for name, args in _samples(device).items():
            verdicts.append(_agrees(name, args))
            print(f"  {name:14}{_backend(name, device):15}{'ok' if verdicts[-1] else 'MISMATCH'}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
