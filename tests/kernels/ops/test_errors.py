import pytest
import torch
from torch._subclasses import FakeTensorMode

import deeptlf_kernels as dk
from tests.kernels.ops.samples import sample


def rank(tensor):
    return tensor[0]


def short(tensor):
    return tensor[..., :-1]


def fewer(tensor):
    return tensor[:-1]


# The operator, the argument to spoil, how, and what the message must say.
FAULTS = [
    ("encode", 0, rank, r"x must have shape \[rows, features\]"),
    ("encode", 0, short, "x has 3 columns, but the forest has 4"),
    ("encode", 0, torch.Tensor.long, "x must be float32"),
    ("encode", 1, lambda forest: forest[:3], "forest must be a Forest"),
    ("unpack", 0, torch.Tensor.long, "words must be int32"),
    ("unpack", 1, lambda n: 65, r"n_nodes must lie in \[0, 64\]"),
    ("unpack", 1, lambda n: -1, "n_nodes must lie in"),
    ("tree_linear", 0, short, "x has 3 columns"),
    ("tree_linear", 2, fewer, "weight has .* rows, but the forest has"),
    ("tree_linear", 3, short, r"bias must have shape \[2\]"),
    ("tree_linear", 3, torch.Tensor.double, "bias is torch.float64, but weight is"),
    ("leaf_weights", 0, short, "node_weights must have 2.depth - 1 nodes"),
    ("leaf_weights", 0, lambda t: t.new_zeros(1, 1, 2047), "depth 1 to 10"),
    ("neurotree", 0, short, "x has 2 columns, but weight has 3"),
    ("neurotree", 1, torch.Tensor.double, "weight is torch.float64, but x is"),
    ("neurotree", 2, short, r"bias must have shape \[2, 3\]"),
    ("neurotree", 3, lambda t: t[:, :3], "leaves must have 2.depth leaves"),
    ("neurotree", 3, lambda t: t[:, :2], "weight must have 1 gates"),
    ("soft_forest", 2, short, "threshold must have shape"),
    ("soft_forest", 3, torch.Tensor.double, "sharpness is torch.float64"),
    ("soft_forest", 4, fewer, "leaves must have shape"),
    ("soft_forest", 1, dk.Forest.unique, "forest has no trees"),
    ("leaf_index", 0, short, "x has 3 columns"),
    ("leaf_index", 1, dk.Forest.unique, "forest has no trees"),
    ("hard_forest", 1, dk.Forest.unique, "forest has no trees"),
    ("hard_forest", 2, fewer, "leaves must have shape"),
    ("hard_forest", 2, lambda t: t.detach().long(), "leaves must be float32"),
    ("hard_forest", 3, short, r"bias must have shape \[2\]"),
    ("tree_shap", 0, short, "x has 3 columns"),
    ("tree_shap", 2, fewer, "leaves must have shape"),
    ("tree_shap", 3, short, "cover must have shape"),
    ("tree_shap", 3, torch.Tensor.double, "cover is torch.float64, but leaves is"),
]


@pytest.mark.parametrize(("name", "index", "spoil", "message"), FAULTS)
def test_errors_name_the_argument(device, name, index, spoil, message):
    args = sample(name, device)
    args[index] = spoil(args[index])
    with pytest.raises(RuntimeError, match=message):
        getattr(dk, name)(*args)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match=message):
        getattr(dk, name)(*args)


@pytest.mark.parametrize(
    ("name", "index", "argument"),
    [
        ("encode", 1, "forest"),
        ("tree_linear", 2, "weight"),
        ("neurotree", 2, "bias"),
        ("soft_forest", 4, "leaves"),
    ],
)
def test_mixed_devices(device, name, index, argument):
    args = sample(name, device)
    args[index] = args[index].to("meta" if device == "cpu" else "cpu")
    with pytest.raises(RuntimeError, match=f"{argument} is on"):
        getattr(dk, name)(*args)


def test_a_cast_forest_is_refused(device):
    x, forest = sample("encode", device)
    with pytest.raises(RuntimeError, match="forest is damaged"):
        dk.encode(x, forest._replace(tests=forest.tests.float()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tree_output": torch.zeros(3).int()}, "tree_output needs .* a bias"),
        ({"bias": torch.zeros(2), "tree_output": torch.zeros(3).long()}, "must be torch.int32"),
        ({"bias": torch.zeros(2), "tree_output": torch.zeros(4).int()}, r"torch.int32 \[3\]"),
        ({"threshold": torch.zeros(1)}, "threshold must be torch.float32"),
    ],
)
def test_hard_forests_options(options, message):
    x, forest = sample("leaf_index")
    with pytest.raises(RuntimeError, match=message):
        dk.hard_forest(x, forest, torch.zeros(forest.n_leaves, 1), **options)
