"""Each operator behaves like one of PyTorch's own."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import deeptlf_kernels as dk
from tests.kernels.ops.samples import (
    DIFFERENTIABLE,
    TOLERANCE,
    TRAINED,
    assert_matches_twin,
    assert_near,
    results,
    sample,
)

# These functions skip their operator where they can, as on these small samples, so run both ways.
SHORTCUTS = {"tree_linear": "_is_small", "hard_forest": "_is_plain"}
BYPASSED = [f"{name}-operator" for name in SHORTCUTS]

every = pytest.mark.parametrize("name", [*TRAINED, *BYPASSED], indirect=True)
differentiable = pytest.mark.parametrize("name", [*DIFFERENTIABLE, *BYPASSED], indirect=True)


@pytest.fixture
def name(request, monkeypatch):
    name, _, operator = request.param.partition("-")
    if operator:
        module = sys.modules[f"deeptlf_kernels.ops.{name}"]
        monkeypatch.setattr(module, SHORTCUTS[name], lambda *_: False)
    return name


@every
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_without_gradients(device, name, dtype):
    args = sample(name, device, dtype, rows=70)
    constants = [a.detach() if torch.is_tensor(a) else a for a in args]
    assert_near([getattr(dk, name)(*constants)], results(name, args)[:1], TOLERANCE[dtype])


@every
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_dtypes(device, name, dtype):
    out = assert_matches_twin(name, sample(name, rows=70), device, dtype)[0]
    fixed = {"encode": torch.int32, "leaf_index": torch.int32, "unpack": torch.float32}
    assert out.dtype == fixed.get(name, dtype)


@every
def test_zero_rows(device, name):
    assert len(assert_matches_twin(name, sample(name, rows=0), device)[0]) == 0


@every
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: torch.stack([t, t, t], -1)[..., 1],
        lambda t: torch.cat([t, t], -1)[..., 1 : 1 + t.shape[-1]],
        lambda t: t[:1].expand(t.shape),
    ],
    ids=["transposed", "stepped", "offset", "expanded"],
)
def test_strides(device, name, view):
    args = [view(a) if torch.is_tensor(a) else a for a in sample(name, device, rows=70)]
    assert_matches_twin(name, args, device)


@every
def test_offsets_past_two_to_the_31(name, tmp_path):
    first, *rest = sample(name, rows=3)
    # The file is sparse, so the gaps between the rows take no room.
    step, dtype = 2**30 + 1024, first.detach().numpy().dtype
    storage = torch.from_numpy(np.memmap(tmp_path / "rows", dtype, "w+", shape=3 * step))
    apart = storage.as_strided(first.shape, (step, *first.stride()[1:])).copy_(first.detach())
    assert_matches_twin(name, [apart, *rest], "cpu")


@pytest.mark.parametrize("name", ["tree_linear", "hard_forest", *BYPASSED], indirect=True)
def test_hard_routes_record_nothing_for_x(name):
    x, *rest = (a.detach() if torch.is_tensor(a) else a for a in sample(name))
    assert not getattr(dk, name)(x.requires_grad_(), *rest).requires_grad


@differentiable
def test_the_gradient_of_a_sum(device, name):
    args = sample(name, device, rows=70)
    forms = getattr(dk, name), getattr(dk.reference, name)
    assert_near(*(results(name, args, lambda *a, f=f: f(*a).sum()) for f in forms), 1e-4)


@differentiable
def test_first_and_second_derivatives(device, name):
    args, slack = sample(name, device, torch.float64, rows=3), 1e-12 * (device == "cuda")
    op = getattr(dk, name)
    assert torch.autograd.gradcheck(spread(op, args), tensors(args), nondet_tol=slack)
    assert torch.autograd.gradgradcheck(
        spread(op, args), tensors(args), nondet_tol=slack, fast_mode=True
    )


def tensors(args):
    return tuple(arg for arg in args if torch.is_tensor(arg) and arg.requires_grad)


def spread(op, args):
    """`op` as a function of `tensors(args)`."""

    def call(*values):
        new = dict(zip(map(id, tensors(args)), values, strict=True))
        return op(*(new.get(id(arg), arg) for arg in args))

    return call


@differentiable
def test_forward_mode_and_torch_func(name):
    args = sample(name)
    forms = [spread(getattr(source, name), args) for source in (dk, dk.reference)]
    primals = [t.detach() for t in tensors(args)]
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(t, torch.randn_like(t)) for t in primals]
        torch.testing.assert_close(*(forward_ad.unpack_dual(f(*duals)).tangent for f in forms))
    torch.testing.assert_close(*(torch.func.jacrev(f)(*primals) for f in forms))


@every
def test_opcheck(device, name):
    outcome = torch.library.opcheck(getattr(torch.ops.deeptlf, name), sample(name, device))
    assert set(outcome.values()) == {"SUCCESS"}


@every
def test_compile_with_dynamic_rows(device, name):
    torch.compiler.reset()
    compiled = torch.compile(getattr(dk, name), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 70):
        assert_matches_twin(name, sample(name, rows=rows), device, function=compiled)


@every
def test_export_save_and_load(name):
    class Call(torch.nn.Module):
        def forward(self, *args):
            return getattr(dk, name)(*args)

    args, file = sample(name), io.BytesIO()
    torch.export.save(torch.export.export(Call(), tuple(args)), file)
    assert_matches_twin(name, args, "cpu", function=torch.export.load(file).module())


@every
def test_autocast_narrows_nothing(device, name):
    args = sample(name, device, rows=200)
    expected = results(name, args)
    with torch.autocast(device, torch.bfloat16):
        actual = results(name, args)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("function", [dk.neurotree, dk.NeuroTreeFunction.apply])
def test_autocast_takes_a_narrow_layers_output(device, function):
    x, *parameters = sample("neurotree", device)
    with torch.autocast(device, torch.bfloat16):
        actual = results("neurotree", [x, *parameters], lambda x, *p: function(x.bfloat16(), *p))
    assert_near(actual, results("neurotree", [x, *parameters]), TOLERANCE[torch.bfloat16])


@every
def test_meta_tensors(name):
    shapes = [[r.shape for r in results(name, sample(name, d))] for d in ("meta", "cpu")]
    assert shapes[0] == shapes[1]


@every
def test_the_twin_serves_a_device_without_kernels(name):
    args = [a.detach() if torch.is_tensor(a) else a for a in sample(name)]
    keys = torch.DispatchKeySet(torch.DispatchKey.MPS)
    out = getattr(torch.ops.deeptlf, name).default.redispatch(keys, *args)
    assert torch.equal(out, getattr(dk.reference, name)(*args))


@differentiable
def test_deterministic_algorithms(device, name, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    args = sample(name, rows=3000)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (assert_matches_twin(name, args, device) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


@every
def test_python_threads(device, name):
    calls = [sample(name, device, rows=300 + i) for i in range(8)]
    expected = [results(name, args) for args in calls]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda args: results(name, args), calls * 4))
    torch.testing.assert_close(actual, expected * 4, rtol=1e-4, atol=1e-3)


def test_dataloader_workers(set_threads):
    calls = [(name, sample(name, rows=5000)) for name in TRAINED]

    @torch.no_grad()
    def run(index):
        name, args = calls[index]
        return getattr(dk, name)(*args)

    set_threads(2)  # the parent has used its thread pool before it forks
    expected = [run(index) for index in range(len(calls))]
    loader = torch.utils.data.DataLoader(
        range(len(calls)), None, num_workers=2, collate_fn=run, multiprocessing_context="fork"
    )
    torch.testing.assert_close(list(loader), expected)


@pytest.mark.gpu
@every
def test_cuda_side_stream_and_graph(name):
    args, stream = sample(name, "cuda", rows=5000), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_matches_twin(name, args, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = results(name, args)
    with torch.no_grad():
        args[0].copy_(args[0].flip(0))
    graph.replay()
    assert_near(captured, assert_matches_twin(name, args, "cuda"), 1e-4)
