"""The CUDA kernels and their launchers, run on the host under sanitizers, against the twins."""

import pytest
import torch

from deeptlf_kernels import Forest, reference
from deeptlf_kernels.ops.tree_linear import build_table
from tests.forests import KINDS, chain, probing_rows, random_forest

pytestmark = pytest.mark.parametrize("target", ["cuda-address", "cuda-thread"])

F32, F64 = torch.float32, torch.float64
T4_SHARED_BYTES = 64 * 1024
# Each kind of forest with the type of x that it treats most specially.
KINDS_AND_TYPES = [(kind, F64 if "keeps_float64" in KINDS[kind] else F32) for kind in KINDS]


def randn(*shape, dtype=F32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def strided(matrix):
    """The same values by columns, with gaps between them."""
    return torch.stack([matrix.T, matrix.T], 2)[:, :, 0].T


def stumps(n_nodes, n_features):
    node = torch.arange(n_nodes)
    return Forest.from_arrays(node % n_features, randn(n_nodes), node % 3 == 0)


def assert_near(got, expected):
    tolerance = 1e-12 if got.dtype == F64 else 2e-5
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance * scale)


def check_encode(host, x, forest, kernel):
    assert torch.equal(host.encode(x, forest), reference.encode(x, forest))
    assert host.launches.pop().startswith(kernel)


@pytest.mark.parametrize(("kind", "dtype"), [*KINDS_AND_TYPES, ("float64", F32), ("numeric", F64)])
def test_encode_every_kind_of_node(host, kind, dtype):
    forest = random_forest(kind)
    x = probing_rows(forest, 129, dtype)
    check_encode(host, x, forest, "encode_tiles<4")
    check_encode(host, x[:65], forest, "encode_tiles<1")
    check_encode(host, x[:7], forest, "encode_direct")


@pytest.mark.parametrize("dtype", [F32, torch.float16, torch.bfloat16])
def test_encode_strides_and_narrow_types(host, dtype):
    forest = random_forest()
    check_encode(host, strided(probing_rows(forest, 128, dtype)), forest, "encode_tiles<4")


@pytest.mark.parametrize(
    ("rows", "n_nodes", "n_features", "device", "kernel"),
    [
        (16, 1, 1, {}, "encode_tiles<1"),
        (33, 1025, 40, {}, "encode_tiles<1"),  # blocks share a tile's words
        (513, 1057, 20, {"multiprocessors": 1}, "encode_tiles<4"),  # two tiles, two rounds each
        (128, 64, 32, {"shared_bytes": 48 * 1024}, "encode_tiles<1"),
        (17, 64, 32, {"shared_bytes": 8 * 1024}, "encode_direct"),
    ],
)
def test_encode_around_tiles(host, rows, n_nodes, n_features, device, kernel):
    host.device |= device
    forest = stumps(n_nodes, n_features)
    check_encode(host, probing_rows(forest, rows), forest, kernel)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, F32, F64])
def test_unpack(host, dtype):
    words = randn(200, 3).view(torch.int32) ^ randn(3, 200).T.view(torch.int32) << 9
    for rows, n_nodes in [(1, 1), (200, 3), (7, 32), (200, 65), (9, 96)]:
        part = words[:rows, : (n_nodes + 31) // 32]
        expected = reference.unpack(part, n_nodes, dtype)
        assert torch.equal(host.unpack(strided(part), n_nodes, dtype), expected)


def check_tree_linear(host, x, forest, outputs, dtype=F32):
    weight, bias = randn(forest.n_nodes, outputs, dtype=dtype), randn(outputs, dtype=dtype)
    grad = strided(randn(len(x), outputs, dtype=dtype))
    bits = reference.unpack(reference.encode(x, forest), forest.n_nodes, F64)
    product = bits @ weight.double()
    assert_near(host.tree_linear(x, forest, weight, bias), product + bias)
    assert_near(host.tree_linear(x, forest, weight, table=build_table(forest, weight)), product)
    assert_near(host.tree_linear_backward(grad, x, forest), bits.T @ grad.double())


@pytest.mark.parametrize(("kind", "dtype"), KINDS_AND_TYPES)
def test_tree_linear_every_kind_of_node(host, kind, dtype):
    forest = random_forest(kind)
    check_tree_linear(host, probing_rows(forest, 49, dtype), forest, 5, dtype)


@pytest.mark.parametrize(
    ("rows", "n_nodes", "n_features", "outputs"),
    [(1, 1, 1, 1), (17, 27, 3, 48), (16, 30, 2, 65), (129, 9, 2, 132), (3, 300, 257, 4)],
)
def test_tree_linear_around_tiles(host, rows, n_nodes, n_features, outputs):
    forest = stumps(n_nodes, n_features)
    check_tree_linear(host, strided(probing_rows(forest, rows)), forest, outputs)


def check_soft_forest(
    host, x, forest, outputs=1, dtype=F32, need_x=True, sharpness=2.0, tree_output=None
):
    parameters = [
        forest.threshold.to(dtype),
        sharpness * randn(forest.n_nodes, dtype=dtype),
        randn(forest.n_leaves, outputs if tree_output is None else 1, dtype=dtype),
    ]
    grad = strided(randn(len(x), outputs, dtype=dtype))
    out, pull_back = torch.func.vjp(
        lambda x, *rest: reference.soft_forest(x, forest, *rest, x.new_zeros(outputs), tree_output),
        *(t.double() for t in (x, *parameters)),
    )
    assert_near(host.soft_forest(x, forest, *parameters, tree_output, outputs), out)
    grads = host.soft_forest_backward(grad, x, forest, *parameters, need_x, tree_output)
    for got, expected in list(zip(grads, pull_back(grad.double()), strict=True))[not need_x :]:
        assert_near(got, expected)
    return [name.removeprefix("soft_forest_") for name in host.launches]


def soft_rows(forest, rows, dtype=F32):
    x = probing_rows(forest, rows, dtype)
    return x.where(~(x.abs() > 100), torch.inf * x)


@pytest.mark.parametrize(("kind", "dtype"), KINDS_AND_TYPES)
def test_soft_forest_every_kind_of_node(host, kind, dtype):
    forest = random_forest(kind, n_trees=5, edges=False)
    check_soft_forest(host, soft_rows(forest, 70, dtype), forest, dtype=dtype)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("dtype", "outputs"), [(F32, 1), (F32, 9), (F64, 1), (F64, 3)])
