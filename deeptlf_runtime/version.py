"""The version of both packages, and the check that pip has not mixed two of them."""

import sys
from pathlib import Path

__version__ = "0.2.0"


def _installed(distribution: str) -> str | None:
    """Its version, from the name of pip's record, since `importlib.metadata` is slow to import."""
    records = (path for at in sys.path for path in Path(at).glob(f"{distribution}-*.dist-info"))
    return next((path.stem.partition("-")[2] for path in records), None)


# Both distributions write this package, so the later install overwrites the earlier's files.
_kernels, _runtime = _installed("deeptlf_kernels"), _installed("deeptlf_runtime")
if _kernels and _runtime and _kernels != _runtime:
    raise ImportError(
        f"deeptlf-kernels {_kernels} and deeptlf-runtime {_runtime} are both installed, and "
        "they share files. Run `pip uninstall deeptlf-kernels deeptlf-runtime`, then install "
        "just one: deeptlf-kernels includes the runtime."
    )
