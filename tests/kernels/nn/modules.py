"""The table of modules that the tests of PyTorch's idioms run over. Each maps 7 columns to 3."""

import pytest
import torch

import deeptlf_kernels as dk
from tests.forests import random_forest

FOREST = random_forest("categorical", edges=False, split=1)
# As many nodes, so that the weights for one have the shapes of those for the other.
OTHER = random_forest("float64", seed=1, edges=False, split=1)


def leaf_table(forest):
    return torch.randn(forest.n_leaves, 3, device="cpu"), torch.randn(3, device="cpu")


def soft_forest(forest=FOREST, **options):
    return dk.SoftForest(forest, *leaf_table(forest), torch.randn(99, 7, device="cpu"), **options)


def by_class(kind, forest=FOREST, *sample):
    """As a booster with many classes is: each tree adds to one output."""
    leaves, base = leaf_table(forest)
    output = torch.arange(forest.n_trees, device="cpu") % 3
    return kind(forest, leaves[:, :1], base, *sample, tree_output=output)


WITH_FOREST = {
    "TreeLinear": lambda forest=FOREST: dk.TreeLinear(forest, 3),
    "frozen": lambda forest=FOREST: dk.TreeLinear(forest, 3).freeze(),
    "SoftForest": soft_forest,
    "HardForest": lambda forest=FOREST: dk.HardForest(forest, *leaf_table(forest)),
    "SoftForest by class": lambda forest=FOREST: by_class(
        dk.SoftForest, forest, torch.randn(99, 7, device="cpu")
    ),
    "HardForest by class": lambda forest=FOREST: by_class(dk.HardForest, forest),
}
MAKERS = WITH_FOREST | {"NeuroTree": lambda forest=None: dk.NeuroTree(7, 3, n_trees=5, depth=3)}

every = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
every_with_forest = pytest.mark.parametrize("make", WITH_FOREST.values(), ids=WITH_FOREST)


def forest_of(module):
    return module.forest if isinstance(module.forest, dk.Forest) else module.forest.get()


def assert_holds(module, forest=FOREST):
    kept = tuple(forest_of(module).to("cpu"))
    torch.testing.assert_close(kept, tuple(forest), rtol=0, atol=0, equal_nan=True)
