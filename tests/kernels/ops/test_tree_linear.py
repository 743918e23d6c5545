import importlib

import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import KINDS, probing_rows, random_forest
from tests.kernels.ops.samples import ROWS, assert_matches_twin, tree_linear_args

module = importlib.import_module("deeptlf_kernels.ops.tree_linear")


@pytest.fixture(params=["table", "dense", "dense, in blocks"])
def path(request, monkeypatch):
    if "blocks" in request.param:
        monkeypatch.setattr(module, "_DENSE_BITS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(module, "_prefers_table", lambda *args: request.param == "table")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node(backend, path, kind, dtype):
    forest = random_forest(kind, n_trees=30)
    args = tree_linear_args(probing_rows(forest, 500, dtype), forest, 19)
    assert_matches_twin("tree_linear", args, backend, dtype)


def test_row_and_output_boundaries(backend, path):
    forest = random_forest("categorical")
    x = probing_rows(forest, max(ROWS))
    for rows in ROWS:
        assert_matches_twin("tree_linear", tree_linear_args(x[:rows], forest), backend)
    for outputs in [1, 3, 4, 5, 15, 16, 17, 32, 33, 48, 49, 63, 64, 65, 128, 129, 256, 300]:
        assert_matches_twin("tree_linear", tree_linear_args(x[:37], forest, outputs), backend)


@pytest.mark.parametrize("kind", ["numeric", "categorical"])
def test_several_blocks_of_rows(backend, path, kind, set_threads):
    set_threads(3)
    forest = random_forest(kind, n_trees=60, n_features=200)
    assert_matches_twin(
        "tree_linear", tree_linear_args(probing_rows(forest, 5000), forest), backend
    )


@pytest.mark.parametrize("path", ["table"], indirect=True)
@pytest.mark.parametrize("kind", KINDS)
def test_many_rows_and_outputs_are_summed_in_the_order_of_their_bins(
    backend, path, kind, set_threads
):
    set_threads(3)
    forest = random_forest(kind, n_trees=30)
    # The last few rows do not repay sorting.
    args = tree_linear_args(probing_rows(forest, 2 * 1024 + 21), forest, 70)
    assert_matches_twin("tree_linear", args, backend)


@pytest.mark.parametrize("path", ["table"], indirect=True)
@pytest.mark.parametrize("rows", [37, 1024 + 37])
def test_a_table_that_is_built_a_bunch_of_features_at_a_time(path, rows, set_threads):
    set_threads(1)
    feature = torch.arange(1500) % 21
    forest = dk.Forest.from_arrays(feature, torch.randn(1500), feature % 2 == 0)
    args = tree_linear_args(probing_rows(forest, rows), forest, 61)
    assert_matches_twin("tree_linear", args, "cpu")


@pytest.mark.parametrize("path", ["table"], indirect=True)
@pytest.mark.parametrize("gap", [None, 0, 16, 36])
def test_a_lone_gap_is_not_overlooked(backend, path, gap):
    forest = random_forest("numeric", n_trees=30)
    x = torch.randn(37, forest.n_features)
    if gap is not None:
        x[gap] = torch.nan
    assert_matches_twin("tree_linear", tree_linear_args(x, forest), backend)


def test_no_bias_and_distinct_tests(backend, path):
    forest = random_forest("float64", n_trees=40).unique()
    args = tree_linear_args(probing_rows(forest, 99), forest)
    assert_matches_twin("tree_linear", [*args[:3], None], backend)


def test_float64_rows_are_not_rounded_for_float32_weights(backend, path):
    forest = random_forest("float64")
    args = tree_linear_args(probing_rows(forest, 300, torch.float64), forest)
    assert assert_matches_twin("tree_linear", args, backend)[0].dtype == torch.float32


def test_a_forest_without_nodes_gives_the_bias(device):
    args = tree_linear_args(torch.randn(4, 2), dk.Forest.from_arrays([], [], []))
    out = assert_matches_twin("tree_linear", args, device)[0]
    assert torch.equal(out.cpu(), args[3].expand(4, -1))


def test_no_gradient_reaches_x(device):
    forest = random_forest().to(device)
    x = torch.randn(3, 7, device=device, requires_grad=True)
    weight = torch.randn(forest.n_nodes, 2, device=device, requires_grad=True)
    dk.tree_linear(x, forest, weight).sum().backward()
    assert x.grad is None
    torch.testing.assert_close(
        weight.grad[:, 0], dk.unpack(dk.encode(x, forest), len(weight)).sum(0)
    )


def test_every_number_of_cuts(backend, path):
    """On each side of every level of the search, and of the width of a permute."""
    counts = [1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 63, 64, 127, 128, 255, 256, 511, 513, 1100]
    feature = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    forest = dk.Forest.from_arrays(feature, torch.randn(len(feature)), feature % 2 == 0)
    x, weight = probing_rows(forest, 300), torch.randint(9, (forest.n_nodes, 3)).float()
    out = dk.tree_linear(x.to(backend), forest.to(backend), weight.to(backend))
    assert torch.equal(out.cpu(), dk.reference.tree_linear(x, forest, weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_rows_meet_float64_thresholds_exactly(backend, path, dtype):
    forest = random_forest("float64", n_trees=40)
    x, weight = probing_rows(forest, 500, dtype), torch.randint(9, (forest.n_nodes, 3)).float()
    out = dk.tree_linear(x.to(backend), forest.to(backend), weight.to(backend))
    assert torch.equal(out.cpu(), dk.reference.tree_linear(x, forest, weight))
