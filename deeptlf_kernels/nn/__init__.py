"""The operators as modules."""

from .neurotree import NeuroTree
from .soft_forest import SoftForest
from .tree_linear import TreeLinear

__all__ = ["NeuroTree", "SoftForest", "TreeLinear"]
