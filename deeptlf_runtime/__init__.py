"""Tree models from any library, on NumPy and native kernels."""
