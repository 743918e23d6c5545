"""The check of an import against the live model, on rows that sit on its splits."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ..engine import Engine
from ..ensemble import Ensemble, Margin
from ..links import INVERSES, Link
from ..matrix import to_matrix

_ROWS, _CELLS = 128, 1 << 20
_SAMPLE = 1 << 15  # the most thresholds, and the most categories, to choose from
_GAP_SHARE = 0.1
_LARGEST = 1e38  # the libraries differ in whether they take infinity
_HARMLESS = "(?s).*(valid feature names|mismatched devices)"

Answers = Callable[[np.ndarray], Any]


class Reference(NamedTuple):
    """A live model's answers for an array, which holds codes in the columns with `labels`."""

    leaves: Answers | None = None
    margin: Answers | None = None
    prediction: Answers | None = None  # the only one that a subclass or a setting can change


def own_prediction(model: Any) -> Answers | None:
    """The method that a scikit-learn estimator's user calls. Dask's need a cluster."""
    if "dask" in type(model).__module__.split("."):
        return None
    return getattr(model, "predict_proba", None) or getattr(model, "predict", None)


def verified(wanted: Ensemble, whole: Ensemble, own: Reference, name: str) -> Ensemble:
    """`wanted`, less what the model contradicts. `whole` is that model imported without options."""
    rules = replace(whole.rules, labels={}, known={}, lists=(), doubtful=())
    rows, forest = _probe_rows(whole), Engine(whole.trees)
    x, margin = to_matrix(rules, rows), whole.margin

    def fault(answers: Answers | None, ours: np.ndarray, tolerance: float) -> str | None:
        return answers and _disagreement(answers, rows, ours, tolerance)

    leaves = whole.leaf_number[_native.leaf_index(forest.forest, x, 1) + forest.first_leaf]
    if found := fault(own.leaves, leaves, 0):
        raise _misread(name, f"its leaves {found}")
    if not isinstance(margin, Margin) or not isinstance(wanted.margin, Margin):
        return wanted
    dtype, tolerance = (np.float32, 1e-4) if margin.in_float32 else (np.float64, 1e-6)
    total = _native.hard_forest(forest.forest, x, *margin.arrays(dtype), 1)
    if found := fault(own.margin, total, tolerance):
        if own.leaves is None:
            raise _misread(name, f"its raw predictions {found}")
        return replace(wanted, margin=f"this {name}'s own raw predictions {found}")
    if margin.link.name in INVERSES and (
        found := fault(own.prediction, margin.link.inverse(total), tolerance)
    ):
        if own.margin is None:
            cause = "as when a subclass has a predict of its own"
            return replace(wanted, margin=f"this {name}'s own predictions {found}, {cause}")
        link = Link("altered", objective=margin.link.objective)
        return replace(wanted, margin=replace(wanted.margin, link=link))
    return wanted


def _misread(name: str, fault: str) -> ValueError:
    return ValueError(
        f"cannot import this {name}: on rows made from its splits, {fault}. It may come from a "
        "newer release of its library than this package knows."
    )


def _probe_rows(ensemble: Ensemble) -> np.ndarray:
    """Each cell is just on one side of a split on its column, or is a gap."""
    trees, rules, rng = ensemble.trees, ensemble.rules, np.random.default_rng(0)
    numeric = np.flatnonzero(~np.isnan(trees.threshold))[:: len(trees.feature) // _SAMPLE + 1]
    sampled = slice(None, None, len(trees.category_node) // _SAMPLE + 1)
    right = trees.threshold[numeric].clip(-_LARGEST, _LARGEST)
    listing = trees.feature[trees.category_node[sampled]]
    feature = np.concatenate([trees.feature[numeric]] * 2 + [listing] * 2)
    # A category plus one is often another that the split does not list.
    with np.errstate(under="ignore"):
        left, listed = np.nextafter(right, -np.inf), trees.categories()[sampled]
    values = np.concatenate([right, left, listed, listed + 1])
    own = np.flatnonzero(feature < rules.n_features)
    own = own[np.argsort(feature[own])]
    columns, first, count = np.unique(feature[own], return_index=True, return_counts=True)

    n_rows = min(max(_CELLS // max(rules.n_features, 1), 2), _ROWS)
    cells = values[own[first + rng.integers(count, size=(n_rows, len(columns)))]]
    if rules.allows_nan:
        gaps = cells[n_rows // 2 :]
        gaps[rng.random(gaps.shape) < _GAP_SHARE] = np.nan
    rows = np.zeros((n_rows, rules.n_features))
    rows[:, columns] = cells
    if rules.ignored:  # A model that stores only hashes of its labels can only be given guesses.
        rows = rows.astype(object)
        rows[:, rules.ignored] = rng.integers(4, size=(n_rows, len(rules.ignored))).astype(str)
    return rows


def _disagreement(
    answers: Answers, rows: np.ndarray, ours: np.ndarray, tolerance: float
) -> str | None:
    # Some models refuse gaps without saying so beforehand. The first half of the rows has none.
    for n_rows in (len(rows), len(rows) // 2):
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.filterwarnings("ignore", _HARMLESS)
                given = answers(rows[:n_rows].copy())
            theirs = np.asarray(np.hstack(given) if isinstance(given, list) else given, float)
            theirs, ours = theirs.reshape(n_rows, -1), ours[:n_rows]
            break
        except Exception as error:  # a subclass may raise anything
            failure = f"could not be had for an array ({type(error).__name__}: {error})"
    else:
        return failure
    if (theirs.shape[1], ours.shape[1]) == (2, 1):  # the probabilities of two classes
        theirs = theirs[:, 1:]
    if theirs.shape != ours.shape:
        return f"have {theirs.shape[1]} columns, where the imported trees give {ours.shape[1]}"
    # Terms may cancel, so a result near 0 has the rounding of the larger ones.
    largest = abs(theirs[np.isfinite(theirs)]).max(initial=0)
    close = np.isclose(ours, theirs, 0, tolerance * largest, equal_nan=True)
    wrong = np.count_nonzero(~close.all(axis=1))
    return f"differ from the imported trees' in {wrong} of {n_rows} probe rows" if wrong else None
