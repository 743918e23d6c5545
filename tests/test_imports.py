"""Imports go one way, and each wing brings in only what it needs."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests import only

ROOT = Path(__file__).parents[1]
PACKAGES = ("deeptlf_runtime", "deeptlf_kernels")
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in PACKAGES
    for file in (ROOT / package).rglob("*.py")
}
# Its files stand on its folders, which may share only those that stand on none.
FACE = "deeptlf_kernels.estimators"
TREE_LIBRARIES = {"sklearn", "xgboost", "lightgbm", "catboost"}


def imported_by(file):
    """The full name of everything that a file imports, in a function or for types alone too."""
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(attr="import_module"),
                [ast.Constant(name), *_],
            ):
                yield resolve_name(name, package)


def file_of(name):
    """The module of ours that defines `name`, unless that is an extension."""
    while name and name not in FILES and not name.endswith(("._C", "._native")):
        name = name.rpartition(".")[0]
    return name if name in FILES else None


IMPORTS = {module: set(imported_by(file)) for module, file in FILES.items()}
OURS = {module: set(map(file_of, names)) - {None, module} for module, names in IMPORTS.items()}


def top_level(package):
    """The names of other people's modules that a package imports."""
    names = (name for module in FILES if module.startswith(package) for name in IMPORTS[module])
    return {name.partition(".")[0] for name in names} - {package}


def test_files_import_one_another_in_no_cycle():
    assert "deeptlf_kernels.forest" in OURS["deeptlf_kernels"]
    try:
        graphlib.TopologicalSorter(OURS).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def folders_in_the_manual():
    """In the order of the layout in docs/architecture.md, where indents show the nesting."""
    layout = (ROOT / "docs/architecture.md").read_text("utf-8").split("```")[1]
    path, folders = [], []
    for indent, name in re.findall(r"^( *)([\w/]+)/", layout, re.MULTILINE):
        path[len(indent) // 2 :] = [name.replace("/", ".")]
        folders.append(".".join(path))
    return [folder for folder in folders if folder.startswith(PACKAGES)]


def test_a_folder_imports_only_those_above_it_in_the_manual():
    order = folders_in_the_manual()
    assert sorted(order) == sorted(name for name in FILES if FILES[name].stem == "__init__")

    def place(module):
        return max(i for i, folder in enumerate(order) if f"{module}.".startswith(f"{folder}."))

    def within(module, folder):
        return f"{module}.".startswith(f"{folder}.")

    def stands_on_a_folder(module):
        below = [other for other in OURS[module] if within(other, FACE)]
        return order[place(module)] != FACE or any(map(stands_on_a_folder, below))

    def allowed(module, other):
        own, theirs = order[place(module)], order[place(other)]
        if theirs == FACE != own and within(own, FACE):
            return not stands_on_a_folder(other)
        return place(other) <= place(module) or within(other, own)

    wrong = [f"{m} imports {other}" for m in OURS for other in OURS[m] if not allowed(m, other)]
    assert not wrong, "\n".join(wrong)


def test_every_import_is_declared():
    """But for libraries that are called only when a table or a model of theirs arrives."""
    guests = {"pandas", "polars", "scipy", "joblib", *TREE_LIBRARIES}
    for package, requirement in zip(
        PACKAGES, ["./runtime[explain,parquet]", ".[explain,onnx,parquet]"], strict=True
    ):
        others = top_level(package) - {"deeptlf_runtime", *guests}
        declared = only.names(only.declared([requirement]))
        for name in others - sys.stdlib_module_names:
            assert declared & only.names(only.owners_of_modules()[name]), f"{package}: {name}"


def test_the_runtime_imports_nothing_that_only_some_systems_have():
    unix = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
    assert not top_level("deeptlf_runtime") & unix
    for folder in ("core", "cpu", "python"):
        for file in (ROOT / "csrc" / folder).iterdir():
            headers = set(re.findall(r"#include <((?!pybind11/).*\.h)>", file.read_text("utf-8")))
            assert headers <= {"Python.h", "immintrin.h", "arm_neon.h"}, file


def modules_after(script, *args):
    script += "\nimport sys; print(*{name.partition('.')[0] for name in sys.modules})"
    run = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return set(run.stdout.split())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    from tools.packaging import write_models

    folder = tmp_path_factory.mktemp("models")
    write_models.main(folder)
    return sorted(map(str, folder.glob("*.*")))


def test_the_operators_and_modules_import_no_tree_library(files):
    script = """
import sys, torch
import deeptlf_kernels as dk
for file in sys.argv[1:]:
    model = dk.HardForest.from_file(file)
    model.predict([[40.0, 1.0]] if "catboost" not in file else [[40.0, "b"]])
x, forest = torch.rand(5, 2), dk.Forest.from_file(sys.argv[-1])
dk.unpack(dk.encode(x, forest), forest.n_nodes)
soft = dk.SoftForest.from_file(sys.argv[-1], x)
(soft(x) + dk.NeuroTree(4, 1)(dk.TreeLinear(forest, 4)(x))).sum().backward()
"""
    assert not modules_after(script, *files) & {*TREE_LIBRARIES, "pandas", "triton"}


def test_the_runtime_imports_no_library_but_numpy(files):
    script = """
import sys
from deeptlf_runtime import TreeModel
for file in sys.argv[1:]:
    TreeModel.from_file(file).predict({"age": 40, "plan": "b"})
"""
    added = modules_after(script, *files) - modules_after("import numpy")
    assert added - sys.stdlib_module_names - {"tqdm"} == {"deeptlf_runtime"}
