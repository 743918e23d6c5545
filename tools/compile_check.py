"""Compile the GPU kernels for sm_80 and sm_90, with no GPU, and check what they would use of it.

Every kernel must fit in shared memory. The CUDA kernels, and the Triton kernels at the benchmark
shapes, must not spill registers.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from deeptlf_kernels.ops.checks import MAX_DEPTH
from deeptlf_kernels.ops.triton import leaf_weights, neurotree, tiles

from . import offline
from .offline import Kernel

# Bytes for a block. Code for sm_80 also serves sm_86 and sm_89, which have less than its 163 KiB.
SHARED_LIMIT = {80: 99 * 1024, 90: 227 * 1024}
PRECISIONS = ["float32", "tf32", "float64", "float16", "bfloat16"]
# Features and outputs. Triton compiles apart for a size of 1 and for a multiple of 16.
WIDTHS = [(28, 1), (90, 1), (16, 3), (64, 40), (1, 16), (1, 17)]
ROWS, TREES = 65_536, 64


class NeuroTree(NamedTuple):
    depth: int = 4
    oblivious: bool = False
    features: int = 28
    outputs: int = 1
    precision: str = "float32"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision.replace("tf32", "float32"))

    def shapes(self) -> list[tuple[int, ...]]:
        """Those of grad, x, weight, bias and leaves."""
        gates = TREES, self.depth if self.oblivious else 2**self.depth - 1
        leaves = TREES, 2**self.depth, self.outputs
        return [(ROWS, self.outputs), (ROWS, self.features), (*gates, self.features), gates, leaves]

    def tile(self) -> tuple[object, ...]:
        _, _, weight, _, leaves = self.shapes()
        plan = tiles.neurotree_plan(*weight, *leaves[1:], self.dtype, self.precision == "tf32")
        return plan.tree, plan.gates, plan.leaves, self.dtype

    def compile(self, architecture: int) -> list[Kernel]:
        grad, x, weight, bias, leaves = (
            torch.empty(shape, dtype=self.dtype, device="meta") for shape in self.shapes()
        )
        inputs = x, weight, bias, leaves
        torch.backends.cuda.matmul.fp32_precision = "tf32" if self.precision == "tf32" else "ieee"
        # These two only copy, so each tree and each pair of sides will do, without their product.
        copies = self[:2] == (4, False) or (self[2:4] == WIDTHS[0] and architecture == 90)
        return offline.compile_triton(
            lambda: (neurotree.forward(*inputs), neurotree.backward(grad, *inputs, True)),
            architecture,
            skip=() if copies else ("pack_kernel", "gather_kernel"),
        )


class LeafWeights(NamedTuple):
    depth: int

    def compile(self, architecture: int) -> list[Kernel]:
        # Odd depths take rows and trees that do not merge into one dimension.
        grad = torch.empty(ROWS, TREES + self.depth % 2, 2**self.depth, device="meta")[:, :TREES]
        nodes = grad[:, :, 1:] if self.depth % 2 else grad[:, :, 1:].contiguous()
        return offline.compile_triton(
            lambda: (leaf_weights.forward(nodes), leaf_weights.backward(grad, nodes)), architecture
        )


class Cuda(NamedTuple):
    file: str

    def compile(self, architecture: int) -> list[Kernel]:
        return offline.compile_cuda(offline.CSRC / "cuda" / self.file, architecture)


Case = NeuroTree | LeafWeights | Cuda
BENCHMARKS = [NeuroTree(), NeuroTree(depth=6), NeuroTree(features=90)]


def tile_choices(precision: str) -> list[NeuroTree]:
    """One shape for each tile that the launchers can choose."""
    shapes = itertools.product(range(1, MAX_DEPTH + 1), (False, True), WIDTHS)
    cases = (NeuroTree(depth, kind, *width, precision) for depth, kind, width in shapes)
    choices: dict[object, NeuroTree] = {}
    for case in cases:
        choices.setdefault(case.tile(), case)
    return list(choices.values())


def jobs(scope: str) -> Iterator[tuple[Case, int]]:
    if scope == "sample":
        yield NeuroTree(), 90
        yield NeuroTree(2, True, 1, 17), 80
        yield LeafWeights(3), 90
        return
    cases: list[Case] = [LeafWeights(depth) for depth in range(1, MAX_DEPTH + 1)]
    if shutil.which("nvcc"):
        cases += [Cuda(path.name) for path in sorted((offline.CSRC / "cuda").glob("*.cu"))]
    else:
        print("No nvcc on PATH: skipping the CUDA kernels")
    for precision in PRECISIONS if scope == "all" else ["float32"]:
        cases += tile_choices(precision)
    if scope != "all":
        # Float32 has two parts to each operand, so its operands are as large as any other type's.
        cases += [NeuroTree(4, False, *WIDTHS[-i], PRECISIONS[i]) for i in range(1, 5)]
    yield from itertools.product(cases, SHARED_LIMIT)


def faults(case: Case, architecture: int, kernel: Kernel) -> Iterator[str]:
    if kernel.shared > SHARED_LIMIT[architecture]:
        yield f"needs {kernel.shared} bytes of shared memory, over {SHARED_LIMIT[architecture]}"
    if kernel.stack and (case in BENCHMARKS or not isinstance(case, NeuroTree)):
        yield f"spills {kernel.stack} bytes"


def _compile(job: tuple[Case, int]) -> list[Kernel]:
    case, architecture = job
    return [kernel._replace(cubin=b"") for kernel in case.compile(architecture)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scope",
        choices=["sample", "tiles", "all"],
        default="tiles",
        help="tiles: every tile in float32, and one in each other type; all: every tile and type",
    )
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    options = parser.parse_args()
    # Triton reads these as the workers import it.
    os.environ.update(
        TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1", TRITON_STORE_BINARY_ONLY="1"
    )

    work, count, failures = list(jobs(options.scope)), 0, []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(_compile, work)
        for case, architecture in work:
            print(f"sm_{architecture} {case}", flush=True)
            kernels = next(results)
            for k in kernels:
                usage = f"{k.registers:3} registers {k.shared:6} B shared {k.stack:4} B stack"
                print(f"    {k.name:40} {usage}")
                found = faults(case, architecture, k)
                failures += [f"sm_{architecture} {case}: {k.name} {fault}" for fault in found]
            count += len(kernels)
    print(*failures, f"{count} kernels compiled, {len(failures)} faults", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
