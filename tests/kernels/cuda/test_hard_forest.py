"""The CUDA kernels of leaf_index and hard_forest, on the host under sanitizers."""

import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import KINDS, chain, probing_rows, random_forest

pytestmark = pytest.mark.parametrize("target", ["cuda-address", "cuda-thread"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shared_bytes", [64 * 1024, 8 * 1024], ids=["staged on a T4", "direct"])
def test_every_kind_of_node(host, kind, shared_bytes):
    host.device["shared_bytes"] = shared_bytes
    forest = random_forest(kind)
    x = probing_rows(forest, 37, torch.float64)
    assert torch.equal(host.leaf_index(x, forest), dk.reference.leaf_index(x, forest))
    threshold = x[torch.arange(forest.n_nodes) % 37, forest.feature].float()
    threshold[::3] = torch.nan
    leaves = torch.arange(forest.n_leaves).float()[:, None]
    moved = host.hard_forest(x, forest, leaves, threshold=threshold)
    assert torch.equal(moved, dk.reference.hard_forest(x, forest, leaves, threshold=threshold))


def test_a_chain_and_lone_leaves(host):
    for forest in (chain(300), random_forest(depth=0)):
        x = probing_rows(forest, 5)
        assert torch.equal(host.leaf_index(x, forest), dk.reference.leaf_index(x, forest))


# With 70 trees a full tile takes two rounds, and with 129 rows a block takes two tiles.
@pytest.mark.parametrize("rows, width, outputs", [(1, 1, 1), (129, 1, 3), (33, 11, 11)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_equal_the_cpus_to_the_bit(host, rows, width, outputs, dtype):
    torch.manual_seed(0)
    forest = random_forest(n_trees=70, depth=2)
    x = probing_rows(forest, rows)
    leaves = torch.randn(forest.n_leaves, width, dtype=dtype, requires_grad=True)
    bias, grad = torch.randn(outputs, dtype=dtype), torch.randn(rows, outputs, dtype=dtype)
    tree_output = None if width == outputs else torch.randint(outputs, (70,), dtype=torch.int32)
    expected = dk.hard_forest(x, forest, leaves, bias, tree_output)
    assert torch.equal(host.hard_forest(x, forest, leaves.detach(), bias, tree_output), expected)
    assert torch.equal(host.leaf_index(x, forest), dk.leaf_index(x, forest))
    torch.testing.assert_close(
        host.hard_forest_backward(grad, x, forest, tree_output),
        torch.autograd.grad(expected, leaves, grad)[0],
    )