def test_soft_forest_in_either_memory(host, dtype, outputs, shared):
    host.device["shared_bytes"] = 99 * 1024 if shared else 1024
    forest = random_forest("categorical", n_trees=9, depth=2, edges=False)
    x = strided(soft_rows(forest, 129 if dtype == F32 else 65, dtype))
    launches = check_soft_forest(host, x, forest, outputs, dtype)
    assert [name.endswith("true>") for name in launches if "tiles" in name] == [shared] * 2


def test_soft_forest_blocks_take_several_tiles_and_trees(host):
    host.device |= {"multiprocessors": 1, "max_blocks": 4}
    forest = random_forest(n_trees=25, depth=1, edges=False)
    check_soft_forest(host, soft_rows(forest, 9 * 64, F64), forest, dtype=F64, need_x=False)


@pytest.mark.parametrize("n_trees", [2, 29])
def test_soft_forest_with_an_output_for_each_tree(host, n_trees):
    forest = random_forest(n_trees=n_trees, depth=1, edges=False)
    output = torch.arange(n_trees, dtype=torch.int32) ** 2 % 5 % 3
    check_soft_forest(host, soft_rows(forest, 9), forest, 3, tree_output=output)


def test_soft_forest_takes_rows_in_batches(host):
    host.device["multiprocessors"] = 1
    forest = stumps(9, 2)
    # Many parameters leave room for few partial sums, so blocks share out the trees instead.
    launches = check_soft_forest(host, randn(65, 70, dtype=F64), forest, 460, F64)
    assert sum(name.startswith("tiles<double, 8, true") for name in launches) == 2


@pytest.mark.parametrize(
    "forest",
    [chain(40), random_forest(n_trees=3, split=0), random_forest(split=0.4, edges=False)],
    ids=["a chain", "only leaves", "some leaves"],
)
def test_soft_forest_trees_of_any_shape(host, forest):
    check_soft_forest(host, randn(3, forest.n_features + 2), forest, 2)


@pytest.mark.parametrize(
    ("n_features", "rows", "kernel"),
    [(28, 128, "encode_tiles<4"), (90, 128, "encode_tiles<1"), (500, 16, "encode_direct")],
)
def test_encode_in_the_shared_memory_of_a_t4(host, n_features, rows, kernel):
    host.device["shared_bytes"] = T4_SHARED_BYTES
    forest = stumps(n_features, n_features)
    check_encode(host, probing_rows(forest, rows), forest, kernel)


@pytest.mark.parametrize(("n_features", "shared"), [(16, True), (40, False)])
def test_soft_forest_in_the_shared_memory_of_a_t4(host, n_features, shared):
    host.device["shared_bytes"] = T4_SHARED_BYTES
    forest = random_forest(n_trees=9, depth=3, n_features=n_features, edges=False)
    launches = check_soft_forest(host, soft_rows(forest, 129), forest)
    assert [name.endswith("true>") for name in launches if "tiles" in name] == [True, shared]


def test_soft_forest_hard_gates(host):
    forest = random_forest(n_trees=3, edges=False)
    check_soft_forest(host, randn(5, forest.n_features), forest, sharpness=1e30)
