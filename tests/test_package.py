import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import deeptlf_kernels as dk
import deeptlf_runtime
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


def test_the_runtime_follows_the_instruction_set_too():
    script = "from deeptlf_runtime import _native; print(_native.instruction_set())"
    assert python("-c", script, DEEPTLF_CPU="baseline").stdout.strip() == "baseline"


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


@pytest.mark.parametrize("runtime", ["7.0", "7.1"])
def test_two_distributions_must_have_one_version(runtime, tmp_path):
    (tmp_path / "deeptlf_kernels-7.0.dist-info").mkdir()
    (tmp_path / f"deeptlf_runtime-{runtime}.dist-info").mkdir()
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import deeptlf_runtime"
    run = python("-c", script)
    if runtime == "7.0":
        assert (run.returncode, run.stderr) == (0, "")
    else:
        assert "ImportError: deeptlf-kernels 7.0 and deeptlf-runtime 7.1 are both" in run.stderr


def test_the_runtime_requires_nothing_that_the_whole_does_not():
    """So `make lowest-check` covers both."""
    whole, runtime = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "runtime")
    )
    assert set(runtime["dependencies"]) <= set(whole["dependencies"])
    for extra, requirements in runtime["optional-dependencies"].items():
        assert requirements == whole["optional-dependencies"][extra]


def test_the_changelog_starts_with_this_version():
    newest = re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[1]
    assert newest == dk.__version__ == deeptlf_runtime.__version__


@pytest.mark.parametrize("sample", ["quick", "lowest", "newest"])
def test_a_sample_names_tests_that_exist(sample):
    for line in (ROOT / f"tests/{sample}.txt").read_text().splitlines():
        path, _, name = line.removeprefix("--deselect=").partition("::")
        assert (ROOT / path).exists(), line
        assert not name or f"def {name.partition('[')[0]}(" in (ROOT / path).read_text("utf-8"), (
            line
        )
