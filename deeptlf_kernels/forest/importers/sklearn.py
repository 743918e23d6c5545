"""scikit-learn's decision trees, forests, gradient boosting and histogram gradient boosting."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from ..ensemble import Ensemble, InputRules, Label, Margin
from ..flatten import SourceTrees
from ..forest import Forest
from ..links import Link
from . import common
from .common import Options

_LINKS = {
    "IdentityLink": Link("identity"),
    "LogLink": Link("log"),
    "LogitLink": Link("logit"),
    "HalfLogitLink": Link("logit", 2.0),
    "MultinomialLogit": Link("softmax"),
}


def from_forest(model: Any, options: Options) -> Ensemble:
    """A forest's raw prediction, or a single tree's, is its `predict` or `predict_proba`."""
    members = [model] if hasattr(model, "tree_") else getattr(model, "estimators_", None)
    if members is None:
        raise common.not_fitted(model)
    trees = [member.tree_ for member in members[: options.rounds(len(members))]]
    forest, leaf_number, values = _flatten(model, trees, options)
    classifies = hasattr(model, "classes_")
    counts = trees[0].n_classes
    values = values[:, np.arange(values.shape[2]) < counts[:, None]] / len(trees)
    margin: Margin | str = Margin(
        base=np.zeros(values.shape[1]),
        leaf_values=values,
        tree_output=np.zeros(len(trees), dtype=int),
        keeps_axis=classifies,
        groups=tuple(counts.tolist()) if classifies and len(counts) > 1 else (),
        link=Link("identity"),
    )
    if not hasattr(model, "predict"):
        margin = f"{type(model).__name__} makes no prediction"
    return Ensemble(forest, _rules(model), leaf_number, margin, inclusive=True)


def from_boosting(model: Any, options: Options) -> Ensemble:
    from sklearn.dummy import DummyClassifier, DummyRegressor

    if not hasattr(model, "estimators_"):
        raise common.not_fitted(model)
    members = model.estimators_[: options.rounds(len(model.estimators_))]
    forest, leaf_number, values = _flatten(model, [m.tree_ for m in members.flat], options)
    init = model.init_
    dummy = isinstance(init, DummyClassifier | DummyRegressor) and init.strategy != "stratified"
    margin: Margin | str = f"its init estimator, {type(init).__name__}, depends on the row"
    if dummy or init == "zero":
        margin = Margin(
            base=model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0],
            leaf_values=model.learning_rate * values[:, 0],
            tree_output=np.arange(members.size) % members.shape[1],
            link=_link(model),
        )
    return Ensemble(forest, _rules(model), leaf_number, margin, inclusive=True)


def _link(model: Any) -> Link:
    name = type(model._loss.link).__name__
    return _LINKS.get(name, Link("unknown", objective=name))


def _flatten(
    model: Any, trees: list[Any], options: Options
) -> tuple[Forest, np.ndarray, np.ndarray]:
    """The forest, its leaf numbers, and its leaf values as `[leaves, targets, classes]`."""
    nodes = common.joined(
        [
            {
                "left": tree.children_left,
                "right": tree.children_right,
                "feature": tree.feature,
                "threshold": tree.threshold,
                "default_left": tree.missing_go_to_left != 0,
                "values": tree.value,
            }
            for tree in trees
        ]
    )
    values = nodes.pop("values")
    source = SourceTrees(
        **nodes, n_features=model.n_features_in_, inclusive=True, missing=options.missing
    )
    forest, leaf_node = common.flatten_all(source)
    return forest, common.number_in_tree(leaf_node, source.tree_start), values[leaf_node]


def _names(model: Any) -> tuple[str, ...] | None:
    return tuple(getattr(model, "feature_names_in_", ())) or None


def _rules(model: Any) -> InputRules:
    from sklearn.utils import get_tags

    allows_nan = get_tags(model).input_tags.allow_nan
    return InputRules("sklearn", model.n_features_in_, _names(model), allows_nan=allows_nan)


def from_histogram(model: Any, options: Options) -> Ensemble:
    if not hasattr(model, "_predictors"):
        raise common.not_fitted(model)
    rounds = model._predictors[: options.rounds(len(model._predictors))]
    n_features = model.n_features_in_
    column = np.arange(n_features)
    known: list[tuple[Label, ...]] = []
    if model.is_categorical_ is not None:
        # The trees see the categorical columns first.
        column = np.argsort(~model.is_categorical_, kind="stable")
        categories = model._preprocessor.named_transformers_["encoder"].categories_
        known = [_labels(values) for values in categories]
    # Numeric labels serve as their own codes, so that a numeric matrix routes as it does here.
    coded = [not all(map(_fits_float64, labels)) for labels in known]
    codes = [
        np.arange(len(labels), dtype=np.float64) if recode else np.array(labels, dtype=np.float64)
        for labels, recode in zip(known, coded, strict=True)
    ]
    trees = [_read_predictor(tree, column, codes) for trees in rounds for tree in trees]
    nodes = common.joined(trees)
    values = nodes.pop("values")
    source = SourceTrees(
        **nodes,
        n_features=n_features,
        inclusive=True,
        keeps_float64=True,
        missing=options.missing,
        listed_right=nodes["default_left"],
        category_rule="exact",
    )
    forest, leaf_node = common.flatten_all(source)
    labels = {int(column[k]): known[k] for k in np.flatnonzero(coded)}
    rules = InputRules(
        library="histogram",
        n_features=n_features,
        names=_names(model),
        categorical=tuple(column[: len(known)].tolist()),
        labels=tuple(labels.values()),
        labelled=tuple(labels),
    )
    base = np.ravel(model._baseline_prediction).astype(np.float64)
    margin = Margin(
        base, values[leaf_node, None], np.arange(len(trees)) % len(base), link=_link(model)
    )
    leaf_number = common.number_in_tree(leaf_node, source.tree_start)
    return Ensemble(forest, rules, leaf_number, margin, inclusive=True)


def _labels(categories: np.ndarray) -> tuple[Label, ...]:
    """Labels as plain values. None is a label to scikit-learn; NaN is not."""
    if categories.dtype.kind in "mM":
        raise ValueError("dates as category labels are not supported: convert them to text")
    plain = (c.item() if isinstance(c, np.generic) else c for c in categories)
    return tuple(c if isinstance(c, Label) else str(c) for c in plain if c == c)


def _fits_float64(label: Label) -> bool:
    return isinstance(label, numbers.Real) and float(label) == label


def _read_predictor(
    predictor: Any, column: np.ndarray, codes: list[np.ndarray]
) -> dict[str, np.ndarray]:
    nodes = predictor.nodes
    is_leaf, default_left = nodes["is_leaf"] != 0, nodes["missing_go_to_left"] != 0
    categorical = (nodes["is_categorical"] != 0) & ~is_leaf
    words = predictor.raw_left_cat_bitsets.astype("<u4")
    goes_left = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little") != 0
    # Unknown values go the way of NaN, so only those that go the other way need listing.
    listed = []
    for node in np.flatnonzero(categorical):
        known = codes[nodes["feature_idx"][node]]
        listed.append(
            known[goes_left[nodes["bitset_idx"][node], : len(known)] != default_left[node]]
        )
    return {
        "left": np.where(is_leaf, -1, nodes["left"].astype(np.int64)),
        "right": np.where(is_leaf, -1, nodes["right"].astype(np.int64)),
        "feature": column[nodes["feature_idx"]],
        "threshold": nodes["num_threshold"],
        "default_left": default_left,
        "categorical": categorical,
        "category_node": np.repeat(np.flatnonzero(categorical), [len(v) for v in listed]),
        "category": np.concatenate([np.zeros(0), *listed]),
        "values": nodes["value"],
    }


READERS = {
    "sklearn.BaseDecisionTree": from_forest,
    "sklearn.BaseForest": from_forest,
    "sklearn.BaseGradientBoosting": from_boosting,
    "sklearn.BaseHistGradientBoosting": from_histogram,
}
