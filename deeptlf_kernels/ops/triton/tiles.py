"""Tile and grid choices: plain functions of the shape, with no kernel code."""

from typing import NamedTuple

import torch

from .runtime import cdiv

PROGRAMS_PER_MULTIPROCESSOR = 2


class Tree(NamedTuple):
    """How trees are cut into units, and how many units make a tile.

    A unit is a subtree of `levels` levels together with the `upper` gates on the way down to it.
    It has `slots` columns of gates: its own `inner` gates first, then the upper ones.
    """

    levels: int
    leaves: int
    inner: int
    upper: int
    slots: int
    units: int
    oblivious: bool
    # The units are one whole tree, and lend each other their spare slots for the upper gates.
    shared: bool
    # All subtrees of an oblivious tree have the same gates, so a unit steps through their leaves.
    blocks: bool


class Side(NamedTuple):
    """The products on one side of the trees: features with gates, or outputs with leaves."""

    rows: int
    # Gates, or leaves, in a tile.
    columns: int
    # Features, or outputs, in one product. A single output needs no product.
    chunk: int
    # There may be several chunks, so their sums are kept in memory rather than in registers.
    wide: bool
    # The bias is the weight of one more feature, which is always 1.
    ones: bool
    # Products run on TF32 tensor cores, and not in the full precision of their operands.
    tf32: bool
    # 2 where operands are split so that TF32 products give float32 accuracy, otherwise 1.
    parts: int


class Tiling(NamedTuple):
    """What the `neurotree` kernels are compiled for, then the counts that they take at run time."""

    tree: Tree
    gates: Side
    leaves: Side
    stages: int
    upper_levels: int
    tiles: int
    feature_chunks: int
    output_chunks: int
    gate_blocks: int
    leaf_blocks: int


def _cut(depth: int, oblivious: bool) -> Tree:
    # With four units or more, all slots of a unit fall to one thread in the tensor cores' layout.
    if oblivious and depth <= 3:
        levels, upper, slots, units = depth, 0, 2 * (depth - 1), 64 >> depth
    elif oblivious:
        levels, upper, slots, units = (4, 4, 8, 4) if depth <= 8 else (4, 6, 16, 4)
    elif depth <= 4:
        levels, upper, slots, units = depth, 0, 1 << depth, 64 >> depth
    else:
        levels, upper, slots, units = {5: (4, 1, 16, 4), 6: (4, 3, 16, 4)}.get(depth, (3, 7, 16, 4))
    inner = levels if oblivious else (1 << levels) - 1
    shared, blocks = depth == 6 and not oblivious, oblivious and upper > 0
    return Tree(levels, 1 << levels, inner, upper, slots, units, oblivious, shared, blocks)


def neurotree_plan(
    weight_shape: tuple[int, ...],
    leaves_shape: tuple[int, ...],
    dtype: torch.dtype,
    tf32_allowed: bool,
    architecture: int,
) -> Tiling:
    (trees, gates, features), (_, leaves, outputs) = weight_shape, leaves_shape
    depth = leaves.bit_length() - 1
    tree = _cut(depth, oblivious=gates != leaves - 1)
    wide = features >= 32 or outputs > 16
    # Before sm_80 a product is multiply-adds on operands in registers, which hold few rows.
    rows = 16 if architecture < 80 else 32 if dtype == torch.float64 else 64
    tf32 = architecture >= 80 and dtype != torch.float64
    parts = 2 if tf32 and dtype == torch.float32 and not tf32_allowed else 1
    output_chunk = 1 if outputs == 1 else 32 if wide else 16
    upper_levels = depth - tree.levels
    tiles = cdiv(trees if tree.oblivious else trees << upper_levels, tree.units)
    feature_chunks, output_chunks = cdiv(features + 1, 32), cdiv(outputs, output_chunk)
    return Tiling(
        tree=tree,
        gates=Side(rows, tree.slots * tree.units, 32, wide, True, tf32, parts),
        leaves=Side(rows, tree.leaves * tree.units, output_chunk, wide, False, tf32, parts),
        stages=2,
        upper_levels=upper_levels,
        tiles=tiles,
        feature_chunks=feature_chunks,
        output_chunks=output_chunks,
        gate_blocks=tiles * feature_chunks,
        leaf_blocks=(tiles << upper_levels if tree.oblivious else tiles) * output_chunks,
    )


def shares(jobs: int, steps: int, multiprocessors: int) -> int:
    """Among how many programs to share the steps of each job, so that one wave fills the GPU."""
    most = max(1, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // jobs)
    return cdiv(steps, cdiv(steps, most))
