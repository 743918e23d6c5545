"""Decision trees as PyTorch operators. Importing this package registers `torch.ops.deeptlf`."""

from importlib import import_module
from typing import Any

from . import reference
from .forest import Forest
from .nn import NeuroTree, SoftForest, TreeLinear
from .ops import (
    NeuroTreeFunction,
    cpu_backend,
    encode,
    leaf_weights,
    neurotree,
    soft_forest,
    tree_linear,
    unpack,
)

__version__ = "0.1.0"

# Name to module. These need scikit-learn, which is slow to import, so they load on first use.
_LAZY: dict[str, str] = {
    "TreeDrivenEncoder": ".estimators.encoder",
    "DeepTLFClassifier": ".estimators.deeptlf",
    "DeepTLFRegressor": ".estimators.deeptlf",
    "HybridClassifier": ".estimators.hybrid",
    "HybridRegressor": ".estimators.hybrid",
    "NeuroTreeClassifier": ".estimators.neurotree",
    "NeuroTreeRegressor": ".estimators.neurotree",
    "load": ".estimators.saving",
}

__all__ = [
    "Forest",
    "NeuroTree",
    "NeuroTreeFunction",
    "SoftForest",
    "TreeLinear",
    "cpu_backend",
    "encode",
    "leaf_weights",
    "neurotree",
    "reference",
    "soft_forest",
    "tree_linear",
    "unpack",
    *_LAZY,
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
