"""Decision trees as PyTorch operators. Importing this package registers `torch.ops.deeptlf`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deeptlf_runtime import __version__ as __version__

from . import reference, released
from .forest import Forest
from .nn import HardForest, NeuroTree, SoftForest, TreeLinear
from .ops import (
    NeuroTreeFunction,
    cpu_backend,
    encode,
    hard_forest,
    leaf_index,
    leaf_weights,
    neurotree,
    soft_forest,
    tree_linear,
    tree_shap,
    unpack,
)

if TYPE_CHECKING:
    from .estimators.deeptlf import DeepTLFClassifier, DeepTLFRegressor
    from .estimators.encoder import TreeDrivenEncoder
    from .estimators.hybrid import HybridClassifier, HybridRegressor
    from .estimators.neurotree import NeuroTreeClassifier, NeuroTreeRegressor
    from .estimators.saving import load

released.register()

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
    "DeepTLFClassifier",
    "DeepTLFRegressor",
    "Forest",
    "HardForest",
    "HybridClassifier",
    "HybridRegressor",
    "NeuroTree",
    "NeuroTreeClassifier",
    "NeuroTreeFunction",
    "NeuroTreeRegressor",
    "SoftForest",
    "TreeDrivenEncoder",
    "TreeLinear",
    "cpu_backend",
    "encode",
    "hard_forest",
    "leaf_index",
    "leaf_weights",
    "load",
    "neurotree",
    "reference",
    "soft_forest",
    "tree_linear",
    "tree_shap",
    "unpack",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
