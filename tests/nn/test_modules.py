import copy
import io
import pickle

import pytest
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

import deeptlf_kernels as dk
from tests.forests import KINDS, probing_rows, random_forest


def soft_forest(forest):
    return dk.SoftForest(
        forest, torch.randn(forest.n_leaves, 3), torch.randn(3), torch.randn(99, 7)
    )


MAKERS = {
    "TreeLinear": lambda forest: dk.TreeLinear(forest, 3),
    "frozen": lambda forest: dk.TreeLinear(forest, 3).freeze(),
    "SoftForest": soft_forest,
    "NeuroTree": lambda forest: dk.NeuroTree(7, 3, n_trees=5, depth=3),
}
FOREST = random_forest("categorical", edges=False, split=1)
every = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@every
def test_state_dict_brings_its_own_forest(device, make):
    other = random_forest("float64", seed=1, edges=False, split=1)
    saved, module = make(FOREST).to(device), make(other).to(device)
    file, x = io.BytesIO(), torch.randn(50, 7, device=device)
    torch.save(saved.state_dict(), file)
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    torch.testing.assert_close(module(x), saved(x))


@every
def test_copies(device, make):
    module, x = make(FOREST).to(device), torch.randn(50, 7, device=device)
    for again in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.testing.assert_close(again(x), module(x))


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
    module, x = make(FOREST).to(device), torch.randn(50, 7, device=device)
    replica = torch.nn.parallel.replicate(module, [0, 1], detach=True)[1]
    torch.testing.assert_close(replica(x), module(x))


@every
def test_export_with_any_batch(make):
    module, file = make(FOREST), io.BytesIO()
    rows = {"x": {0: torch.export.Dim("rows")}}
    torch.export.save(torch.export.export(module, (torch.randn(4, 7),), dynamic_shapes=rows), file)
    x = torch.randn(300, 7)
    torch.testing.assert_close(torch.export.load(file).module()(x), module(x))


def test_inductor_trains_all_modules_in_one_graph(device):
    layers = torch.nn.ModuleList(make(FOREST) for make in MAKERS.values()).to(device)
    x = torch.randn(40, 7, device=device)

    def loss(x):
        return sum(layer(x) for layer in layers).square().mean()

    forms = loss, torch.compile(loss, fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), [*layers.parameters()]) for f in forms))


@pytest.mark.parametrize("name", ["TreeLinear", "frozen", "SoftForest"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_no_cast_changes_a_forest(device, name, dtype):
    module, x = MAKERS[name](FOREST).to(device), torch.randn(50, 7, device=device)
    expected, out = module(x), module.to(dtype)(x)
    assert out.dtype == dtype
    torch.testing.assert_close(out.float(), expected, rtol=0.05, atol=0.2)
    kept = tuple(module.forest.get().to("cpu"))
    torch.testing.assert_close(kept, tuple(FOREST), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_freeze_copies_the_current_weights(backend, kind):
    forest = random_forest(kind)
    layer, x = dk.TreeLinear(forest, 70).to(backend), probing_rows(forest, 200).to(backend)
    frozen, before = layer.freeze(), layer(x).detach()
    layer.weight.data.zero_()  # as a fused optimizer would: no version counter moves
    torch.testing.assert_close(frozen(x), before)
    torch.testing.assert_close(frozen(x[:1]), before[:1])
    torch.testing.assert_close(layer(x), layer.bias.expand(200, -1))


def test_the_state_holds_trees_and_no_plan():
    state = dk.TreeLinear(FOREST, 2).state_dict()
    assert set(state) == {"weight", "bias", *(f"forest.{name}" for name in FOREST.state())}
    assert "forest.tests" not in state


def test_a_damaged_or_different_forest_is_not_loaded():
    layer = dk.TreeLinear(FOREST, 2)
    with pytest.raises(RuntimeError, match="feature is out of range"):
        layer.load_state_dict(layer.state_dict() | {"forest.feature": FOREST.feature + 9})
    with pytest.raises(RuntimeError, match="the stored forest has"):
        layer.load_state_dict(dk.TreeLinear(random_forest(), 2).state_dict())


@pytest.mark.parametrize("oblivious", [False, True])
def test_neurotree_learns_xor(device, oblivious):
    layer, x = dk.NeuroTree(2, 1, 8, 2, oblivious).to(device), torch.randn(4, 64, 2, device=device)
    y, optimizer = x.prod(-1, keepdim=True).sign(), torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        (layer(x) - y).square().mean().backward()
        optimizer.step()
    assert (layer(x).sign() == y).float().mean() > 0.9


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dk.NeuroTree(3, 1, depth=11), "depth must be 1 to 10"),
        (lambda: dk.NeuroTree(3, 1, n_trees=0), "n_trees must be at least 1"),
        (lambda: dk.TreeLinear(FOREST, 0), "out_features must be at least 1"),
        (lambda: dk.TreeLinear("model.json", 2), "forest must be a Forest"),
        (lambda: soft_forest(FOREST.unique()), "forest has no trees"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
