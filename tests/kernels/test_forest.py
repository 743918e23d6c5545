import copy
import dataclasses
import io
import pickle

import numpy as np
import pytest
import torch

import deeptlf_kernels as dk
from deeptlf_kernels.forest import from_trees
from deeptlf_runtime.flatten import SourceTrees, flatten
from tests.forests import KINDS, chain, probing_rows, random_forest


def bits(x, forest):
    return dk.unpack(dk.encode(x, forest), forest.n_nodes, torch.bool)


def depth_first_source():
    """The root's left subtree is stored whole before its right one. Node 9 is unreachable."""
    left = np.array([1, 2, 3, -1, -1, -1, 7, -1, -1, -1])
    right = np.array([6, 5, 4, -1, -1, -1, 8, -1, -1, -1])
    return SourceTrees(
        np.array([0, 10]), left, right, np.arange(10), np.arange(10.0), np.ones(10, bool), 10
    )


def test_flattening_is_breadth_first():
    trees, leaves = flatten(depth_first_source())
    forest = from_trees(trees)
    assert forest.feature.tolist() == [0, 1, 6, 2]
    assert leaves.tolist() == [5, 7, 8, 3, 4]
    assert (forest.n_trees, forest.n_nodes, forest.n_features) == (1, 4, 10)


@pytest.mark.parametrize(
    ("field", "value"), [("left", 0), ("left", 6), ("right", 10), ("feature", 10)]
)
def test_an_inconsistent_source_is_refused(field, value):
    source = depth_first_source()
    changed = getattr(source, field).copy()
    changed[2] = value
    with pytest.raises(ValueError, match="inconsistent model"):
        flatten(dataclasses.replace(source, **{field: changed}))


def test_a_deep_chain():
    forest = chain(10_000)
    x = probing_rows(forest, 5)
    assert forest.n_nodes == 10_000
    assert torch.equal(dk.encode(x, forest), dk.reference.encode(x, forest))


def test_from_arrays_copies_and_converts():
    threshold = np.array([0.1, 2.0], np.float32)
    forest = dk.Forest.from_arrays(torch.tensor([4, 0]), threshold, [1, 0])
    threshold[:] = 9
    torch.testing.assert_close(forest.feature, torch.tensor([4, 0], dtype=torch.int32))
    torch.testing.assert_close(forest.threshold, torch.tensor([0.1, 2.0]))
    torch.testing.assert_close(forest.default_left, torch.tensor([True, False]))
    assert (forest.n_trees, forest.n_features) == (2, 5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([0, 1], [0.5], [True]), "one length"),
        (([-1], [0.5], [True]), "feature must lie in"),
        (([2**40], [0.5], [True]), "feature must lie in"),
        (([0.5], [0.5], [True]), "feature must hold integers"),
        (([0], [np.nan], [True]), "threshold is NaN"),
        (([0], ["1"], [True]), "threshold must hold real numbers"),
        (([0], [0.5], [2]), "default_left must hold booleans"),
        (([[0]], [0.5], [True]), "feature must have one dimension"),
    ],
)
def test_from_arrays_refuses(arrays, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dk.Forest.from_arrays(*arrays)


def test_unique_keeps_the_order_of_first_use():
    forest = dk.Forest.from_arrays([1, 0, 1, 1, 0], [2, 0.0, 2, 2, -0.0], [1, 1, 1, 0, 1]).unique()
    assert forest.feature.tolist() == [1, 0, 1]
    assert forest.default_left.tolist() == [True, True, False]
    assert forest.n_trees == 0


@pytest.mark.parametrize("kind", KINDS)
def test_unique_loses_no_test(kind):
    forest = random_forest(kind, n_trees=60, n_features=3)
    x, distinct = probing_rows(forest, 2000, torch.float64), forest.unique()
    assert distinct.n_nodes < forest.n_nodes
    before, after = ({c.tobytes() for c in bits(x, f).T.numpy()} for f in (forest, distinct))
    assert before == after


def through_torch(forest):
    file = io.BytesIO()
    torch.save(forest, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "store", [through_torch, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
)
def test_storing(kind, store):
    forest = random_forest(kind)
    again = store(forest)
    assert isinstance(again, dk.Forest)
    torch.testing.assert_close(tuple(again), tuple(forest), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("version", lambda t: t + 1, "format version 2"),
        ("feature", lambda t: t + 7, "feature is out of range"),
        ("threshold", lambda t: t.half(), "threshold is float16"),
        ("threshold", lambda t: t.bfloat16(), "bfloat16"),
        ("threshold", lambda t: t + 1, "contradicts|differs"),
        ("links", lambda t: t.flip(0), "child precedes its parent"),
        ("links", lambda t: t * 0, "exactly one parent"),
        ("links", lambda t: t + 10**6, "child is out of range"),
        ("category_node", lambda t: t * 0 - 1, "category's node is out of range"),
        ("default_left", lambda t: t[1:], "default_left has shape"),
    ],
)
def test_a_damaged_state_is_refused(field, change, message):
    state = random_forest("float64").state()
    with pytest.raises(ValueError, match=message):
        dk.Forest.from_state(state | {field: change(state[field])})


def test_a_forest_cannot_be_cast():
    with pytest.raises(TypeError, match="takes a device"):
        random_forest().to(torch.float16)


def test_no_field_name_begins_with_another():
    names = dk.Forest._fields
    assert [(a, b) for a in names for b in names if a != b and b.startswith(a)] == []
