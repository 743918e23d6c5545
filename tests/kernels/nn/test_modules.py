from itertools import pairwise

import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import KINDS, probing_rows, random_forest
from tests.kernels.nn.modules import FOREST, leaf_table, soft_forest


@pytest.mark.parametrize("kind", KINDS)
def test_freeze_copies_the_current_weights(backend, kind):
    forest = random_forest(kind)
    layer, x = dk.TreeLinear(forest, 70).to(backend), probing_rows(forest, 200).to(backend)
    frozen, before = layer.freeze(), layer(x).detach()
    layer.weight.data.zero_()  # as a fused optimizer would: no version counter moves
    torch.testing.assert_close(frozen(x), before)
    torch.testing.assert_close(frozen(x[:1]), before[:1])
    torch.testing.assert_close(layer(x), layer.bias.expand(200, -1))


def test_a_frozen_layer_follows_writes_to_its_weight():
    layer, x = dk.TreeLinear(FOREST, 3, bias=False), torch.randn(9, 7)
    frozen = layer.freeze()
    frozen.weight.mul_(2)
    torch.testing.assert_close(frozen(x), 2 * layer(x))


def test_the_leaves_of_a_hard_forest_can_be_made_a_parameter():
    module, x = dk.HardForest(FOREST, *leaf_table(FOREST)), torch.randn(9, 7)
    module.leaves = torch.nn.Parameter(module.leaves)
    module(x).sum().backward()
    assert module.leaves.grad.sum(0).tolist() == [9 * FOREST.n_trees] * 3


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


@pytest.mark.parametrize("oblivious", [False, True])
@pytest.mark.parametrize(("n_trees", "depth"), [(64, 4), (8, 1), (200, 2), (4, 9)])
def test_a_new_neurotree_keeps_the_spread_that_a_linear_layer_does(n_trees, depth, oblivious):
    torch.manual_seed(0)
    out = dk.NeuroTree(16, 64, n_trees, depth, oblivious)(torch.randn(500, 16))
    assert 0.45 < out.std(0).mean() < 0.7 and out.mean(0).abs().mean() < 0.3


@pytest.mark.parametrize(("widths", "rate"), [((4, 1), 1e-2), ((4, 8, 8, 8, 1), 1e-3)])
def test_neurotrees_train_as_their_docstring_says(widths, rate):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(dk.NeuroTree(*sizes) for sizes in pairwise(widths)))
    x = torch.randn(301, 64, 4)
    y, optimizer = x[..., :1] * x[..., 1:2], torch.optim.Adam(model.parameters(), rate)
    for rows, target in zip(x[:-10], y, strict=False):
        optimizer.zero_grad()
        (model(rows) - target).square().mean().backward()
        optimizer.step()
    assert (model(x[-10:]) - y[-10:]).square().mean() < 0.15 * y.var()


@pytest.mark.parametrize("oblivious", [False, True])
def test_leaf_probabilities_give_the_output(device, oblivious):
    layer, x = dk.NeuroTree(3, 2, 5, 3, oblivious).to(device), torch.randn(4, 6, 3, device=device)
    shares = layer.leaf_probabilities(x)
    torch.testing.assert_close(torch.einsum("abtl,tlp->abp", shares, layer.leaves) / 5, layer(x))
    torch.testing.assert_close(shares.sum(-1), x.new_ones(4, 6, 5))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_feature_weights_are_scaled_derivatives(mode):
    layer, x = dk.NeuroTree(3, 2, 5, 3), torch.randn(40, 3) * torch.tensor([1, 0.1, 2])
    slopes = torch.func.jacrev(lambda x: dk.reference.neurotree(x, *layer.parameters()).sum(0))(x)
    expected = slopes.square().mean((0, 1)).sqrt() * x.std(0)
    with mode():
        torch.testing.assert_close(layer.feature_weights(x.clone()), expected / expected.sum())
    assert layer.weight.grad is None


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
