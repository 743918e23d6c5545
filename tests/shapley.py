"""Shapley values by their definition: the worth of every subset of the players, one by one."""

import itertools
from math import factorial

import numpy as np


def subsets(players):
    """`[2^players, players]`: who is present in each. Player i is bit i of a subset's number."""
    return (np.arange(2**players)[:, None] >> np.arange(players) & 1).astype(bool)


def worth_by_cover(trees, right, leaves, cover, player, players):
    """`[subsets, rows, outputs]`, from `right[rows, nodes]` and the player of each column."""
    present = subsets(players)[:, None, None]

    def below(link):
        if link < 0:
            return leaves[~link], cover[~link]
        (a, a_cover), (b, b_cover) = map(below, trees.links[link].tolist())
        total = a_cover + b_cover
        absent = b_cover / total if total else 0.5
        share = np.where(present[..., player[trees.feature[link]]], right[:, link, None], absent)
        return a * (1 - share) + b * share, total

    start = np.zeros((len(present), len(right), leaves.shape[1]))
    return sum((below(root)[0] for root in trees.roots.tolist()), start)


def worth_by_background(margin, x, background, player, players):
    """`[subsets, rows, outputs]`, from a function of rows whose absent cells are replaced."""
    mixed = np.where(subsets(players)[:, None, None, player], x[:, None], background)
    found = np.asarray(margin(mixed.reshape(-1, x.shape[1])), np.float64)
    return found.reshape(*mixed.shape[:3], -1).mean(2)


def values(worth):
    """`[rows, outputs, players + 1]`, with the bias last."""
    n = len(worth).bit_length() - 1
    found = np.zeros((n + 1, *worth.shape[1:]))
    found[n] = worth[0]
    for i, others in itertools.product(range(n), range(len(worth))):
        if not others >> i & 1:
            size = others.bit_count()
            weight = factorial(size) * factorial(n - size - 1) / factorial(n)
            found[i] += weight * (worth[others | 1 << i] - worth[others])
    return np.moveaxis(found, 0, 2)


def pairs(worth):
    """`[rows, outputs, players + 1, players + 1]`. Each line adds up to its player's value."""
    n = len(worth).bit_length() - 1
    found = np.zeros((*worth.shape[1:], n + 1, n + 1))
    for (i, j), others in itertools.product(itertools.permutations(range(n), 2), range(len(worth))):
        a, b, size = 1 << i, 1 << j, others.bit_count()
        if not others & (a | b):
            weight = factorial(size) * factorial(n - size - 2) / factorial(n - 1) / 2
            both = worth[others | a | b] - worth[others | a] - worth[others | b] + worth[others]
            found[..., i, j] += weight * both
    found[..., range(n + 1), range(n + 1)] = values(worth) - found.sum(3)
    return found
