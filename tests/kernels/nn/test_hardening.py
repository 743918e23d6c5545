"""What becomes of a trained `SoftForest`: its hard form, its rules and its `state_dict`."""

import pytest
import torch
from torch.testing import assert_close

import deeptlf_kernels as dk
from tests.forests import KINDS, probing_rows, random_forest
from tests.kernels.nn.modules import FOREST, WITH_FOREST, by_class, soft_forest

boosters = pytest.mark.parametrize("name", [name for name in WITH_FOREST if "Forest" in name])


def trained(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return module


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_harden_routes_every_row_as_hard_gates_do(device, kind, dtype):
    forest = random_forest(kind)
    soft = trained(soft_forest(forest)).to(device)
    hard = soft.harden()
    assert (hard.forest.threshold.cpu() != forest.threshold)[forest.threshold.isfinite()].any()
    x = torch.cat([probing_rows(f, 2000, dtype) for f in (forest, hard.forest)]).to(device)
    assert_close(hard(x), soft(x, hard=True), rtol=0, atol=0)


def test_hard_gates_are_the_limit_of_sharp_ones():
    torch.manual_seed(0)
    soft, x = trained(by_class(dk.SoftForest, FOREST)), torch.randn(200, 7)
    hard = soft.harden()
    torch.nn.init.constant_(soft.sharpness_shift, 5)
    assert_close(hard(x), soft(x))


def test_rules_say_what_moved():
    forest = dk.Forest.from_arrays([0, 1], [0.5, 2.0], default_left=[True, False])
    soft = dk.SoftForest(forest, torch.ones(4, 1), torch.zeros(1))
    soft.threshold_shift.data[1] = -0.125
    assert {name: values.tolist() for name, values in soft.rules().items()} == {
        "tree": [0, 1],
        "feature": ["x0", "x1"],
        "booster": ["x0 >= 0.5", "x1 >= 2 or missing"],
        "trained": ["x0 >= 0.5", "x1 >= 0.75 or missing"],
        "threshold": [0.5, 0.75],
        "shift": [0.0, -1.25],
        "width": [1.0, 1.0],
    }


@boosters
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rebuilt_from_a_state_dict_alone(device, name, dtype):
    module, x = trained(WITH_FOREST[name]()).to(device, dtype), torch.randn(50, 7, device=device)
    state = torch.nn.Sequential(module, torch.nn.Linear(3, 1)).state_dict()
    assert_close(type(module).from_state_dict(state, "0.")(x).to(dtype), module(x), rtol=0, atol=0)
    with pytest.raises(ValueError, match="another prefix"):
        type(module).from_state_dict(state)


@pytest.mark.parametrize("name", ["SoftForest by class", "HardForest by class"])
def test_a_stored_output_out_of_range_is_refused(name):
    module = WITH_FOREST[name]()
    state = {k: v + 1 if "tree_output" in k else v for k, v in module.state_dict().items()}
    with pytest.raises(ValueError, match=r"tree_output must hold an integer in \[0, 3\)"):
        module.load_state_dict(state)


def test_a_state_with_every_class_in_every_leaf_fills_a_module_by_class():
    """Release 0.1.0 stored a booster with many classes so."""
    saved, module, x = trained(soft_forest()), by_class(dk.SoftForest), torch.randn(50, 7)
    optimizer = torch.optim.Adam(module.parameters())
    module(x).sum().backward()
    module.load_state_dict(saved.state_dict())
    assert_close(module(x), saved(x))
    module(x).sum().backward()
    optimizer.step()
    assert (module.leaf_shift != saved.leaf_shift).any(0).all()
