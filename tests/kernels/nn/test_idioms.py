"""What PyTorch's documentation does with `nn.Linear`, done with every module."""

import copy
import io
import pickle
import warnings

import pytest
import safetensors.torch
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import deeptlf_kernels as dk
from tests.kernels.nn.modules import (
    FOREST,
    MAKERS,
    OTHER,
    assert_holds,
    every,
    every_with_forest,
    soft_forest,
)


@pytest.fixture
def x(device):
    return torch.randn(24, 7, device=device)


def nudged(module):
    for parameter in module.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return module


def through_torch(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@every
def test_state_dict_brings_its_own_forest(make, x):
    saved = make().to(x.device)
    for state in (
        through_torch(saved.state_dict(), map_location="cpu"),
        safetensors.torch.load(safetensors.torch.save(saved.state_dict())),
    ):
        module = make(OTHER).to(x.device)
        module.load_state_dict(state)
        assert_close(module(x), saved(x))


@every
@pytest.mark.parametrize("training", [False, True])
def test_copies(make, x, training):
    module = make().to(x.device).train(training)
    stored = through_torch(module, weights_only=False)
    for again in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), stored):
        assert_close(again(x), module(x))
        assert all(part.training == training for part in again.modules())


@every
@pytest.mark.parametrize("shape", [(), (1,), (0,), (4, 6), (2, 0), (2, 3, 4)])
def test_leading_dimensions(make, x, shape):
    module, x = make().to(x.device), x[: torch.Size(shape).numel()]
    assert_close(module(x.view(*shape, 7)), module(x).view(*shape, 3))


@every
@pytest.mark.filterwarnings("ignore:.*prototype")
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda x: x.numpy(), "must be a Tensor"),
        (lambda x: x[0, 0], "must have shape"),
        (lambda x: x[:, :6], "6 columns"),
        (lambda x: x.long(), "must be float32"),
        (lambda x: x.to_sparse(), "must be dense"),
        (lambda x: torch.nested.as_nested_tensor([x, x[:2]]), "must be dense"),
    ],
)
def test_bad_input(make, bad, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        make()(bad(torch.randn(5, 7)))


@every_with_forest
def test_surplus_columns_are_refused(make):
    with pytest.raises(RuntimeError, match="8 columns, and the forest has 7"):
        make()(torch.randn(5, 8))


def test_a_hand_made_forest_need_not_know_the_width():
    module, x = dk.TreeLinear(dk.Forest.from_arrays([1], [0.0], [True]), 3), torch.randn(5, 8)
    with warnings.catch_warnings(action="error"):
        expected = module(x[:, :2])
    torch.compiler.reset()
    for call in (module, torch.compile(module, fullgraph=True, backend="eager")):
        with pytest.warns(UserWarning, match="more columns than the forest"):
            assert_close(call(x), expected)


@every_with_forest
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_no_cast_changes_a_forest(make, x, dtype):
    module = make().to(x.device)
    expected, out = module(x), module.to(dtype)(x)
    assert out.dtype == dtype
    assert_close(out.float(), expected, rtol=0.05, atol=0.2)
    assert_holds(module)


@every
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
    ],
    ids=["SWA", "EMA", "EMA by tensor"],
)
def test_the_average_of_a_constant_module(make, x, use_buffers, options):
    module = torch.nn.Sequential(make(), torch.nn.Linear(3, 1)).to(x.device)
    average = swa_utils.AveragedModel(module, use_buffers=use_buffers, **options)
    for _ in range(5):
        average.update_parameters(module)
    assert_close(average(x), module(x), rtol=1e-4, atol=1e-4)


@every_with_forest
def test_writing_into_a_state_dict_spares_the_forest(make):
    module = make(copy.deepcopy(FOREST))
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert_holds(module)


@every_with_forest
@pytest.mark.parametrize("by_meta", [False, True])
def test_to_empty_discards_parameters_alone(make, x, by_meta):
    module = make().to(x.device)
    expected, parameters = module(x), copy.deepcopy(dict(module.named_parameters()))
    if by_meta:
        module = pickle.loads(pickle.dumps(copy.deepcopy(module.to("meta"))))
        assert module(x.to("meta")).shape == expected.shape
        assert all(tensor.is_meta for tensor in module.state_dict().values())
    module.to_empty(device=x.device).load_state_dict(parameters, strict=False)
    assert_holds(module)
    assert_close(module(x), expected)


