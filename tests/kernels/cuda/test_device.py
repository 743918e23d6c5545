"""On a real GPU, the launches that only large inputs reach. The others are in ../ops."""

import pytest
import torch

import deeptlf_kernels as dk
from deeptlf_kernels import __main__ as self_check
from tests.forests import probing_rows, random_forest
from tests.kernels.ops import samples

every = pytest.mark.parametrize("name", samples.TRAINED)
IN_TRITON = ("leaf_weights", "neurotree")

# Enough for every multiprocessor to take the tallest tiles. A rehearsal interprets Triton.
ROWS = 20_001
SOFT_ROWS, TREES = (ROWS, 64) if torch.cuda.is_available() else (65, 2)


def large(name, n_trees=120):
    torch.manual_seed(0)
    forest = random_forest("categorical", n_trees=n_trees, n_features=28, edges=False)
    x = probing_rows(forest, ROWS).clamp(-99, 99)
    return {
        "encode": lambda: [x, forest],
        "unpack": lambda: [dk.encode(x, forest), forest.n_nodes],
        "tree_linear": lambda: samples.tree_linear_args(x, forest, 256),
        "leaf_weights": lambda: [torch.rand(SOFT_ROWS, 9, 15)],
        "neurotree": lambda: samples.neurotree_args(SOFT_ROWS, 28, TREES, 4, 1),
        "soft_forest": lambda: samples.soft_forest_args(x, forest, 1),
        "leaf_index": lambda: [x, forest],
        "hard_forest": lambda: [x, forest, torch.randn(forest.n_leaves, 3), torch.randn(3)],
        "tree_shap": lambda: samples.tree_shap_args(x[:300], forest, outputs=1),
    }[name]()


@every
def test_matches_the_twin(gpu, name):
    samples.assert_matches_twin(name, large(name), gpu)


@pytest.fixture(params=["float32", "tf32", "float16", "bfloat16"])
def precision(request):
    torch.set_float32_matmul_precision("high" if request.param == "tf32" else "highest")
    yield request.param
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("features", "outputs", "depth", "oblivious"), [(200, 1, 4, False), (90, 40, 6, True)]
)
def test_sums_of_many_products(gpu, features, outputs, depth, oblivious, precision):
    """An operand that is overwritten in flight spoils some rows, and other rows in another run.

    With few trees, one spoilt product is far outside the tolerance.
    """
    dtype = getattr(torch, precision.replace("tf32", "float32"))
    args = samples.neurotree_args(SOFT_ROWS, features, min(TREES, 5), depth, outputs, oblivious)
    args = samples.prepared("neurotree", args, gpu, dtype)
    wide = samples.prepared("neurotree", args, gpu, torch.float64)
    first = samples.results("neurotree", args)
    tolerance = {"float32": 2e-5, "bfloat16": 3e-2}.get(precision, 1e-2)
    for ours, twin in zip(
        first, samples.results("neurotree", wide, dk.reference.neurotree), strict=True
    ):
        assert (ours - twin).abs().max() <= tolerance * twin.abs().max()
    for _ in range(20 * (gpu == "cuda")):
        assert all(map(torch.equal, first, samples.results("neurotree", args)))


def test_the_self_check(gpu):
    assert self_check.main() == 0


@pytest.mark.parametrize("name", [name for name in samples.TRAINED if name not in IN_TRITON])
def test_tall_tiles(gpu, name):
    """Few trees, since a race checker runs this."""
    samples.assert_matches_twin(name, large(name, n_trees=40), gpu)


@pytest.mark.parametrize("outputs", [1, 5])
def test_a_value_a_leaf_matches_in_tall_tiles(gpu, outputs):
    x, forest = large("leaf_index", n_trees=40)
    values = torch.randn(forest.n_leaves, 1), torch.randn(outputs), torch.arange(40).int() % outputs
    samples.assert_matches_twin("hard_forest", [x.repeat(2, 1), forest, *values], gpu)


@pytest.mark.parametrize("features", [28, 70, 400, 2000])
def test_encode_matches_in_any_amount_of_shared_memory(gpu, features):
    forest = random_forest(n_trees=400, n_features=features)
    x, forest = probing_rows(forest, 1001).repeat(10, 1).to(gpu), forest.to(gpu)
    assert torch.equal(dk.encode(x, forest), dk.reference.encode(x, forest))


@pytest.mark.parametrize("depth", [4, 6])
def test_wide_neurotree_matches(gpu, depth):
    samples.assert_matches_twin(
        "neurotree", samples.neurotree_args(SOFT_ROWS, 90, 5, depth, 40), gpu
    )


@pytest.mark.gpu
@every
def test_no_value_is_read_back(name):
    args = samples.prepared(name, large(name), "cuda")
    expected = samples.results(name, args)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = samples.results(name, args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    samples.assert_near(again, expected, 1e-5)


@pytest.mark.gpu
@every
def test_a_graph_replays_on_new_rows(name):
    args, stream = samples.prepared(name, large(name), "cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        samples.results(name, args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = samples.results(name, args)
    with torch.no_grad():
        args[0].copy_(args[0].flip(0))
    graph.replay()
    samples.assert_near(captured, samples.results(name, samples.prepared(name, args, "cuda")), 1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every
def test_a_device_that_is_not_the_current_one(name):
    samples.assert_matches_twin(name, samples.sample(name, rows=300), "cuda:1")


@pytest.mark.gpu
def test_more_than_two_to_the_31_bits():
    x, forest = samples.prepared("encode", large("encode"), "cuda")
    expected = dk.reference.unpack(dk.reference.encode(x, forest), forest.n_nodes, torch.bool)
    copies = 2**31 // expected.numel() + 2
    bits = dk.unpack(dk.encode(x.repeat(copies, 1), forest), forest.n_nodes, torch.bool)
    assert all(torch.equal(copy, expected) for copy in bits.split(ROWS))
