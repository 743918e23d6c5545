"""The Triton kernels of `leaf_weights` against the twin in float64."""

import pytest
import torch

from deeptlf_kernels import reference

pytest.importorskip("triton")
from deeptlf_kernels.ops.triton import leaf_weights


@pytest.fixture
def make(triton_device):
    def operands(rows, trees, depth, dtype=None):
        generator = torch.Generator().manual_seed(0)
        grad = torch.randn(rows, trees, 2**depth, generator=generator)
        # A tenth of the gates are exactly 0, and a tenth exactly 1.
        nodes = torch.rand(rows, trees, 2**depth - 1, generator=generator) * 1.25 - 0.125
        return grad.to(triton_device, dtype), nodes.clamp(0, 1).to(triton_device, dtype)

    return operands


def check(grad, nodes):
    out, pull_back = torch.func.vjp(reference.leaf_weights, nodes.double())
    torch.testing.assert_close(leaf_weights.forward(nodes), out.to(nodes.dtype))
    expected = pull_back(grad.double())[0].to(nodes.dtype)
    torch.testing.assert_close(leaf_weights.backward(grad, nodes), expected)


@pytest.mark.parametrize("depth", range(1, 11))
def test_every_depth_across_a_tile(make, depth):
    check(*make(1, (1024 >> depth) + 1, depth))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(make, dtype):
    check(*make(5, 3, 4, dtype))


@pytest.mark.every_triton
def test_strides(make):
    grad, nodes = make(30, 7, 4)
    check(grad[:, :5], nodes[:, 2:])
    check(grad.transpose(0, 1), nodes.transpose(0, 1))
    check(grad[:1, :1, :1].expand(grad.shape), nodes.transpose(0, 2).contiguous().transpose(0, 2))


@pytest.mark.parametrize(("rows", "trees"), [(0, 3), (3, 0)])
def test_empty(make, rows, trees):
    grad, nodes = make(rows, trees, 2)
    assert leaf_weights.forward(nodes).shape == grad.shape
    assert leaf_weights.backward(grad, nodes).shape == nodes.shape