@every
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("forest", [OTHER, OTHER.to("meta")], ids=["real", "meta"])
def test_built_on_meta_and_then_loaded(make, forest, assign):
    saved, x = make(), torch.randn(9, 7)
    with torch.device("meta"):
        module = make(forest)
    assert all(tensor.is_meta for tensor in [*module.parameters(), *module.buffers()])
    if not assign:
        module.to_empty(device="cpu")
    module.load_state_dict(saved.state_dict(), assign=assign)
    assert_close(module(x), saved(x))


def test_a_forest_without_contents_is_not_used():
    layer = dk.TreeLinear(FOREST.to("meta"), 3).to_empty(device="cpu")
    with pytest.raises(RuntimeError, match="has no contents"):
        layer(torch.randn(2, 7))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (dk.TreeLinear, (FOREST, 3)),
        (dk.NeuroTree, (7, 3)),
        (dk.SoftForest, (FOREST, torch.randn(FOREST.n_leaves, 3), torch.ones(3), torch.eye(7))),
    ],
)
def test_skip_init(kind, arguments, x):
    modules = (
        kind(*arguments).to(x.device),
        torch.nn.utils.skip_init(kind, *arguments, device=x.device),
    )
    for module in modules:
        torch.manual_seed(0)
        module.reset_parameters()
    assert_close(*(module(x) for module in modules))


def test_dtype_argument():
    assert soft_forest(dtype=torch.float64)(torch.randn(2, 7)).dtype == torch.float64


@every
def test_functional_call(make, x):
    module, other = make().to(x.device), make().to(x.device)
    before, tensors = module(x), (dict(other.named_parameters()), dict(other.named_buffers()))
    for base in (module, copy.deepcopy(module).to("meta")):
        assert_close(functional_call(base, tensors, x), other(x))
    assert_close(functional_call(module, other.state_dict(), x), other(x))
    assert_close(module(x), before)


@every_with_forest
def test_functional_call_refuses_another_forest(make):
    module, other, x = make(), make(OTHER), torch.randn(9, 7)
    for tensors in (dict(other.named_buffers()), other.state_dict()):
        with pytest.raises(RuntimeError, match="another forest"):
            functional_call(module, tensors, x)
    assert_holds(module)


@every
def test_vmap_over_rows(make, x):
    module = make().to(x.device)
    assert_close(vmap(module)(x), module(x))
    assert_close(vmap(module)(x.view(4, 6, 7)), module(x).view(4, 6, 3))


@every
def test_an_ensemble_side_by_side(make, x):
    members = [nudged(make()).to(x.device) for _ in range(3)]
    tensors, base = stack_module_state(members), copy.deepcopy(members[0]).to("meta")
    for dim, inputs in ((None, [x] * 3), (0, x.view(3, 8, 7))):
        call = vmap(lambda tensors, x: functional_call(base, tensors, x), (0, dim))
        expected = torch.stack([member(rows) for member, rows in zip(members, inputs, strict=True)])
        assert_close(call(tensors, x if dim is None else inputs), expected)


@every
def test_per_sample_gradients(make, x):
    model = torch.nn.Sequential(make(), torch.nn.Linear(3, 1)).to(x.device)
    parameters = dict(model.named_parameters())
    each = vmap(grad(lambda p, row: functional_call(model, p, row).sin().sum()), (None, 0))
    expected = torch.autograd.grad(model(x[5]).sin().sum(), [*parameters.values()])
    assert_close([g[5] for g in each(parameters, x).values()], expected, rtol=1e-4, atol=1e-4)


@every
@pytest.mark.parametrize(
    "zeroed",
    [
        lambda module, name: prune.random_unstructured(module, name, 1.0),
        lambda module, name: parametrize.register_parametrization(
            module, name, torch.nn.Threshold(torch.inf, 0)
        ),
    ],
    ids=["prune", "parametrize"],
)
def test_pruning_and_parametrizations(make, x, zeroed):
    module = nudged(make()).to(x.device)
    plain = copy.deepcopy(module)
    for name, parameter in plain.named_parameters():
        parameter.data.zero_()
        zeroed(module, name)
    assert_close(module(x), plain(x))


