"""The Triton kernels of `neurotree` against the twin in float64, on a GPU or in the interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deeptlf_kernels import reference

pytest.importorskip("triton")
from deeptlf_kernels.ops.triton import neurotree, runtime

NAMES = ["out", "grad_x", "grad_weight", "grad_bias", "grad_leaves"]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture
def make(triton_device):
    def operands(rows=9, features=5, trees=3, depth=3, outputs=1, oblivious=False, dtype=None):
        """grad, x, weight, bias and leaves."""
        generator = torch.Generator().manual_seed(0)
        gates = depth if oblivious else 2**depth - 1
        shapes = [(rows, outputs), (rows, features), (trees, gates, features), (trees, gates)]
        values = [
            torch.randn(s, generator=generator) for s in (*shapes, (trees, 2**depth, outputs))
        ]
        values[2] /= features**0.5
        return [value.to(triton_device, dtype) for value in values]

    return operands


@pytest.fixture
def one_multiprocessor(monkeypatch):
    """Programs then take several steps each, as they do on a large input."""
    real = runtime.card
    monkeypatch.setattr(runtime, "card", lambda device: real(device)._replace(multiprocessors=1))


def run(grad, *inputs):
    return [neurotree.forward(*inputs), *neurotree.backward(grad, *inputs, True)]


def twin(grad, *inputs):
    out, pull_back = torch.func.vjp(reference.neurotree, *(t.double() for t in inputs))
    return [out, *pull_back(grad.double())]


def check(operands, tolerance=None):
    dtype = operands[0].dtype
    for name, got, expected in zip(NAMES, run(*operands), twin(*operands), strict=True):
        assert got.dtype == dtype and got.shape == expected.shape and got.is_contiguous(), name
        error = (got - expected).abs().max()
        assert error <= (tolerance or TOLERANCE[dtype]) * expected.abs().max(), name


# The depths left out have the same tiles as their neighbours, and are slow to interpret.
@pytest.mark.parametrize(
    ("depth", "oblivious"),
    [(d, False) for d in (1, 2, 3, 4, 5, 6, 7, 10)] + [(d, True) for d in (2, 3, 4, 5, 8, 10)],
)
def test_every_tree_tile(make, depth, oblivious):
    trees = 35 if depth == 1 else 9 if depth <= 3 else 5 if depth <= 5 else 2 if depth < 8 else 1
    check(make(trees=trees, depth=depth, oblivious=oblivious))


@pytest.mark.parametrize(
    ("features", "outputs", "depth", "oblivious"),
    [
        (1, 2, 2, False),
        (31, 16, 4, False),
        (32, 1, 4, False),
        (5, 17, 2, True),
        (65, 33, 3, False),
        (33, 3, 6, False),
        (5, 3, 5, True),
        (40, 35, 5, True),
    ],
)
def test_features_and_outputs_around_a_chunk(make, features, outputs, depth, oblivious):
    check(make(features=features, outputs=outputs, depth=depth, oblivious=oblivious, trees=2))


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize(
    ("rows", "trees", "features", "outputs", "depth", "oblivious"),
    [
        (129, 9, 5, 1, 3, False),
        (64, 17, 5, 2, 3, False),
        (130, 9, 33, 33, 3, False),
        (130, 2, 5, 1, 5, True),
        (130, 2, 5, 2, 5, True),
    ],
)
def test_several_steps_a_program(make, rows, trees, features, outputs, depth, oblivious):
    check(make(rows, features, trees, depth, outputs, oblivious))


@pytest.mark.parametrize(
    ("features", "outputs", "depth", "oblivious", "dtype"),
    [
        pytest.param(5, 1, 4, False, torch.float32, marks=pytest.mark.every_triton),
        (5, 3, 6, False, torch.float32),
        (5, 1, 7, False, torch.float32),
        (33, 1, 2, False, torch.float32),
        pytest.param(33, 33, 3, True, torch.float32, marks=pytest.mark.every_triton),
        (5, 2, 5, True, torch.float32),
        (33, 3, 1, False, torch.float64),
        (5, 3, 2, True, torch.float16),
    ],
)
def test_the_tiles_of_a_t4(make, monkeypatch, features, outputs, depth, oblivious, dtype):
    """It has no TF32, so allowing that changes nothing. Each program takes two tiles of rows."""
    monkeypatch.setattr(runtime, "card", lambda device: runtime.Card(75, 1))
    monkeypatch.setattr(runtime, "tf32_allowed", lambda: True)
    check(make(50, features, 1 if depth > 5 else 5, depth, outputs, oblivious, dtype))


@pytest.mark.every_triton
@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize(
    ("features", "outputs", "depth", "oblivious"), [(65, 1, 2, False), (5, 3, 5, True)]
)
def test_sums_of_single_products(make, monkeypatch, features, outputs, depth, oblivious):
    monkeypatch.setattr(runtime, "tf32_allowed", lambda: True)
    check(make(130, features, 2, depth, outputs, oblivious), tolerance=1e-2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("features", "outputs"), [(5, 1), (33, 3)])
def test_dtypes(make, dtype, features, outputs):
    check(make(rows=33, features=features, outputs=outputs, depth=2, dtype=dtype))


@pytest.mark.every_triton
@pytest.mark.parametrize("outputs", [1, 3])
def test_strides(make, outputs):
    def scattered(t):
        return torch.stack([t, t * torch.nan], -1).transpose(0, -1).contiguous()[0].movedim(-1, 0)

    operands = [scattered(t) for t in make(outputs=outputs)]
    assert not operands[1].is_contiguous()
    check(operands)
    # The gradient of a sum.
    check([operands[0][:1, :1].expand(9, outputs), *operands[1:]])


@pytest.mark.parametrize(
    ("rows", "features", "trees", "outputs"),
    [pytest.param(9, 5, 9, 1, marks=pytest.mark.every_triton), (70, 33, 2, 33), (0, 5, 2, 2)],
)
def test_stacked_members(make, rows, features, trees, outputs):
    """They share their rows, and each has its own workspaces."""
    grad, x, *parameters = make(rows, features, trees, outputs=outputs)
    members = [[grad * k, x, *(p.roll(k, 0) for p in parameters)] for k in (1, 2)]
    stacked = [torch.stack(each) for each in zip(*members, strict=True)]
    stacked[1] = x.expand(2, *x.shape)
    for got, *expected in zip(run(*stacked), *(twin(*member) for member in members), strict=True):
        torch.testing.assert_close(got, torch.stack(expected).float(), rtol=1e-4, atol=1e-5)


def test_zero_rows(make):
    operands = make(rows=0, outputs=2)
    for got, expected in zip(run(*operands), twin(*operands), strict=True):
        assert torch.equal(got, expected.float())


def test_gradient_of_x_can_be_left_out(make):
    operands = make(depth=2)
    grad_x, *others = neurotree.backward(*operands, False)
    assert grad_x.shape == (0,)
    for got, expected in zip(others, twin(*operands)[2:], strict=True):
        torch.testing.assert_close(got, expected.float())


@pytest.mark.parametrize(("depth", "oblivious"), [(2, False), (6, False), (5, True)])
def test_saturated_gates(make, depth, oblivious):
    operands = make(depth=depth, oblivious=oblivious, trees=2)
    bias = operands[3].view(-1)
    bias[1::2] = bias.new_tensor([1e4, -torch.inf, torch.inf, -1e4]).repeat(99)[: len(bias) // 2]
    check(operands)


def test_an_infinite_feature_saturates_and_nan_stays_in_its_row(make):
    _, x, *parameters = make(depth=5)
    x[1, 0], x[2, 3], x[4, 1] = torch.inf, -torch.inf, torch.nan
    parameters[0][0, 0] = 0.5
    expected = reference.neurotree(x, *parameters)
    assert expected.isnan().flatten().tolist() == [row == 4 for row in range(9)]
    torch.testing.assert_close(neurotree.forward(x, *parameters), expected, equal_nan=True)


def test_tf32_only_when_allowed(make, triton_device):
    if runtime.card(torch.device(triton_device)).architecture < 80:
        pytest.skip("this GPU has no TF32")
    operands = make(depth=2)
    check(operands)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        check(operands, tolerance=1e-2)
        with pytest.raises(AssertionError):
            check(operands)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.gpu  # the interpreter has only one order
def test_results_repeat_bit_for_bit(make):
    operands = make(rows=5000, trees=17, depth=2)
    assert all(map(torch.equal, run(*operands), run(*operands)))


@pytest.mark.parametrize(("features", "outputs"), [(28, 1), (90, 40)])
def test_workspace_does_not_grow_with_rows(monkeypatch, features, outputs):
    class Allocations(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    def workspace(rows):
        shapes = [
            (rows, outputs),
            (rows, features),
            (64, 15, features),
            (64, 15),
            (64, 16, outputs),
        ]
        operands = [torch.empty(shape, device="meta") for shape in shapes]
        with Allocations() as allocations:
            results = run(*operands)
        return allocations.elements - sum(result.numel() for result in results)

    monkeypatch.setattr(type(neurotree.pack_kernel), "run", lambda *args, **kwargs: None)
    assert 0 < workspace(2**26) <= 1.1 * workspace(2**16)
