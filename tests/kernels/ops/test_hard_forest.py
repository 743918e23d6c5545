"""leaf_index and hard_forest, on each of their paths: walks, whole folds, and folds of a top."""

import numpy as np
import pytest
import torch

import deeptlf_kernels as dk
from deeptlf_kernels.forest import from_trees
from deeptlf_runtime.flatten import flatten
from tests.forests import (
    KINDS,
    chain,
    probing_rows,
    random_forest,
    random_source,
    source_goes_right,
    symmetric_forest,
)
from tests.kernels.ops.samples import ROWS, assert_matches_twin


def assert_routes(forest, x, device):
    actual = dk.leaf_index(x.to(device), forest.to(device)).cpu()
    assert torch.equal(actual, dk.reference.leaf_index(x, forest))


def sum_in_order(x, forest, leaves, bias, tree_output=None):
    first_leaf = forest.tree_start[:-1] + torch.arange(forest.n_trees)
    total = bias.repeat(len(x), 1)
    for tree, leaf in enumerate((dk.reference.leaf_index(x, forest) + first_leaf).T):
        first = 0 if tree_output is None else tree_output[tree]
        total[:, first : first + leaves.shape[1]] += leaves[leaf]
    return total


def on(device, *args):
    return [arg.to(device) for arg in args]


@pytest.mark.parametrize("kind", KINDS)
def test_the_twin_follows_the_source_trees(kind):
    source = random_source(kind)
    forest = from_trees(flatten(source)[0])
    x = probing_rows(forest, 40, torch.float64)
    for row, places in zip(x.tolist(), dk.reference.leaf_index(x, forest).tolist(), strict=True):
        for start, place in zip(source.tree_start, places, strict=False):
            at = start
            while source.left[at] >= 0:
                at = start + source.left[at] + source_goes_right(source, at, row)
            assert place == np.sum(source.left[start:at] < 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_every_kind_of_node(backend, kind, dtype):
    for depth, trees in ((4, 20), (11, 4)):
        forest = random_forest(kind, trees, depth, split=0.9)
        x = probing_rows(forest, 700, dtype)
        for rows in (1, 3, 9, 700):
            assert_routes(forest, x[:rows], backend)


SHAPES = {
    "leaves alone": lambda: random_forest(depth=0),
    "stumps and leaves": lambda: random_forest(n_trees=40, depth=1, split=0.6),
    "255 nodes": lambda: random_forest(n_trees=3, depth=8, split=1),
    "511 nodes": lambda: random_forest(n_trees=3, depth=9, split=1),
    "chain of 255": lambda: chain(255),
    "chain of 256": lambda: chain(256),
    "chain of 900": lambda: chain(900),
    "many thresholds": lambda: random_forest(n_trees=50, depth=6, n_features=2, split=0.95),
    "many trees": lambda: random_forest(n_trees=2100, depth=1),
    "many features": lambda: random_forest(n_trees=40, depth=5, n_features=400),
    "many categories": lambda: random_forest("categorical", 30, 5, 2, n_categories=5000),
    "symmetric": lambda: symmetric_forest([1, 2, 6, 8, 3]),
    "symmetric and deep": lambda: symmetric_forest([9, 10]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_tree(backend, shape):
    forest = SHAPES[shape]()
    x = probing_rows(forest, 600)
    expected = dk.reference.leaf_index(x, forest)
    for dtype in (torch.float32, torch.float64):
        leaves, bias = torch.randn(forest.n_leaves, 1, dtype=dtype), torch.randn(1, dtype=dtype)
        total = sum_in_order(x, forest, leaves, bias)
        for rows in (1, 600):
            args = on(backend, x[:rows], forest, leaves, bias)
            assert torch.equal(dk.leaf_index(*args[:2]).cpu(), expected[:rows])
            assert torch.equal(dk.hard_forest(*args).cpu(), total[:rows])


@pytest.mark.parametrize("width, outputs", [(1, 1), (1, 7), (1, 40), (2, 2), (16, 16), (37, 37)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_rows_sum_is_in_the_trees_order_whatever_its_batch(
    backend, set_threads, width, outputs, dtype
):
    forest = random_forest("categorical", n_trees=35, depth=6)
    x = probing_rows(forest, ROWS[-1])
    values = [torch.randn(forest.n_leaves, width, dtype=dtype), torch.randn(outputs, dtype=dtype)]
    values += [torch.randint(outputs, (35,), dtype=torch.int32)] * (width != outputs)
    expected = sum_in_order(x, forest, *values)
    for rows in ROWS:
        set_threads(1 + rows % 2)
        actual = dk.hard_forest(*on(backend, x[-rows:], forest, *values))
        assert torch.equal(actual.cpu(), expected[-rows:])


def test_more_rows_than_a_block(backend):
    forest = random_forest(n_trees=2, depth=9, split=0.97)
    assert_routes(forest, probing_rows(forest, 9000), backend)


@pytest.mark.parametrize("rows", [1, 600])
@pytest.mark.parametrize("width, outputs", [(1, 1), (1, 5), (19, 19)])
def test_gradients(backend, set_threads, rows, width, outputs):
    set_threads(2)
    forest = random_forest("zero_missing", n_trees=35, depth=5)
    args = [probing_rows(forest, rows), forest, torch.randn(forest.n_leaves, width)]
    args += [torch.randn(outputs)]
    args += [torch.randint(outputs, (35,), dtype=torch.int32)] * (width != outputs)
    assert_matches_twin("hard_forest", args, backend)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_moved_thresholds(backend, kind, dtype):
    forest = random_forest(kind)
    x = probing_rows(forest, 300, dtype)
    # Many are tied with a row, and some are infinite or NaN.
    threshold = x[torch.randint(300, (forest.n_nodes,)), forest.feature].float()
    threshold[::3] = torch.nan
    leaves = torch.randint(99, (forest.n_leaves, 2)).float()
    for rows in (1, 300):
        expected = dk.reference.hard_forest(x[:rows], forest, leaves, threshold=threshold)
        actual = dk.hard_forest(
            *on(backend, x[:rows], forest, leaves), None, None, threshold.to(backend)
        )
        assert torch.equal(actual.cpu(), expected)


def test_a_moved_threshold_sends_a_tie_right():
    forest = dk.Forest.from_arrays([0, 0], [5.0, 5.0], [True, True])
    x, leaves = torch.tensor([[1.0], [2.0], [torch.nan]]), torch.tensor([[0.0], [1], [0], [10]])
    moved = dk.hard_forest(x, forest, leaves, threshold=torch.tensor([2, torch.nan]))
    assert moved.tolist() == [[0], [1], [0]]


def test_flushing_denormals_changes_no_route(backend):
    forest = random_forest("categorical", n_trees=60)
    x = probing_rows(forest, 300)
    expected = dk.reference.leaf_index(x, forest)
    torch.set_flush_denormal(True)
    try:
        actual = dk.leaf_index(*on(backend, x, forest))
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(actual.cpu(), expected)