@every
def test_shared_memory_and_type(make):
    module, x = make(), torch.randn(9, 7)
    expected = module(x)
    assert_close(module.share_memory()(x), expected)
    assert_close(module.type(torch.float64)(x.double()).float(), expected)


@every
def test_between_other_layers_under_autocast(make, x):
    layers = torch.nn.Linear(7, 7), make(), torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 1)
    model = torch.nn.Sequential(*layers).to(x.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        model(x).sum().backward()
    assert all(p.grad.isfinite().all() for p in model[1:].parameters())


@every_with_forest
def test_an_average_of_state_dicts_moves_no_threshold(make):
    module = make()
    state = module.state_dict()
    for tensor in state.values():
        if tensor.is_floating_point():
            tensor.copy_(sum(tensor / 7 for _ in range(7)))
    with pytest.raises(RuntimeError, match="only by rounding"):
        module.load_state_dict(state)
    assert_holds(module)


@every
@pytest.mark.parametrize("wrap", [torch.nn.Sequential, lambda module: module], ids=["in", "root"])
def test_fx(make, x, wrap):
    module = wrap(make()).to(x.device)
    names, traced = [*module.state_dict()], torch.fx.symbolic_trace(module)
    assert_close(traced(x), module(x))
    assert [*module.state_dict()] == names
    assert [*map(id, traced.parameters())] == [*map(id, module.parameters())]


@every
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_torchscript_traces_and_does_not_script(make):
    module, x, file = make(), torch.randn(300, 7), io.BytesIO()
    torch.jit.save(torch.jit.trace(module, x[:4]), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    for rows in (x, x[:1], x):
        assert_close(traced(rows), module(rows))
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.script(torch.nn.Sequential(module))


@every
def test_made_in_inference_mode(make, x):
    with torch.inference_mode():
        module = make().to(x.device)
        assert_close(module(x), copy.deepcopy(module)(x))


@every
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(make, x, reentrant):
    model = torch.nn.Sequential(make(), torch.nn.Linear(3, 1)).to(x.device)
    gradients = []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        model.zero_grad()
        call(x.requires_grad_()).sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)


@every
def test_a_replica_of_data_parallel(device, make, monkeypatch):
    def broadcast(tensors, devices):
        """What a second GPU receives: slices of one flat buffer for each dtype."""
        copies = {}
        for dtype in {t.dtype for t in tensors}:
            bucket = [t for t in tensors if t.dtype == dtype]
            flat = torch.cat([bucket[0].new_zeros(1), _flatten_dense_tensors(bucket)])[1:]
            copies.update(zip(bucket, _unflatten_dense_tensors(flat, bucket), strict=True))
        return [tensors, [copies[t] for t in tensors]]

    monkeypatch.setattr(torch.nn.parallel.comm, "broadcast_coalesced", broadcast)
    module, x = make().to(device), torch.randn(50, 7, device=device)
    replica = torch.nn.parallel.replicate(module, [0, 1], detach=True)[1]
    assert_close(replica(x), module(x))


@every
def test_export_with_any_batch(make):
    module, file = make(), io.BytesIO()
    rows = {"x": {0: torch.export.Dim("rows")}}
    torch.export.save(torch.export.export(module, (torch.randn(4, 7),), dynamic_shapes=rows), file)
    x = torch.randn(300, 7)
    assert_close(torch.export.load(file).module()(x), module(x))


def test_inductor_trains_all_modules_in_one_graph(device):
    layers = torch.nn.ModuleList(make() for make in MAKERS.values()).to(device)
    x = torch.randn(40, 7, device=device)

    def loss(x):
        return sum(layer(x) for layer in layers).square().mean()

    forms = loss, torch.compile(loss, fullgraph=True)
    assert_close(*(torch.autograd.grad(f(x), [*layers.parameters()]) for f in forms))


def test_aot_inductor_packages_all_modules(device, tmp_path):
    class Everything(torch.nn.ModuleList):
        def forward(self, x):
            return torch.cat([layer(x) for layer in self], 1)

    module, x = Everything(make() for make in MAKERS.values()).to(device), torch.randn(300, 7)
    x, rows = x.to(device), torch.export.Dim("rows")
    program = torch.export.export(module, (x[:4],), dynamic_shapes=({0: rows},))
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/m.pt2")
    loaded = torch._inductor.aoti_load_package(path)
    for batch in (x, x[:1], x):
        assert_close(loaded(batch), module(batch))
