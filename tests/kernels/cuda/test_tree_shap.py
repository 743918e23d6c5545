"""The CUDA kernels of tree_shap, on the host under sanitizers."""

import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import KINDS, chain, probing_rows, random_forest
from tests.kernels.ops.samples import TOLERANCE, assert_near, tree_shap_args

pytestmark = pytest.mark.parametrize("target", ["cuda-address", "cuda-thread"])


def assert_matches(host, args):
    found = host.tree_shap(*args)
    assert_near([found], [dk.tree_shap(*args)], TOLERANCE[found.dtype])
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node(host, kind):
    forest = random_forest(kind, n_trees=4)
    assert_matches(host, tree_shap_args(probing_rows(forest, 20, torch.float64), forest))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_chains_and_lone_leaves(host, dtype):
    for forest in (chain(300), chain(20, n_features=41), random_forest(n_trees=2, depth=0)):
        assert_matches(host, tree_shap_args(probing_rows(forest, 3), forest, dtype=dtype))


def test_many_trees_and_rows_in_any_batch(host):
    """The 40 trees are in 32 shares, and the rows need two launches."""
    forest = random_forest(n_trees=40, depth=2, n_features=200)
    args = tree_shap_args(probing_rows(forest, 40), forest, outputs=3, dtype=torch.float32)
    args[2] = args[2][:, :1].contiguous()
    args[6:8] = torch.randint(3, (40,)).int(), torch.randint(5, (200,)).int()
    whole = assert_matches(host, args)
    assert sum("shap_walk" in name for name in host.launches) == 2
    assert torch.equal(host.tree_shap(args[0][-3:], *args[1:]), whole[-3:])
