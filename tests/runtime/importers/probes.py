"""Awkward tables, and rows that sit on every split of a model fitted to them."""

from dataclasses import replace

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from deeptlf_runtime import TreeModel
from deeptlf_runtime.ensemble import Margin
from deeptlf_runtime.importers import ModelFile, import_model

ROWS = 120
BAND = float(np.float32(1e-35))
COLUMNS = {
    "normal": lambda rng: rng.normal(size=ROWS),
    "negative": lambda rng: -rng.exponential(size=ROWS),
    "small integers": lambda rng: rng.integers(-2, 3, ROWS),
    "mostly zero": lambda rng: rng.normal(size=ROWS) * (rng.random(ROWS) < 0.4),
    "tenths": lambda rng: rng.integers(0, 9, ROWS) / 10,
    "timestamps": lambda rng: 1.7e9 + rng.integers(0, 2000, ROWS),
    "huge": lambda rng: rng.normal(size=ROWS) * 1e30,
    "tiny": lambda rng: rng.choice([-1e-30, -BAND, -1e-42, -0.0, 0.0, 1e-42, BAND, 1e-30], ROWS),
    "neighbours": lambda rng: 1 + rng.integers(0, 6, ROWS) * 2.0**-23,
    "constant": lambda rng: np.ones(ROWS),
}
SPECIAL = [0.0, -0.0, BAND, -BAND, 1e-36, -1e-36, 1e-45, -1e-45, -999.0, 3e38, -3e38]
CODES = [*range(-2, 42), -0.5, 0.5, 3.7, 63, 64, 1000, 2**24, 2**31, 1e20]


def examples(count):
    # Shrinking would refit hundreds of models to simplify what is mostly a seed.
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def tables(draw, gaps=True, categories=False):
    """X, and a target that depends on every column. Categories, if any, are column 1."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    kinds = ["normal", *draw(st.lists(st.sampled_from(list(COLUMNS)), min_size=2, max_size=4))]
    X = np.stack([COLUMNS[kind](rng) for kind in kinds], axis=1).astype(np.float64)
    if categories:
        X[:, 1] = rng.integers(0, draw(st.sampled_from([2, 3, 7, 40])), ROWS)
    if gaps:
        X[:, 1:][rng.random(X[:, 1:].shape) < rng.choice([0, 0.3], X.shape[1] - 1)] = np.nan
    y = np.zeros(ROWS)
    for column in X.T:
        level = np.unique(column, return_inverse=True)[1]
        y += rng.normal(size=level.max() + 1)[level]
    return X, y


def classes(y, count):
    return np.argsort(np.argsort(y)) * count // len(y)


def around(values):
    """Each value with its neighbours in float64 and in float32, and the midpoints between those."""
    with np.errstate(all="ignore"):
        narrow = np.asarray(values).astype(np.float32)
        down, up = (np.nextafter(narrow, np.float32(side)) for side in (-np.inf, np.inf))
        steps = np.array([down, narrow, up], dtype=np.float64)
        wide = np.concatenate([values, *steps, *((steps[1:] + steps[:-1]) / 2)])
        return np.concatenate([wide, np.nextafter(wide, -np.inf), np.nextafter(wide, np.inf)])


def routing(ensemble):
    """A model that gives leaves, even where the margin is refused."""
    if isinstance(ensemble.margin, str):
        values = np.zeros((len(ensemble.leaf_number), 1))
        margin = Margin(np.zeros(1), values, np.zeros(len(ensemble.trees.roots), int))
        ensemble = replace(ensemble, margin=margin)
    return TreeModel(ensemble)


def import_file(path, **options):
    return import_model(ModelFile.read(path), **options)


def wrap(model, **options):
    return routing(import_model(model, **options))


def probe(model, X, nan=True, infinite=True):
    """X, and for each node a row that reaches it, with every value that could matter there."""
    ensemble = import_model(model)
    forest, places = ensemble.trees, np.arange(len(ensemble.leaf_number))
    leaves = routing(replace(ensemble, leaf_number=places)).predict_leaves(X)
    reaching = {~leaf: row for row, own in enumerate(leaves.tolist()) for leaf in own}
    wide, features = forest.bound64.view(np.float64), forest.feature
    special = [*SPECIAL, *around([-BAND, BAND]), np.nan, np.inf, -np.inf, 1e300]
    rows = [X]
    for node, children in reversed(list(enumerate(forest.links.tolist()))):
        if not (below := [reaching[child] for child in children if child in reaching]):
            continue
        reaching[node] = below[0]
        threshold = forest.threshold[node].item()
        listed = forest.categories()[forest.category_node == node]
        near = around([threshold, *wide[node : node + 1]])
        near = [*CODES, *around(listed[:1])] if np.isnan(threshold) else near
        values = np.unique([*near, *special])
        keep = np.where(np.isnan(values), nan, infinite | (abs(values) < 3.4e38))
        block = np.tile(X[reaching[node]], (keep.sum(), 1))
        block[:, features[node]] = values[keep]
        rows.append(block)
    return np.concatenate(rows)


def precisions(X):
    with np.errstate(over="ignore"):
        return X, X.astype(np.float32)


def assert_agrees(served, X, leaves, margin=None):
    """The imported model reaches the library's `leaves`, and rebuilds its `margin`."""
    np.testing.assert_array_equal(served.predict_leaves(X), np.reshape(leaves, (len(leaves), -1)))
    if margin is not None:
        tolerance = 1e-5 if margin.dtype == np.float32 else 1e-12
        expected = margin.reshape(len(margin), -1)
        np.testing.assert_allclose(served.predict_margin(X), expected, tolerance, tolerance)


def n_trees(ensemble):
    return len(ensemble.trees.roots)


def assert_same_ensemble(first, second):
    np.testing.assert_equal(first.trees._asdict(), second.trees._asdict())
    assert first.rules == second.rules
    np.testing.assert_array_equal(first.leaf_number, second.leaf_number)
    if second.cover is not None:
        np.testing.assert_allclose(first.cover, second.cover)
    for name in ("base", "leaf_values", "tree_output"):
        np.testing.assert_allclose(getattr(first.margin, name), getattr(second.margin, name))


def plain_table(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROWS, 3))
    return X, X[:, 0] - X[:, 1] * X[:, 2] + rng.normal(size=ROWS)
