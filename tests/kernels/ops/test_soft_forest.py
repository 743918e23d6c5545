import math

import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import KINDS, chain, probing_rows, random_forest
from tests.kernels.ops.samples import ROWS, assert_matches_twin, prepared, results, soft_forest_args


def rows_for(forest, count, dtype=torch.float32):
    """Gaps, thresholds and categories, but no magnitudes that would swamp a tolerance."""
    return probing_rows(forest, count, dtype).clamp(-99, 99)


def test_one_split_by_hand(backend):
    forest = dk.Forest.from_arrays([0], [7.0], [False]).to(backend)
    values = [[1.0], [1 + math.log(3) / 2], [torch.nan]], [1.0], [2.0], [[10.0], [30.0]]
    x, *parameters = (torch.tensor(value, device=backend) for value in values)
    for form in (dk.soft_forest, dk.reference.soft_forest):
        assert form(x, forest, *parameters)[:, 0].tolist() == pytest.approx([20, 25, 30])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node(backend, kind, dtype):
    forest = random_forest(kind, n_trees=20, edges=False, split=0.75)
    args = soft_forest_args(rows_for(forest, 200, dtype), forest)
    assert_matches_twin("soft_forest", args, backend, dtype)


def test_row_and_output_boundaries(backend):
    forest = random_forest("categorical", edges=False)
    x = rows_for(forest, max(ROWS))
    for rows in ROWS:
        assert_matches_twin("soft_forest", soft_forest_args(x[:rows], forest), backend)
    for outputs in [1, 3, 4, 5, 15, 16, 17, 33, 65, 128]:
        assert_matches_twin("soft_forest", soft_forest_args(x[:37], forest, outputs), backend)


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(300),
        lambda: random_forest(n_trees=2, depth=11, split=0.97, edges=False),
        lambda: random_forest(n_trees=40, n_features=519, edges=False),
    ],
    ids=["chain", "deep", "wide"],
)
def test_trees_of_any_shape(backend, make):
    forest = make()
    assert_matches_twin("soft_forest", soft_forest_args(rows_for(forest, 45), forest), backend)


@pytest.mark.parametrize(("rows", "outputs"), [(3, 1), (70, 3), (45, 20)])
def test_an_output_for_each_tree(backend, rows, outputs):
    forest = random_forest("categorical", n_trees=25, edges=False, split=0.7)
    output = torch.randint(outputs, (25,), dtype=torch.int32)
    args = soft_forest_args(rows_for(forest, rows), forest, 1)
    out = assert_matches_twin("soft_forest", [*args, torch.randn(outputs), output], backend)[0]

    by_leaf = output.long().repeat_interleave(forest.tree_start.diff() + 1)
    spread = torch.zeros(forest.n_leaves, outputs).scatter(1, by_leaf[:, None], args[4])
    out, expected = out.cpu(), dk.soft_forest(*args[:4], spread)
    torch.testing.assert_close(out - out[0], expected - expected[0])


def test_the_bias_and_second_derivatives_with_an_output_for_each_tree():
    forest = random_forest(n_trees=3, depth=2, edges=False)
    x, _, *parameters = soft_forest_args(torch.randn(3, 7), forest, 1)
    inputs = [t.double().requires_grad_() for t in (x, *parameters, torch.randn(2))]

    def call(x, *rest):
        return dk.soft_forest(x, forest, *rest, torch.tensor([1, 0, 1], dtype=torch.int32))

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_trees_that_are_all_leaves(backend):
    forest = random_forest(depth=0)
    x, *rest = prepared("soft_forest", soft_forest_args(torch.randn(5, 7), forest), backend)
    out, grad_x, *_ = results("soft_forest", [x, *rest])
    torch.testing.assert_close(out, rest[-1].sum(0).expand(5, -1))
    assert not grad_x.any()


@pytest.mark.parametrize(("rows", "trees"), [(900, 10), (20, 400)])
def test_threads_divide_rows_or_trees(set_threads, rows, trees):
    set_threads(3)
    forest = random_forest(n_trees=trees, edges=False)
    args = soft_forest_args(rows_for(forest, rows), forest)
    first, second = (assert_matches_twin("soft_forest", args, "cpu") for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_infinite_and_huge_values_saturate(backend):
    forest = random_forest()
    args = prepared("soft_forest", soft_forest_args(probing_rows(forest, 300), forest), backend)
    actual = results("soft_forest", args)
    assert all(result.isfinite().all() for result in actual)
    expected = results("soft_forest", args, dk.reference.soft_forest)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
