"""The operators: signatures, shape rules, autograd, and the choice of kernel."""

from .backend import cpu_backend
from .encode import encode, unpack
from .hard_forest import hard_forest, leaf_index
from .leaf_weights import leaf_weights
from .neurotree import NeuroTreeFunction, neurotree
from .onnx import register_forms
from .soft_forest import soft_forest
from .tree_linear import tree_linear
from .tree_shap import tree_shap

__all__ = [
    "NeuroTreeFunction",
    "cpu_backend",
    "encode",
    "hard_forest",
    "leaf_index",
    "leaf_weights",
    "neurotree",
    "soft_forest",
    "tree_linear",
    "tree_shap",
    "unpack",
]

register_forms()
