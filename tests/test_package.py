import ast
import os
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import deeptlf_kernels as dk
from deeptlf_kernels.__main__ import main

ROOT = Path(__file__).parents[1]


def python(*args, **environment):
    command = [sys.executable, *args]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_import_is_light_and_takes_the_forced_instruction_set():
    script = """
import sys, torch
before = set(sys.modules)
import deeptlf_kernels as dk
dk.encode(torch.zeros(1, 1), dk.Forest.from_arrays([0], [0.5], [True]))
dk.NeuroTree(1, 1)(torch.zeros(1, 1)).sum().backward()
print(dk.cpu_backend(), *{"xgboost", "sklearn", "pandas", "triton"} & (set(sys.modules) - before))
"""
    run = python("-c", script, DEEPTLF_CPU="baseline")
    assert run.stdout.split() == ["baseline"], run.stderr


def test_an_unknown_instruction_set_raises():
    run = python("-c", "import deeptlf_kernels", DEEPTLF_CPU="sse9")
    assert "DEEPTLF_CPU=sse9 is not available" in run.stderr


def test_the_self_check_runs_triton_on_request():
    run = python("-m", "deeptlf_kernels", DEEPTLF_CPU="triton", TRITON_INTERPRET="1")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "neurotree triton ok" in " ".join(run.stdout.split())


def test_the_self_check_fails_on_a_mismatch(monkeypatch, capsys):
    assert main() == 0
    monkeypatch.setattr(dk, "neurotree", lambda *args: 1.01 * dk.reference.neurotree(*args))
    assert main() == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_every_public_name_resolves():
    assert all(getattr(dk, name) for name in dk.__all__)
    assert set(dk.__all__) <= set(dir(dk))


def imported_by(file):
    """The full name of everything that a file imports, at any depth and for types alone too."""
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_those_above_it_in_the_manual():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    layers = re.findall(r"^  (\w+)/", page.split("\ndeeptlf_kernels/\n")[1], re.MULTILINE)
    source = ROOT / "deeptlf_kernels"
    assert set(layers) == {file.parent.name for file in source.glob("*/__init__.py")}
    for place, layer in enumerate(layers):
        allowed = {"_C", "arguments", "limits", *layers[: place + 1]}
        for file in (source / layer).rglob("*.py"):
            ours = [name for name in imported_by(file) if name.startswith("deeptlf_kernels.")]
            assert [name for name in ours if name.split(".")[1] not in allowed] == [], file
