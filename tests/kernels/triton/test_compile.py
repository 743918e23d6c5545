"""What the interpreter cannot show: the compiled code, and its launch on a stub of the driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
from tools.compile_check import Cuda, NeuroTree, faults  # noqa: E402
from tools.offline import Kernel, level  # noqa: E402
from tools.wgmma import overwrites  # noqa: E402


def compiled(*arguments):
    """What a Python prints in which Triton compiles its kernels."""
    run = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


LAUNCHES = """
import torch, deeptlf_kernels as dk
from triton.backends.nvidia.driver import CudaLauncher
from tools import stub_driver

launch, seen = CudaLauncher.__call__, []
def record(self, *arguments):
    # The grid, the kernel, and the arguments after Triton's own nine, but for the new output.
    values = [a.data_ptr() if torch.is_tensor(a) else a for a in arguments[9:]]
    seen.append((arguments[:3], self, values[0], values[2:]))
    launch(self, *arguments)

nodes = torch.rand(3 * 7 + 1)
aligned, shifted = nodes[:-1].view(1, 3, 7), nodes[1:].view(1, 3, 7)
with stub_driver.stub_driver() as launches:
    print(stub_driver.neurotree_cost(launches, repeats=1)[0])
    shapes = (3, 9, 5), (3, 2, 3, 5), (3, 2, 3), (3, 2, 4, 1)
    launches.value = 0
    for _ in range(2):
        torch.vmap(dk.neurotree)(*map(torch.rand, shapes))
    print(launches.value)
    CudaLauncher.__call__ = record
    for tensor in (aligned, shifted, aligned.double(), aligned, shifted):
        dk.leaf_weights(tensor)
print(len({kernel for _, kernel, *_ in seen}), seen[:2] == seen[3:])
"""


@pytest.mark.every_triton
def test_a_repeated_launch_is_the_one_that_triton_would_make():
    assert compiled("-c", LAUNCHES).split() == ["6", "4", "3", "True"]


FOLDED = """
from deeptlf_kernels.ops.triton.products import product
from tools.compile_check import NeuroTree

product._unsafe_update_src(product.src.replace(", max_num_imprecise_acc=32", ""))
(kernel,) = NeuroTree(1, features=90, precision="tf32").compile(90, only={"output_kernel"})
print(len(kernel.overwrites))
"""


@pytest.mark.every_triton
def test_a_product_that_runs_on_into_the_next_turn_is_caught():
    ptxas = pytest.importorskip("triton.backends.nvidia.compiler").get_ptxas(90)
    if tuple(map(int, ptxas.version.split("."))) >= (13, 3):
        pytest.skip("this ptxas keeps the operands apart")
    assert int(compiled("-c", FOLDED)) > 0


@pytest.mark.parametrize(
    ("write", "left_running", "caught"),
    [
        ("LDS R77, [R1]", 1, True),
        ("SHFL.BFLY PT, R79, R2, 0x1, 0x1f", 1, True),
        ("LDS R77, [R1]", 0, False),
        ("LDS R88, [R1]", 1, False),  # its product is the older, which the wait retires
        ("STS [R1], R77", 1, False),
    ],
)
def test_overwrites_are_followed_around_a_loop(write, left_running, caught):
    loop = [
        write,
        "HGMMA.64x64x8.F32.TF32 R24, R88, gdesc[UR20], R24, gsb0",
        "HGMMA.64x64x8.F32.TF32 R24, R76, gdesc[UR20], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_running:#x}",
        "@P5 BRA 0x0",
        "EXIT",
    ]
    sass = "\n".join(f"  /*{16 * i:04x}*/  {text} ;" for i, text in enumerate(loop))
    assert overwrites(sass) == [f"0x0: {write}"] * caught


def test_too_much_shared_memory_spills_and_overwrites_are_faults():
    kernel = Kernel("kernel", registers=255, shared=100 * 1024, stack=8, overwrites=["0x0: MOV"])
    found = [fault.split()[0] for fault in faults(NeuroTree(), 80, kernel)]
    assert found == ["needs", "spills", "overwrites"]
    assert not list(faults(NeuroTree(depth=9), 90, kernel._replace(overwrites=[])))
    assert list(faults(NeuroTree(), 75, Kernel("kernel", 32, 65 * 1024, 0, [])))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (["NOP"] * 21, None),
        (["NOP"] * 22, "takes 12.5 instructions a level"),
        (["LDG.E R4, desc[UR8][R4.64]"], "has no loop"),  # as the loop for categories does
        (["NOP", "@P2 BRA 0x10"], "has no loop"),  # a count would miss the turns of this one
    ],
)
def test_a_long_level_is_a_fault_and_so_is_none(body, fault):
    edge = "@P1 LDG.E.64.CONSTANT R2, desc[UR8][R2.64]"
    loop = [edge, *body, edge, "@P0 BRA 0x0", "EXIT"]
    sass = "\n".join(f"  /*{16 * i:04x}*/  {text} ;" for i, text in enumerate(loop))
    kernel = Kernel("route_rows<WritePlaces>", 56, 0, 0, [], level(sass))
    found = list(faults(Cuda("hard_forest.cu"), 90, kernel))
    assert [text.startswith(fault) for text in found] == [True] * bool(fault)
