"""The operators as modules."""

from .neurotree import NeuroTree
from .tree_linear import TreeLinear

__all__ = ["NeuroTree", "TreeLinear"]
