"""The setuptools back end, run on a copy of this folder with the runtime's sources beside it.

The sources lie one folder up, where setuptools will not look. An sdist already has them.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from setuptools import build_meta

HERE = Path(__file__).resolve().parent
SHARED = ("setup.py", "CMakeLists.txt", "csrc", "deeptlf_runtime")
BUILT = shutil.ignore_patterns("*.so", "__pycache__", "dist")


@contextlib.contextmanager
def _in_a_whole_tree() -> Iterator[None]:
    if (HERE / "deeptlf_runtime").is_dir():
        yield
        return
    with tempfile.TemporaryDirectory() as tree, contextlib.chdir(tree):
        shutil.copytree(HERE, tree, ignore=BUILT, dirs_exist_ok=True)
        for source in (HERE.parent / name for name in SHARED):
            if source.is_dir():
                shutil.copytree(source, source.name, ignore=BUILT)
            else:
                shutil.copy(source, source.name)
        yield


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    out = str(Path(wheel_directory).resolve())
    with _in_a_whole_tree():
        return build_meta.build_wheel(out, config_settings)


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:
    out = str(Path(sdist_directory).resolve())
    with _in_a_whole_tree():
        return build_meta.build_sdist(out, config_settings)
