"""A softened booster as csrc/cpu/gated_forest.h reads it: distinct gates, and nodes bottom up."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...forest import Forest


class GatedForest(NamedTuple):
    """A tree appears once for each output that it changes."""

    gates: np.ndarray  # int32 [gates, 2]: slot, and the start of a set or -1
    threshold: Tensor
    sharpness: Tensor
    nodes: np.ndarray  # of GatedNode
    trees: np.ndarray  # int32 [trees, 2]: the end of its nodes, and its output
    constant: Tensor  # [outputs]: the sum of the leftmost leaves


def gated_forest(
    forest: Forest, threshold: Tensor, sharpness: Tensor, leaves: Tensor, dtype: torch.dtype
) -> GatedForest:
    test, limit = forest.tests[:2, : forest.n_nodes].numpy()
    listed = test < 0
    numbers = (np.where(listed, 0, each.numpy()) for each in (threshold, sharpness))
    keys = np.stack([*numbers, np.where(listed, ~test, test), np.where(listed, limit, -1)])
    order = np.lexsort(keys)
    fresh = np.ones(len(order), bool)
    fresh[1:] = (keys[:, order[1:]] != keys[:, order[:-1]]).any(0)
    distinct, gate = keys[:, order[fresh]], np.empty_like(order)
    gate[order] = fresh.cumsum() - 1

    links, values = forest.links.numpy(), leaves.numpy()
    start = forest.tree_start.numpy()
    first_leaf = start[:-1] + np.arange(forest.n_trees)
    tree, output = np.logical_or.reduceat(values != 0, first_leaf).nonzero()
    sizes = np.diff(start)[tree]
    ends = sizes.cumsum()
    # Backwards, breadth-first order is bottom up.
    stop = start[tree + 1].repeat(sizes)
    node = stop - 1 - (np.arange(len(stop)) - (ends - sizes).repeat(sizes))

    real = f"f{dtype.itemsize}"
    nodes = np.empty(len(node), [("gate", "i4"), ("children", "u2", 2), ("rise", real)])
    nodes["gate"] = gate[node]
    nodes["children"] = np.where(links[node] < 0, 0, stop[:, None] - links[node])
    sides = values[_leftmost(links, links)[node], output.repeat(sizes)[:, None]]
    nodes["rise"] = sides[:, 1] - sides[:, 0]
    return GatedForest(
        np.ascontiguousarray(distinct[2:].T, np.int32),
        torch.from_numpy(distinct[0]),
        torch.from_numpy(distinct[1]),
        nodes,
        np.stack([ends, output], 1).astype(np.int32),
        leaves[_leftmost(forest.roots.numpy(), links)].sum(0),
    )


def _leftmost(places: np.ndarray, links: np.ndarray) -> np.ndarray:
    """The leftmost leaf under each of `places`, which are nodes or ~leaves."""
    places = places.copy()
    while (inner := places >= 0).any():
        places[inner] = links[places[inner], 0]
    return ~places
