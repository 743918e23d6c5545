"""The interpreter lets through code that does not compile, so compile a sample for real."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
from tools.compile_check import NeuroTree, faults
from tools.offline import Kernel


def test_a_sample_compiles_for_the_gpu():
    command = [sys.executable, "-m", "tools.compile_check", "--scope", "sample", "--jobs", "1"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "10 kernels compiled, 0 faults" in run.stdout


def test_too_much_shared_memory_and_spills_are_faults():
    kernel = Kernel("kernel", registers=255, shared=100 * 1024, stack=8, cubin=b"")
    assert [fault.split()[0] for fault in faults(NeuroTree(), 80, kernel)] == ["needs", "spills"]
    assert not list(faults(NeuroTree(depth=9), 90, kernel))
