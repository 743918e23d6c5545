"""Builds the extension modules with CMake and Ninja. The metadata is in pyproject.toml.

deeptlf-runtime is built by this file too, from a tree that has no deeptlf_kernels.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
WITH_TORCH = (ROOT / "deeptlf_kernels").is_dir()
MODULES = ["deeptlf_runtime._native", *["deeptlf_kernels._C"] * WITH_TORCH]


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def dependencies() -> dict[str, Path]:
    """The folders that CMakeLists.txt asks for."""
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        raise SystemExit("The build needs a C++20 compiler: install g++ 11 or newer")
    folders = {}
    if pybind11 := package_folder("pybind11"):
        folders["PYBIND11_ROOT"] = pybind11
    if WITH_TORCH:
        torch = os.environ.get("DEEPTLF_TORCH_ROOT") or package_folder("torch")
        if torch is None:
            raise SystemExit("The build needs PyTorch: pip install 'torch>=2.11'")
        folders["TORCH_ROOT"] = Path(torch).resolve()
    return folders


def through_ccache(folders: dict[str, Path], build: Path) -> dict[str, object]:
    """ccache keys on paths, and pip's change with every build, so each gets a fixed link."""
    os.environ["CCACHE_BASEDIR"] = str(ROOT)
    for name, folder in folders.items():
        (build / name).symlink_to(folder)
    launchers = {f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("CXX", "CUDA")}
    return launchers | {name: build / name for name in folders}


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        (ROOT / "build").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
            build, folders = Path(folder), dependencies()
            options = {"CMAKE_BUILD_TYPE": "Release", "Python_EXECUTABLE": sys.executable}
            options |= through_ccache(folders, build) if shutil.which("ccache") else folders
            flags = [f"-D{name}={value}" for name, value in options.items()]
            configure = ["cmake", "-GNinja", "--no-warn-unused-cli", "-S", ROOT, "-B", build]
            subprocess.run([*configure, *flags], check=True)
            subprocess.run(["cmake", "--build", build], check=True)
            for module in MODULES:
                target = Path(self.get_ext_fullpath(module))
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(build / target.name, target)


class FreshCopy(build_py):
    def run(self) -> None:
        # What an earlier version left in build/ would be installed too, and could hide a module.
        if not self.editable_mode:
            for package in self.packages:
                shutil.rmtree(Path(self.build_lib, package), ignore_errors=True)
        super().run()


setup(
    ext_modules=[Extension(module, []) for module in MODULES],
    cmdclass={"build_ext": CMakeBuild, "build_py": FreshCopy},
)
