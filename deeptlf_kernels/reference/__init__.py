"""Each operator in plain PyTorch: its specification, and what runs where there is no kernel."""

from .encode import encode, unpack
from .neurotree import leaf_weights, neurotree
from .tree_linear import tree_linear

__all__ = ["encode", "leaf_weights", "neurotree", "tree_linear", "unpack"]
