"""Each operator's ONNX form against its twin, on rows that probe every threshold."""

import numpy as np
import pytest
import torch
from onnxscript import ir

from deeptlf_kernels import reference
from deeptlf_kernels.onnx_export import graph, operators
from deeptlf_kernels.onnx_export.builder import Builder
from tests.forests import KINDS, chain, probing_rows, random_forest
from tests.onnx.runtime import open_session

every_kind = pytest.mark.parametrize("kind", KINDS)
every_input = pytest.mark.parametrize("x_dtype", [torch.float32, torch.float64])
every_weight = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run(operator, x, *arguments):
    x, op = x.numpy(), Builder()
    rows = ir.val("x", ir.DataType.from_numpy(x.dtype), x.shape)
    arrays = [a.numpy() if torch.is_tensor(a) else a for a in arguments]
    result = operator(op, rows, *arrays)
    body = ir.Graph([rows], [result], nodes=op.tape.nodes, opset_imports={"": graph.OPSET})
    model = ir.to_proto(ir.Model(body, ir_version=graph.IR_VERSION))
    session = open_session(model.SerializeToString())
    return torch.from_numpy(session.run(None, {"x": x})[0])


@pytest.mark.parametrize("length", [1, 7, 8, 64])
def test_searchsorted(length):
    edges = torch.randn(3, length).round(decimals=1).sort().values
    values = torch.cat([edges, torch.randn(3, 50), torch.tensor([[-np.inf, np.inf]] * 3)], 1)
    assert run(operators.searchsorted, values, edges).equal(torch.searchsorted(edges, values))


@every_kind
@every_input
def test_tree_linear_has_exactly_the_bits_of_encode(kind, x_dtype):
    forest = random_forest(kind)
    x = probing_rows(forest, 600, x_dtype)
    bits = reference.unpack(reference.encode(x, forest), forest.n_nodes)
    assert run(operators.tree_linear, x, forest, torch.eye(forest.n_nodes)).equal(bits)


@every_weight
def test_tree_linear(dtype):
    forest = random_forest("categorical")
    x, weight = probing_rows(forest, 100), torch.randn(forest.n_nodes, 19, dtype=dtype)
    arguments = x, forest, weight, torch.randn(19, dtype=dtype)
    expected = reference.tree_linear(*arguments)
    torch.testing.assert_close(run(operators.tree_linear, *arguments), expected)


@every_weight
@pytest.mark.parametrize(("n_gates", "n_leaves"), [(1, 2), (2, 4), (3, 4), (4, 16), (15, 16)])
def test_neurotree(dtype, n_gates, n_leaves):
    shapes = (20, 6), (5, n_gates, 6), (5, n_gates), (5, n_leaves, 3)
    arguments = [torch.randn(shape, dtype=dtype) for shape in shapes]
    expected = reference.neurotree(*arguments)
    torch.testing.assert_close(run(operators.neurotree, *arguments), expected)


def check_soft_forest(forest, x, dtype):
    threshold, sharpness = torch.randn(2, forest.n_nodes, dtype=dtype)
    threshold[forest.threshold.isnan()], sharpness[::7] = np.nan, 1e30
    arguments = x, forest, threshold, sharpness, torch.randn(forest.n_leaves, 2, dtype=dtype)
    expected = reference.soft_forest(*arguments)
    torch.testing.assert_close(run(operators.soft_forest, *arguments), expected)


@every_kind
@every_weight
def test_soft_forest(kind, dtype):
    forest = random_forest(kind)
    check_soft_forest(forest, probing_rows(forest, 300, dtype), dtype)


def test_soft_forest_deep_and_narrow():
    check_soft_forest(chain(40), torch.randn(50, 3), torch.float64)
