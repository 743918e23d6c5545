"""The operators as modules."""

from .hard_forest import HardForest
from .neurotree import NeuroTree
from .soft_forest import SoftForest
from .tree_linear import TreeLinear

__all__ = ["HardForest", "NeuroTree", "SoftForest", "TreeLinear"]
