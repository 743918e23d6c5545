"""Triton kernels and their launchers. Import this package only when a kernel is about to run."""
