"""Each operator in plain PyTorch: its specification, and what runs where there is no kernel."""

from .encode import encode, unpack
from .hard_forest import hard_forest, leaf_index
from .neurotree import leaf_weights, neurotree
from .soft_forest import soft_forest
from .tree_linear import tree_linear
from .tree_shap import tree_shap

__all__ = [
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
