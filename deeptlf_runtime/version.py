"""The version of both packages, and the check that pip has not mixed two of them."""

import os
import sys

__version__ = "0.2.0"
_DISTRIBUTIONS = ("deeptlf_kernels", "deeptlf_runtime")


def _refuse_mixed_versions() -> None:
    """Both distributions write this package, so the later install overwrites the earlier's files.

    It reads the names of pip's records, since `importlib.metadata` is slow to import.
    """
    found: dict[str, str] = {}
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        for entry in entries:
            if entry.endswith(".dist-info") and entry.startswith(_DISTRIBUTIONS):
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                found.setdefault(name, version)
    kernels, runtime = (found.get(name) for name in _DISTRIBUTIONS)
    if kernels and runtime and kernels != runtime:
        raise ImportError(
            f"deeptlf-kernels {kernels} and deeptlf-runtime {runtime} are both installed, and "
            "they share files. Run `pip uninstall deeptlf-kernels deeptlf-runtime`, then install "
            "just one: deeptlf-kernels includes the runtime."
        )


_refuse_mixed_versions()
