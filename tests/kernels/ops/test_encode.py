import numpy as np
import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import (
    KINDS,
    inner_nodes,
    probing_rows,
    random_forest,
    random_source,
    source_goes_right,
)
from tests.kernels.ops.samples import ROWS

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def stumps(n_nodes, n_features):
    rng = np.random.default_rng(n_nodes)
    feature, left = rng.integers(n_features, size=n_nodes), rng.random(n_nodes) < 0.5
    return dk.Forest.from_arrays(feature, rng.normal(size=n_nodes), left, n_features=n_features)


def assert_exact(x, forest, device):
    words = dk.encode(x.to(device), forest.to(device))
    assert words.dtype == torch.int32
    assert torch.equal(words.cpu(), dk.reference.encode(x, forest))


def test_bit_order_and_direction(backend):
    forest = dk.Forest.from_arrays([0] * 34, range(34), [True] * 33 + [False]).to(backend)
    x = torch.tensor([[-1.0], [2.0], [31.0], [99.0], [torch.nan]], device=backend)
    assert torch.ops.deeptlf.encode(x, forest).tolist() == [
        [0, 0],
        [7, 0],
        [-1, 0],
        [-1, 3],
        [0, 2],
    ]


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("kind", KINDS)
def test_twin_follows_the_source_rule(kind, dtype):
    source, forest = random_source(kind), random_forest(kind)
    x = probing_rows(forest, 150, dtype)
    expected = [
        [source_goes_right(source, n, row) for n in inner_nodes(source)] for row in x.tolist()
    ]
    bits = dk.reference.unpack(dk.reference.encode(x, forest), forest.n_nodes, torch.bool)
    assert bits.tolist() == expected


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node(backend, kind, dtype):
    for seed in range(3):
        forest = random_forest(kind, n_trees=20, seed=seed)
        assert_exact(probing_rows(forest, 700, dtype, seed), forest, backend)


@pytest.mark.parametrize("kind", ["numeric", "float64"])
def test_row_boundaries(backend, kind):
    forest = random_forest(kind)
    x = probing_rows(forest, max(ROWS))
    for rows in ROWS:
        assert_exact(x[-rows:], forest, backend)


def test_node_and_feature_boundaries(backend):
    for n_nodes in [0, 1, 31, 32, 33, 127, 129, 160, 255, 257, 511, 512, 513, 1025, 4097]:
        forest = stumps(n_nodes, 5)
        assert_exact(probing_rows(forest, 70), forest, backend)
    for n_features in [1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 32, 33, 57, 136, 519]:
        forest = stumps(1200, n_features)
        assert_exact(probing_rows(forest, 70), forest, backend)


def test_a_very_wide_table(backend):
    assert_exact(torch.randn(37, 20_000), stumps(30_000, 20_000), backend)


def test_extra_columns_are_ignored(backend):
    forest = random_forest()
    assert_exact(torch.randn(40, forest.n_features + 30), forest, backend)


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("kind", KINDS)
def test_flushing_denormals_changes_no_route(kind, dtype):
    forest = random_forest(kind, n_trees=20)
    x, weight = probing_rows(forest, 700, dtype), torch.randn(forest.n_nodes, 64)
    expected = [dk.reference.encode(x, forest), dk.tree_linear(x, forest, weight)]
    torch.set_flush_denormal(True)
    try:
        actual = [dk.encode(x, forest), dk.tree_linear(x, forest, weight)]
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(actual, expected)


def test_offsets_past_two_to_the_31(device):
    """The rows lie 4 GB apart in memory that is otherwise never touched."""
    forest = random_forest("categorical")
    rows = probing_rows(forest, 3)
    x = torch.empty_strided(rows.shape, (2**30 + 1, 1), device=device).copy_(rows)
    assert torch.equal(dk.encode(x, forest.to(device)).cpu(), dk.reference.encode(rows, forest))


@pytest.mark.parametrize("dtype", [None, *FLOATS, torch.bool, torch.uint8, torch.int64])
def test_unpack(backend, dtype):
    words = torch.randint(-(2**31), 2**31, (19, 9), dtype=torch.int32)
    bits = np.unpackbits(words.numpy().view(np.uint8), axis=1, bitorder="little")
    for n_nodes in [0, 1, 3, 4, 15, 16, 17, 31, 32, 33, 100, 257, 288]:
        expected = torch.from_numpy(bits[:, :n_nodes]).to(dtype or torch.float32)
        for unpack in (dk.unpack, dk.reference.unpack):
            torch.testing.assert_close(unpack(words.to(backend), n_nodes, dtype).cpu(), expected)
