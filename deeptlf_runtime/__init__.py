"""Tree models from any library, on NumPy and native kernels."""

from .version import __version__ as __version__
