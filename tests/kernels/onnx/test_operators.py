"""Each operator's ONNX form against its twin, on rows that probe every threshold.

The forms are PyTorch, so they run here as they are. test_modules.py runs them in ONNX Runtime.
"""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from deeptlf_kernels import reference
from deeptlf_kernels.estimators.onnx.graph import searchsorted
from deeptlf_kernels.ops.onnx import forms
from tests.forests import KINDS, chain, probing_rows, random_forest
from tests.kernels.ops.samples import tree_shap_args

FORESTS = {kind: random_forest(kind) for kind in KINDS}
FORESTS |= {"chain": chain(40), "no nodes": random_forest(split=0)}
every_forest = pytest.mark.parametrize("forest", FORESTS.values(), ids=FORESTS)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def check(name, *arguments, **tolerances):
    assert_close(forms.FORMS[name](*arguments), getattr(reference, name)(*arguments), **tolerances)


@pytest.mark.parametrize("length", [1, 7, 8, 64])
def test_searchsorted(length):
    edges = torch.randn(3, length).round(decimals=1).sort().values
    values = torch.cat([edges, torch.randn(3, 50), torch.tensor([[-np.inf, np.inf]] * 3)], 1)
    assert searchsorted(edges, values).equal(torch.searchsorted(edges, values))


@every_forest
@every_dtype
def test_routes_are_exact(forest, dtype):
    x = probing_rows(forest, 600, dtype)
    check("encode", x, forest)
    check("unpack", reference.encode(x, forest), forest.n_nodes)
    check("leaf_index", x, forest)
    check("tree_linear", x, forest, torch.eye(forest.n_nodes), rtol=0, atol=0)


@every_forest
@every_dtype
def test_tree_linear(forest, dtype):
    weight, bias = torch.randn(forest.n_nodes, 19, dtype=dtype), torch.randn(19, dtype=dtype)
    check("tree_linear", probing_rows(forest, 100), forest, weight, bias)


@every_forest
@every_dtype
def test_hard_forest(forest, dtype):
    x, leaves = probing_rows(forest, 300, dtype), torch.randn(forest.n_leaves, 3, dtype=dtype)
    output = torch.arange(forest.n_trees, dtype=torch.int32) % 3
    moved = torch.randn(forest.n_nodes).where(torch.rand(forest.n_nodes) < 0.5, torch.nan)
    check("hard_forest", x, forest, leaves[:, :1])
    check("hard_forest", x, forest, leaves[:, :1], leaves[0], output)
    check("hard_forest", x, forest, leaves, leaves[0], None, moved)


@every_forest
@pytest.mark.parametrize("game", ["cover", "background"])
def test_tree_shap(forest, game):
    check("tree_shap", *tree_shap_args(probing_rows(forest, 20), forest, game))


@every_dtype
@pytest.mark.parametrize(("n_gates", "n_leaves"), [(1, 2), (2, 4), (3, 4), (4, 16), (15, 16)])
def test_neurotree(dtype, n_gates, n_leaves):
    shapes = (20, 6), (5, n_gates, 6), (5, n_gates), (5, n_leaves, 3)
    check("neurotree", *(torch.randn(shape, dtype=dtype) for shape in shapes))
    check("neurotree", *(torch.randn(2, *shape, dtype=dtype) for shape in shapes))


@every_forest
@every_dtype
def test_soft_forest(forest, dtype):
    threshold, sharpness = torch.randn(2, forest.n_nodes, dtype=dtype)
    threshold[forest.threshold.isnan()], sharpness[::7], sharpness[1::7] = np.nan, 1e30, 0
    leaves = torch.randn(forest.n_leaves, 2, dtype=dtype)
    gates = probing_rows(forest, 300, dtype), forest, threshold, sharpness
    output = torch.arange(forest.n_trees, dtype=torch.int32) % 2
    check("soft_forest", *gates, leaves)
    check("soft_forest", *gates, leaves[:, :1], leaves[0], output)
