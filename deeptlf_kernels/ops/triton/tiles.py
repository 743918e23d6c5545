"""Tile and grid choices: plain functions of the shape, with no kernel code."""

import functools
from typing import NamedTuple

import torch

from .runtime import cdiv

CHUNK = 32
"""Features, or outputs, that one matrix product takes."""

PROGRAMS_PER_MULTIPROCESSOR = 2


class Tile(NamedTuple):
    """Everything that a `neurotree` kernel is compiled for.

    A unit is a subtree of `levels` levels together with the `upper` gates on the way down to it.
    It has `slots` columns of gates: its own `inner` gates first, then the upper ones.
    """

    levels: int
    upper: int
    slots: int
    units: int
    oblivious: bool
    shared: bool
    """The units are one whole tree, and lend each other their spare slots for the upper gates."""
    scalar: bool
    """There is one output, so the leaves need no matrix product."""
    wide: bool
    """Features or outputs take several chunks, so their sums are kept in memory."""
    parts: int
    """2 where operands are split so that TF32 products give float32 accuracy, otherwise 1."""
    rows: int
    inner: int
    leaves: int
    gate_columns: int
    leaf_columns: int
    chunk: int = CHUNK


class Plan(NamedTuple):
    """A tile, and how many of them a set of parameters needs."""

    tile: Tile
    upper_levels: int
    tiles: int
    blocks: int
    """Sets of leaves under each tile of gates. Only oblivious trees have more than one."""
    feature_chunks: int
    output_chunks: int


def _unit(depth: int, oblivious: bool) -> tuple[int, int, int, int]:
    """Levels, upper gates, slots, and units to a tile.

    With four units or more, every slot of a unit falls to one thread of the tensor cores' layout.
    """
    if oblivious:
        if depth <= 3:
            return depth, 0, 2 * (depth - 1), 64 >> depth
        return (4, 4, 8, 4) if depth <= 8 else (4, 6, 16, 4)
    if depth <= 4:
        return depth, 0, 1 << depth, 64 >> depth
    return {5: (4, 1, 16, 4), 6: (4, 3, 16, 4)}.get(depth, (3, 7, 16, 4))


@functools.lru_cache(maxsize=256)
def neurotree_plan(
    trees: int, gates: int, features: int, leaves: int, outputs: int, dtype: torch.dtype, tf32: bool
) -> Plan:
    depth = leaves.bit_length() - 1
    oblivious = gates != leaves - 1
    levels, upper, slots, units = _unit(depth, oblivious)
    # The bias is the weight of one more feature, which is always 1.
    feature_chunks, output_chunks = cdiv(features + 1, CHUNK), cdiv(outputs, CHUNK)
    tile = Tile(
        levels=levels,
        upper=upper,
        slots=slots,
        units=units,
        oblivious=oblivious,
        shared=depth == 6 and not oblivious,
        scalar=outputs == 1,
        wide=max(feature_chunks, output_chunks) > 1,
        parts=2 if dtype == torch.float32 and not tf32 else 1,
        rows=32 if dtype == torch.float64 else 64,
        inner=levels if oblivious else (1 << levels) - 1,
        leaves=1 << levels,
        gate_columns=slots * units,
        leaf_columns=units << levels,
    )
    subtrees = 1 << (depth - levels)
    tiles = cdiv(trees if oblivious else trees * subtrees, units)
    blocks = subtrees if oblivious else 1
    return Plan(tile, depth - levels, tiles, blocks, feature_chunks, output_chunks)


def shares(jobs: int, steps: int, multiprocessors: int) -> int:
    """Among how many programs to share the steps of each job, so that one wave fills the GPU."""
    most = max(1, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // jobs)
    return cdiv(steps, cdiv(steps, most))


def leaf_weights_trees(depth: int) -> int:
    """Trees that one program of `leaf_weights` takes."""
    return max(1, 1024 >> depth)
