"""The twin of tree_shap against the definition, and the kernels against the twin."""

import functools

import numpy as np
import pytest
import torch

import deeptlf_kernels as dk
from deeptlf_kernels.reference.encode import goes_right
from tests import shapley
from tests.forests import KINDS, chain, probing_rows, random_forest, symmetric_forest
from tests.kernels.ops.samples import ROWS, TOLERANCE, assert_near, tree_shap_args

every_game = pytest.mark.parametrize("game", ["cover", "pairs", "background"])
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def run(device, args, dtype=torch.float64):
    """The rows keep their type, which decides routes, and the values take `dtype`."""
    args = [arg.to(device) if hasattr(arg, "to") else arg for arg in args]
    cast = [a.to(dtype) if i in (2, 3, 5) and a is not None else a for i, a in enumerate(args)]
    return dk.tree_shap(*cast).cpu()


def assert_matches(device, args):
    expected = dk.reference.tree_shap(*args)
    for dtype in (torch.float32, torch.float64):
        assert_near([run(device, args, dtype)], [expected], TOLERANCE[dtype])


@every_game
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("player", [[0, 1, 2, 3, 4], [3, 1, 3, 0, 1]], ids=["own", "shared"])
def test_the_twin_equals_the_definition(game, kind, player):
    torch.manual_seed(0)
    forest = random_forest(kind, n_trees=4, depth=6, n_features=5, split=0.75)
    args = tree_shap_args(probing_rows(forest, 6, torch.float64), forest, game)
    x, _, leaves, cover, background, bias = args[:6]
    args[7] = torch.tensor(player, dtype=torch.int32)
    if cover is None:

        def margin(rows):
            return dk.hard_forest(torch.from_numpy(rows), forest, leaves)

        worth = shapley.worth_by_background(margin, x.numpy(), background.numpy(), player, 5)
    else:
        arrays = (t.numpy() for t in (goes_right(x, forest), leaves, cover))
        worth = shapley.worth_by_cover(forest, *arrays, player, 5)
    expected = (shapley.pairs if game == "pairs" else shapley.values)(worth + bias.numpy())
    np.testing.assert_allclose(dk.reference.tree_shap(*args), expected, rtol=0, atol=1e-12)


@every_game
@every_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node(backend, game, kind, dtype):
    forest = random_forest(kind, n_trees=6)
    assert_matches(backend, tree_shap_args(probing_rows(forest, 70, dtype), forest, game))


SHAPES = {
    "leaves alone": lambda: random_forest(depth=0),
    "stumps and leaves": lambda: random_forest(n_trees=40, depth=1, split=0.6),
    "one feature": lambda: random_forest(n_trees=3, depth=6, n_features=1),
    "deep": lambda: random_forest(n_trees=3, depth=13, n_features=40, split=0.7),
    "chain of 3 features": lambda: chain(60),
    "chain of 70 features": lambda: chain(70, n_features=141),  # more than a pattern's word holds
    "symmetric": lambda: symmetric_forest([1, 2, 6, 3]),
}


@every_game
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_tree(backend, game, shape):
    forest = SHAPES[shape]()
    assert_matches(backend, tree_shap_args(probing_rows(forest, 5), forest, game, outputs=1))


@every_game
def test_an_output_for_each_tree_and_shared_players(backend, game):
    forest = random_forest("categorical")
    args = tree_shap_args(probing_rows(forest, 20), forest, game, outputs=3)
    args[2] = args[2][:, :1]
    args[6:8] = torch.randint(3, (forest.n_trees,)).int(), torch.randint(7, (7,)).int()
    assert_matches(backend, args)


@functools.cache
def large_forest():
    """Of several stages, with more sums than one stage holds."""
    return random_forest(n_trees=300, depth=7, n_features=60, split=0.93)


@every_game
@every_dtype
def test_values_add_up_and_do_not_depend_on_the_batch(backend, set_threads, game, dtype):
    forest = large_forest()
    args = tree_shap_args(probing_rows(forest, 130), forest, game, outputs=1)
    x, _, leaves, _, _, bias = args[:6]
    whole = run(backend, args, dtype)
    margin = dk.hard_forest(x, forest, leaves, bias)
    assert_near([whole.double().flatten(2).sum(2)], [margin], TOLERANCE[dtype])
    for rows, threads in ((1, 1), (9, 2), (67, 3)):
        set_threads(threads)
        part = run(backend, [x[-rows:], *args[1:]], dtype)
        if backend == "cpu" or game == "cover":
            assert torch.equal(part, whole[-rows:])


@every_game
def test_every_number_of_rows(backend, game):
    forest = random_forest(n_trees=3, depth=6)
    args = tree_shap_args(probing_rows(forest, ROWS[-1]), forest, game, outputs=1)
    whole = run(backend, args, torch.float32)
    for rows in ROWS:
        part = run(backend, [args[0][-rows:], *args[1:]], torch.float32)
        assert_near([part], [whole[-rows:]], 0 if backend == "cpu" else 1e-6)


@pytest.mark.parametrize("rows", [1, 600])
def test_a_large_background_is_the_mean_of_its_parts(backend, rows):
    """Few rows are listed one by one, and many are counted by pattern."""
    forest = random_forest(n_trees=2, depth=9, n_features=30, split=0.8, seed=1)
    args = tree_shap_args(probing_rows(forest, rows), forest, "background")
    background = probing_rows(forest, 600, seed=5)

    def against(part):
        return run(backend, [*args[:4], part, *args[5:]])

    parts = torch.stack([against(part) for part in background.split(15)])
    assert_near([against(background)], [parts.mean(0)], 1e-11)


def test_nothing_is_recorded_for_autograd():
    forest = random_forest()
    args = tree_shap_args(probing_rows(forest, 3).requires_grad_(), forest, "cover")
    args[2].requires_grad_()
    assert not dk.tree_shap(*args).requires_grad
    assert not dk.reference.tree_shap(*args).requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give either cover or background"),
        ({"cover": torch.ones(2), "background": torch.ones(1, 1)}, "and not both"),
        ({"background": torch.ones(1, 1), "pairs": True}, "pairs need cover"),
        ({"background": torch.ones(0, 1)}, "background must have at least one row"),
        ({"background": torch.ones(1, 2)}, "background must have .* of 1 columns"),
        ({"cover": torch.ones(2), "player": torch.zeros(1).long()}, "player must be torch.int32"),
    ],
)
def test_errors_in_the_options(options, message):
    forest = dk.Forest.from_arrays([0], [0.5], [True])
    with pytest.raises(RuntimeError, match=message):
        dk.tree_shap(torch.ones(3, 1), forest, torch.ones(2, 1), **options)


def test_runs_of_trees_that_threads_plan_side_by_side(set_threads):
    """The first tree's plan is too large for one turn, so those after it wait."""
    forest = symmetric_forest([11, 3, 8, 2, 9])
    args, found = tree_shap_args(probing_rows(forest, 2), forest, outputs=24), []
    for threads in (1, 2, 3):
        set_threads(threads)
        found.append(run("cpu", args))
    assert all(torch.equal(found[0], other) for other in found[1:])
    assert_near(found[:1], [dk.reference.tree_shap(*args)], TOLERANCE[torch.float64])
