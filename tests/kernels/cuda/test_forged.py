"""A forged forest may give any result, but never a fault under AddressSanitizer or UBSan."""

import numpy as np
import pytest
import torch

from deeptlf_kernels import _C, encode, reference
from tests.forests import KINDS, probing_rows, random_forest, symmetric_forest
from tests.kernels.cuda.host import PLAN
from tests.kernels.ops.samples import tree_shap_args

pytestmark = pytest.mark.parametrize("target", ["cuda-address", *_C.instruction_sets()])


def forge(forest, rng):
    """Change lengths in ways that the operators' checks of shapes accept, and then contents."""
    fields = {name: getattr(forest, name).numpy() for name in (*PLAN, "columns")}
    for name in ["groups", "cuts", "slots", "sets", "entries", "tree_start", "columns"]:
        if rng.random() < 0.25:
            least = {"groups": 1, "slots": 1, "columns": 1, "tree_start": 2}.get(name, 0)
            length = rng.choice([least, rng.integers(least, 2 * len(fields[name]) + 3)])
            fields[name] = np.resize(fields[name], (length, *fields[name].shape[1:]))
    n_bins = len(fields["cuts"]) + 2 * len(fields["groups"])
    fields["entry_start"] = np.resize(fields["entry_start"], n_bins + 1)
    fields["roots"] = np.zeros(len(fields["tree_start"]) - 1, np.int32)
    if rng.random() < 0.5:
        fields["extent"] = np.empty((*rng.choice([0, 1, 3, 1000], 2), 0), np.uint8)

    lengths = np.array([forest.n_nodes, n_bins, *map(len, fields.values())])
    near = (lengths[:, None] + [-1, 0, 1]).flatten()
    for name in PLAN:
        array = fields[name]
        limits = np.iinfo(array.dtype)
        pool = [*near, *~near, *range(-3, 8), limits.min, limits.min + 1, limits.max]
        pool += [*rng.integers(limits.min, limits.max, 9), *rng.permutation(array.flat)[:30]]
        change = rng.random(array.shape) < rng.choice([0, 0.03, 0.3, 1])
        fields[name] = np.where(change, rng.choice(pool, array.shape), array).astype(array.dtype)
    return forest._replace(**{name: torch.from_numpy(array) for name, array in fields.items()})


@pytest.mark.parametrize("kind", KINDS)
def test_forged_forests(host, target, kind):
    rng = np.random.default_rng(list(KINDS).index(kind))
    sound = random_forest(kind, n_trees=5, depth=3)
    rows = probing_rows(sound, 140, torch.float64)
    assert torch.equal(host.encode(rows, sound), reference.encode(rows, sound))
    for _ in range(8 if target == "cuda-address" else 25):
        forest = forge(sound, rng)
        dtype, outputs = [torch.float32, torch.float64][rng.integers(2)], rng.choice([1, 3, 9])
        x = rows[: rng.choice([1, 17, 140]), torch.arange(forest.n_features) % 7].to(dtype)
        assert encode(x[:0], forest).shape[0] == 0, "the operator would have refused this forest"
        host.device["shared_bytes"] = rng.choice([20, 227]) * 1024
        grad = torch.ones(len(x), outputs, dtype=dtype)
        nodes, leaves = grad.new_ones(forest.n_nodes), grad.new_ones(forest.n_leaves, outputs)
        host.encode(x, forest)
        host.tree_linear(x, forest, leaves[: forest.n_nodes])
        host.tree_linear_backward(grad, x, forest)
        output = None
        if outputs == 3:
            output = torch.arange(forest.n_trees, dtype=torch.int32) * 2 - 3
            leaves = leaves[:, :1].contiguous()
        host.soft_forest(x, forest, nodes, nodes, leaves, output, outputs)
        host.soft_forest_backward(grad, x, forest, nodes, nodes, leaves, True, output)
        route(host, x, forest, grad, rng)


def route(host, x, forest, grad, rng):
    leaves = grad.new_ones(forest.n_leaves, grad.shape[1])
    tree_output = torch.from_numpy(rng.integers(-3, 12, forest.n_trees, np.int32))
    threshold = torch.zeros(forest.n_nodes) if rng.random() < 0.3 else None
    shared_bytes = host.device["shared_bytes"]
    for room in (8 * 1024, shared_bytes):  # in the first, a GPU cannot stage keys
        host.device["shared_bytes"] = room
        host.leaf_index(x[: 17 if room < shared_bytes else None], forest)
    host.hard_forest(x, forest, leaves, threshold=threshold)
    host.hard_forest(x, forest, leaves[:, :1].contiguous(), grad[0], tree_output)
    host.hard_forest_backward(grad, x, forest, tree_output if rng.random() < 0.5 else None)


@pytest.mark.parametrize("shape", ["deep", "symmetric"])
def test_forged_trees_that_are_folded_in_part(host, target, shape):
    rng = np.random.default_rng(0)
    deep = shape == "deep"
    sound = random_forest("categorical", 2, 10, split=0.95) if deep else symmetric_forest([3, 9])
    x = probing_rows(sound, 40 if target == "cuda-address" else 600)
    assert torch.equal(host.leaf_index(x, sound), reference.leaf_index(x, sound))
    for _ in range(12):
        forest = forge(sound, rng)
        rows = x[:, torch.arange(forest.n_features) % x.shape[1]]
        route(host, rows, forest, torch.ones(len(x), 2), rng)


@pytest.mark.parametrize("kind", ["categorical", "zero_missing"])
def test_forged_forests_are_explained(host, target, kind):
    rng = np.random.default_rng(0)
    sound = random_forest(kind, n_trees=5, depth=4)
    rows = probing_rows(sound, 70, torch.float64)
    games = ["cover"] if target == "cuda-address" else ["cover", "pairs", "background"]
    for game in games:
        args = tree_shap_args(rows, sound, game)
        torch.testing.assert_close(host.tree_shap(*args), reference.tree_shap(*args))
    for _ in range(20):
        forest, dtype = forge(sound, rng), [torch.float32, torch.float64][rng.integers(2)]
        x = rows[: rng.choice([1, 17, 70]), torch.arange(forest.n_features) % 7].to(dtype)
        args = tree_shap_args(x, forest, dtype=dtype)
        args[7] = torch.from_numpy(rng.integers(-3, 12, x.shape[1], np.int32))
        if rng.random() < 0.5:
            args[2] = args[2][:, :1].contiguous()
            args[6] = torch.from_numpy(rng.integers(-3, 12, forest.n_trees, np.int32))
        for game in games:
            cover, background = (None, x) if game == "background" else (args[3], None)
            host.tree_shap(*args[:3], cover, background, *args[5:8], game == "pairs")
