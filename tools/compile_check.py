"""Compile the GPU kernels for sm_75, sm_80 and sm_90, with no GPU, and check the code.

Every kernel must fit in shared memory, and leave the operands of a running product alone. The CUDA
kernels, and the Triton kernels at the benchmark shapes, must not spill registers. For sm_90, a
level of a numeric tree must take `hard_forest` and `leaf_index` at most 12 instructions.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import triton

from deeptlf_kernels.ops.checks import MAX_DEPTH
from deeptlf_kernels.ops.triton import leaf_weights, neurotree, tiles

from . import offline
from .offline import Kernel

# Bytes for a block. Code for sm_80 also serves sm_86 and sm_89, which have less than its 163 KiB.
SHARED_LIMIT = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}
MOST_A_LEVEL = 12
PRECISIONS = ["float32", "tf32", "float64", "float16", "bfloat16"]
# Features and outputs. Triton compiles apart for a size of 1 and for a multiple of 16.
WIDTHS = [(28, 1), (90, 1), (16, 3), (64, 40), (1, 16), (1, 17)]
ROWS, TREES = 65_536, 64
PASSES = ("output_kernel", "grad_x_kernel", "grad_parameters_kernel")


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

    def tile(self, architecture: int) -> tuple[object, ...]:
        _, _, weight, _, leaves = self.shapes()
        plan = tiles.neurotree_plan(
            weight, leaves, self.dtype, self.precision == "tf32", architecture
        )
        return plan.tree, plan.gates, plan.leaves, self.dtype

    def compile(self, architecture: int, only: Collection[str] | None = None) -> list[Kernel]:
        grad, x, weight, bias, leaves = (
            torch.empty(shape, dtype=self.dtype, device="meta") for shape in self.shapes()
        )
        inputs = x, weight, bias, leaves
        torch.backends.cuda.matmul.fp32_precision = "tf32" if self.precision == "tf32" else "ieee"
        # The other two kernels only copy, so each tree and each pair of sides will do for them.
        copies = self[:2] == (4, False) or (self[2:4] == WIDTHS[0] and architecture == 90)
        return offline.compile_triton(
            lambda: (neurotree.forward(*inputs), neurotree.backward(grad, *inputs, True)),
            architecture,
            only or (None if copies else PASSES),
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
# Each loop that adds up single TF32 products: over features, over outputs, over blocks of leaves.
SINGLE_PRODUCTS = [NeuroTree(4, False, 64, 40, "tf32"), NeuroTree(6, True, 16, 3, "float16")]
SAMPLE: list[tuple[Case, int]] = [
    (NeuroTree(), 90),
    *((case, 90) for case in SINGLE_PRODUCTS),
    (NeuroTree(2, True, 1, 17, "bfloat16"), 80),
    (NeuroTree(features=90), 75),
    (LeafWeights(3), 90),
    (LeafWeights(4), 75),
]


def tile_choices(precision: str, architecture: int) -> list[NeuroTree]:
    """One shape for each tile that the launchers can choose."""
    shapes = itertools.product(range(1, MAX_DEPTH + 1), (False, True), WIDTHS)
    cases = (NeuroTree(depth, kind, *width, precision) for depth, kind, width in shapes)
    choices: dict[object, NeuroTree] = {}
    for case in cases:
        choices.setdefault(case.tile(architecture), case)
    return list(choices.values())


def neurotree_cases(scope: str, architecture: int) -> list[NeuroTree]:
    if scope == "all":
        return [case for precision in PRECISIONS for case in tile_choices(precision, architecture)]
    cases = tile_choices("float32", architecture)
    if architecture == 75:
        # These tiles are far from the limit: each tree and each pair of sides, not their product.
        cases = [case for case in cases if case[:2] == (4, False) or case[2:4] == WIDTHS[0]]
        return [*cases, NeuroTree(4, False, 64, 40, "float64")]
    # Float32 has two parts to each operand, so its operands are as large as any other type's.
    cases += [NeuroTree(4, False, *WIDTHS[-i], PRECISIONS[i]) for i in range(1, 5)]
    return cases + SINGLE_PRODUCTS * (architecture == 90)


def jobs(scope: str) -> list[tuple[Case, int]]:
    if scope == "sample":
        return SAMPLE
    others: list[Case] = [LeafWeights(depth) for depth in range(1, MAX_DEPTH + 1)]
    if shutil.which("nvcc"):
        others += [Cuda(path.name) for path in sorted((offline.CSRC / "cuda").glob("*.cu"))]
    else:
        print("No nvcc on PATH: skipping the CUDA kernels")
    return [
        (case, architecture)
        for architecture in SHARED_LIMIT
        for case in (*others, *neurotree_cases(scope, architecture))
    ]


def faults(case: Case, architecture: int, kernel: Kernel) -> Iterator[str]:
    if kernel.shared > SHARED_LIMIT[architecture]:
        yield f"needs {kernel.shared} bytes of shared memory, over {SHARED_LIMIT[architecture]}"
    if kernel.stack and (case in BENCHMARKS or not isinstance(case, NeuroTree)):
        yield f"spills {kernel.stack} bytes"
    if kernel.overwrites:
        yield f"overwrites an operand of a running product, first at {kernel.overwrites[0]}"
    if architecture == 90 and kernel.name.startswith("route_rows"):
        if kernel.level is None:
            yield "has no loop over a numeric tree's levels that this check can find"
        elif kernel.level > MOST_A_LEVEL:
            yield f"takes {kernel.level:g} instructions a level, over {MOST_A_LEVEL}"


def _compile(job: tuple[Case, int]) -> list[Kernel]:
    case, architecture = job
    return case.compile(architecture)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scope",
        choices=["sample", "tiles", "all"],
        default="tiles",
        help="tiles: every tile in float32, and a few in other types; all: every tile and type",
    )
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    options = parser.parse_args()
    # Triton reads these as the workers import it.
    os.environ.update(
        TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1", TRITON_STORE_BINARY_ONLY="1"
    )

    work, count, failures = jobs(options.scope), 0, []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(_compile, work)
        for case, architecture in work:
            print(f"sm_{architecture} {case}", flush=True)
            kernels = next(results)
            for k in kernels:
                usage = f"{k.registers:3} registers {k.shared:6} B shared {k.stack:4} B stack"
                level = f" {k.level:g} instructions a level" if k.level else ""
                print(f"    {k.name:40} {usage}{level}")
                found = faults(case, architecture, k)
                failures += [f"sm_{architecture} {case}: {k.name} {fault}" for fault in found]
            count += len(kernels)
    summary = f"Triton {triton.__version__}: {count} kernels compiled, {len(failures)} faults"
    print(*failures, summary, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
