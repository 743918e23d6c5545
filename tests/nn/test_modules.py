import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import KINDS, probing_rows, random_forest
from tests.nn.modules import FOREST, soft_forest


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
