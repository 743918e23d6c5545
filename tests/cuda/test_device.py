"""On a real GPU, the launches that only large inputs reach. tests/ops has the small ones."""

import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import probing_rows, random_forest
from tests.ops import samples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every = pytest.mark.parametrize("name", samples.TRAINED)

ROWS = 20_001


def large(name):
    torch.manual_seed(0)
    forest = random_forest("categorical", n_trees=120, n_features=28, edges=False)
    x = probing_rows(forest, ROWS).clamp(-99, 99)
    return {
        "encode": lambda: [x, forest],
        "unpack": lambda: [dk.encode(x, forest), forest.n_nodes],
        "tree_linear": lambda: samples.tree_linear_args(x, forest, 256),
        "leaf_weights": lambda: [torch.rand(ROWS, 9, 15)],
        "neurotree": lambda: samples.neurotree_args(ROWS, 28, 64, 4, 1),
        "soft_forest": lambda: samples.soft_forest_args(x, forest, 1),
    }[name]()


@every
def test_matches_the_twin(name):
    samples.assert_matches_twin(name, large(name), "cuda")


@pytest.mark.parametrize("features", [28, 70, 400, 2000])
def test_encode_matches_in_any_amount_of_shared_memory(features):
    forest = random_forest(n_trees=400, n_features=features)
    x, forest = probing_rows(forest, 1001).repeat(10, 1).cuda(), forest.to("cuda")
    assert torch.equal(dk.encode(x, forest), dk.reference.encode(x, forest))


@pytest.mark.parametrize(("depth", "oblivious"), [(4, False), (6, False), (6, True)])
def test_wide_neurotree_matches(depth, oblivious):
    args = samples.neurotree_args(ROWS, 90, 5, depth, 40, oblivious)
    samples.assert_matches_twin("neurotree", args, "cuda")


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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every
def test_a_device_that_is_not_the_current_one(name):
    samples.assert_matches_twin(name, samples.sample(name, rows=300), "cuda:1")


def test_more_than_two_to_the_31_bits():
    x, forest = samples.prepared("encode", large("encode"), "cuda")
    expected = dk.reference.unpack(dk.reference.encode(x, forest), forest.n_nodes, torch.bool)
    copies = 2**31 // expected.numel() + 2
    bits = dk.unpack(dk.encode(x.repeat(copies, 1), forest), forest.n_nodes, torch.bool)
    assert all(torch.equal(copy, expected) for copy in bits.split(ROWS))
