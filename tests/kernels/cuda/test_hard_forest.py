"""The CUDA kernels of leaf_index and hard_forest, on the host under sanitizers."""

from pathlib import Path

import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import KINDS, chain, probing_rows, random_forest

pytestmark = pytest.mark.parametrize("target", ["cuda-address", "cuda-thread"])


def assert_finds_the_leaves(host, x, forest, packed=True):
    assert torch.equal(host.leaf_index(x, forest), dk.reference.leaf_index(x, forest))
    assert ("pack_edges" in host.launches[-2:]) == packed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("packed", [True, False], ids=["packed on a T4", "direct"])
def test_every_kind_of_node(host, kind, packed):
    # The smaller holds a round and a sum, and no keys.
    host.device["shared_bytes"] = 64 * 1024 if packed else 8 * 1024 + 4
    forest = random_forest(kind)
    x = probing_rows(forest, 37, torch.float64)
    assert_finds_the_leaves(host, x, forest, packed)
    threshold = x[torch.arange(forest.n_nodes) % 37, forest.feature].float()
    threshold[::3] = torch.nan
    leaves = torch.arange(forest.n_leaves).float()[:, None]
    moved = host.hard_forest(x, forest, leaves, threshold=threshold)
    assert torch.equal(moved, dk.reference.hard_forest(x, forest, leaves, threshold=threshold))


def test_a_chain_and_lone_leaves(host):
    for forest in (random_forest(depth=0), chain(300)):
        assert_finds_the_leaves(host, probing_rows(forest, 5), forest, packed=forest.n_nodes > 0)


def test_the_plan_in_a_released_exported_program(host):
    program = torch.export.load(Path(__file__).parents[2] / "released/1d7e983/HardForest.pt2")
    (x,), calls = program.example_inputs[0], []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = super().call_function(target, args, kwargs)
            if target is torch.ops.deeptlf.hard_forest.default:
                calls.append((args, result))
            return result

    Recorder(program.module()).run(x)
    (((rows, fields, *values), expected),) = calls
    assert torch.equal(host.hard_forest(rows, dk.Forest(*fields), *values), expected)
    assert host.launches[0] == "pack_edges"


def test_a_large_tree_on_many_features_shortens_the_tile(host):
    """Four rows fit in shared memory, but would leave an edge too few bits for its distance."""
    torch.manual_seed(0)
    forest = random_forest(n_trees=1, depth=17, n_features=1100, split=1, edges=False)
    assert_finds_the_leaves(host, torch.randn(16, 1100), forest)
    assert host.blocks[-1] == 16


def test_1024_rows_give_every_multiprocessor_of_an_h100_two_blocks(host):
    # `blocks` is the grid that was asked for, of which the shim runs three.
    host.device["multiprocessors"] = 132
    forest = random_forest(n_trees=2)
    x, leaves = probing_rows(forest, 1024), torch.ones(forest.n_leaves, 1)
    assert_finds_the_leaves(host, x, forest)
    assert host.hard_forest(x, forest, leaves).eq(2).all()
    assert min(host.blocks[1::2]) >= 2 * 132


# A lone row takes 2,048 trees in a round. 520 rows make the tallest tiles, two or more to a block.
# In 17 KiB, 2,100 sums fit in float32 and not in float64.
@pytest.mark.parametrize(
    ("rows", "trees", "width", "outputs", "shared_bytes"),
    [
        (1, 2100, 1, 1, 64 * 1024),
        (520, 37, 1, 1, 227 * 1024),
        (520, 37, 1, 3, 227 * 1024),
        (2, 37, 1, 2100, 17 * 1024),
        (130, 70, 11, 11, 64 * 1024),
        (3, 9, 37, 37, 64 * 1024),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_equal_the_cpus_to_the_bit(host, rows, trees, width, outputs, shared_bytes, dtype):
    torch.manual_seed(0)
    host.device["shared_bytes"] = shared_bytes
    forest = random_forest(n_trees=trees, depth=2)
    x = probing_rows(forest, rows)
    leaves = torch.randn(forest.n_leaves, width, dtype=dtype, requires_grad=True)
    bias = torch.randn(outputs, dtype=dtype)
    grad = torch.randint(-99, 99, (rows, outputs), dtype=dtype)  # exact in any order
    tree_output = None if width == outputs else torch.randint(outputs, (trees,), dtype=torch.int32)
    expected = dk.hard_forest(x, forest, leaves, bias, tree_output)
    assert torch.equal(host.hard_forest(x, forest, leaves.detach(), bias, tree_output), expected)
    assert torch.equal(host.leaf_index(x, forest), dk.leaf_index(x, forest))
    (expected,) = torch.autograd.grad(expected, leaves, grad)
    assert torch.equal(host.hard_forest_backward(grad, x, forest, tree_output), expected)
