"""Builds the one extension module with CMake and Ninja. The metadata is in pyproject.toml."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        torch = os.environ.get("DEEPTLF_TORCH_ROOT") or package_folder("torch")
        if torch is None:
            raise SystemExit("The build needs PyTorch: pip install 'torch>=2.11'")
        if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
            raise SystemExit("The build needs a C++20 compiler: install g++ 11 or newer")
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
            "Python_EXECUTABLE": sys.executable,
            "TORCH_ROOT": torch,
            "MODULE_FILE": target.name,
        }
        if pybind11 := package_folder("pybind11"):
            options["PYBIND11_ROOT"] = pybind11
        # --fresh, because pip's build paths change from run to run.
        configure = ["cmake", "--fresh", "-GNinja", "-S", Path(__file__).parent, "-B"]
        flags = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run([*configure, self.build_temp, *flags], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(ext_modules=[Extension("deeptlf_kernels._C", [])], cmdclass={"build_ext": CMakeBuild})
