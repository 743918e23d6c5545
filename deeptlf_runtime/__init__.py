"""Tree models from any library, on NumPy and native kernels."""

from .model import TreeModel
from .version import __version__ as __version__

__all__ = ["TreeModel"]
