import pytest
import torch

import deeptlf_kernels as dk
from deeptlf_kernels.ops.backend import has_triton
from tests.kernels.ops.samples import ROWS, assert_matches_twin, neurotree_args, prepared, results


def test_leaf_weights_by_hand(backend):
    nodes = torch.tensor([[[0.25, 0.5, 1.0]]], device=backend)
    for form in (dk.leaf_weights, dk.reference.leaf_weights):
        assert form(nodes).tolist() == [[[0.125, 0.125, 0.75, 0.0]]]


@pytest.mark.parametrize("depth", range(1, 11))
def test_leaf_weights_with_gates_of_exactly_zero_and_one(backend, depth):
    for rows, trees in [(1, 1), (3, 5), (4, 4), (11, 3)]:
        nodes = (3 * torch.rand(rows, trees, 2**depth - 1) - 1).clamp(0, 1)
        for dtype in (torch.float32, torch.float64):
            assert_matches_twin("leaf_weights", [nodes], backend, dtype)


@pytest.mark.parametrize("oblivious", [False, True])
@pytest.mark.parametrize("depth", range(1, 11))
def test_every_depth(backend, depth, oblivious):
    args = neurotree_args(37, 5, 3, depth, 2, oblivious)
    assert_matches_twin("neurotree", args, backend)
    if backend == "cpu" or depth in (3, 8):
        assert_matches_twin("neurotree", args, backend, torch.float64)


def test_oblivious_trees_are_full_trees_that_share_gates():
    x, weight, bias, leaves = neurotree_args(depth=3, oblivious=True)
    level = torch.tensor([0, 1, 1, 2, 2, 2, 2])
    full = dk.neurotree(x, weight[:, level], bias[:, level], leaves)
    torch.testing.assert_close(dk.neurotree(x, weight, bias, leaves), full)


@pytest.mark.parametrize(
    ("size", "values"),
    [
        ("rows", ROWS),
        ("features", [1, 2, 4, 5, 8, 9, 15, 16, 17, 33, 49, 64, 65, 90, 519]),
        ("trees", [1, 2, 3, 4, 5, 6, 7, 13, 64]),
        ("outputs", [1, 3, 4, 5, 8, 15, 16, 17, 33, 65, 128]),
    ],
)
def test_boundaries(backend, size, values):
    for value in values:
        shape = {"rows": 70, "features": 6, "trees": 7, "depth": 3} | {size: value}
        assert_matches_twin("neurotree", neurotree_args(**shape), backend)


@pytest.mark.parametrize(("rows", "trees"), [(700, 8), (20, 300)])
@pytest.mark.parametrize("threads", [2, 3])
def test_threads_divide_rows_or_trees(set_threads, threads, rows, trees):
    set_threads(threads)
    args = neurotree_args(rows, 28, trees, 4, 5)
    first, second = (assert_matches_twin("neurotree", args, "cpu") for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("oblivious", [False, True])
def test_saturated_gates(backend, oblivious):
    x, weight, bias, leaves = neurotree_args(70, 6, 7, 3, 2, oblivious)
    bias = bias.where(bias.abs() < 0.5, 1e6 * bias)
    assert_matches_twin("neurotree", [x, weight, bias, leaves], backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gate_is_the_sigmoid_to_the_last_places(backend, dtype):
    """One gate, whose first leaf is 1 and second 0, over the whole line."""
    far = torch.tensor([800, 1e10, 1e30], dtype=dtype)
    x = torch.cat([torch.linspace(-40, 40, 8001, dtype=dtype), far, -far])
    parameters = [x.new_ones(1, 1, 1), x.new_zeros(1, 1), x.new_tensor([[[1], [0]]])]
    gate = dk.neurotree(*(t.to(backend) for t in (x[:, None], *parameters))).cpu()[:, 0]
    assert (gate - x.double().sigmoid()).abs().max() < 3 * torch.finfo(dtype).eps
    assert gate[-6:].tolist() == [1, 1, 1, 0, 0, 0]


def test_nan_stays_in_its_row(backend):
    x, *parameters = prepared("neurotree", neurotree_args(rows=40), backend)
    spoilt = x.detach().clone()
    spoilt[17, 1] = torch.nan
    expected = dk.neurotree(x, *parameters).detach()
    expected[17] = torch.nan
    torch.testing.assert_close(dk.neurotree(spoilt, *parameters), expected, equal_nan=True)


@pytest.mark.parametrize(("capability", "hip"), [((7, 0), None), ((9, 4), "7.0")])
def test_older_gpus_and_rocm_take_the_twin(monkeypatch, capability, hip):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.warns(UserWarning, match="compute capability 7.5"):
        assert not has_triton.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(("members", "rows", "threads"), [(1, 5, 1), (3, 70, 2), (2, 0, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_members(backend, set_threads, members, rows, threads, dtype):
    set_threads(threads)
    each = [neurotree_args(rows, 9, 3, 3) for _ in range(members)]
    args = [torch.stack(tensors) for tensors in zip(*each, strict=True)]
    assert_matches_twin("neurotree", args, backend, dtype)


def test_members_that_do_not_match_are_refused():
    x, weight, bias, leaves = (torch.stack([t, t]) for t in neurotree_args())
    with pytest.raises(RuntimeError, match=r"bias must have shape \[2, 2, 3\]"):
        dk.neurotree(x, weight, bias[:1], leaves)
    with pytest.raises(RuntimeError, match=r"weight must have shape \[1, 2, 3, 3\]"):
        dk.neurotree(x[:1], weight, bias, leaves)
    with pytest.raises(RuntimeError, match="at least one tree"):
        dk.neurotree(x[:0], weight[:0], bias[:0], leaves[:0])


def test_the_function_keeps_only_its_inputs(device):
    args = prepared("neurotree", neurotree_args(), device)
    assert_matches_twin("neurotree", args, device, function=dk.NeuroTreeFunction.apply)
    out = dk.NeuroTreeFunction.apply(*args)
    assert [t.data_ptr() for t in out.grad_fn.saved_tensors] == [t.data_ptr() for t in args]


def test_parameter_gradients_without_that_of_x(backend):
    args = prepared("neurotree", neurotree_args(rows=70), backend)
    expected = results("neurotree", args, lambda *a: dk.reference.neurotree(*a).sum())[2:]
    total = dk.neurotree(args[0].detach(), *args[1:]).sum()
    torch.testing.assert_close(list(torch.autograd.grad(-0.75 * total, args[1:])), expected)
