"""scikit-learn's decision trees, and its forests, bags and boosters of them."""

from __future__ import annotations

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from ..ensemble import Ensemble, Margin
from ..flatten import SourceTrees, flatten
from ..links import Link
from ..rules import Conventions, InputRules, Label
from . import common
from .common import Options

CONVENTIONS = Conventions(finite=True, holds_values=True, sums_repeats="unless float32")
HISTOGRAM_CONVENTIONS = Conventions(
    keeps_float64=True, widens="biufOUST", holds_values=True, absent="refused"
)
_LINKS = {
    "IdentityLink": Link("identity"),
    "LogLink": Link("log"),
    "LogitLink": Link("logit"),
    "HalfLogitLink": Link("logit", 2.0),
    "MultinomialLogit": Link("softmax"),
}


def from_forest(model: Any, options: Options) -> Ensemble:
    """A forest's raw prediction, or a single tree's, is its `predict` or `predict_proba`."""
    members = [model] * options.rounds(1) if hasattr(model, "tree_") else _members(model, options)
    trees = [member.tree_ for member in members]
    bare, values = _flatten(model, trees, options)
    classifies = hasattr(model, "classes_")
    counts = trees[0].n_classes
    values = values[:, np.arange(values.shape[2]) < counts[:, None]] / len(trees)
    groups = tuple(counts.tolist()) if classifies and len(counts) > 1 else ()
    link = Link("identity", objective=str(members[0].criterion))
    margin = _summed(values, len(trees), link, keeps_axis=classifies, groups=groups)
    return replace(bare, margin=margin) if hasattr(model, "predict") else bare


def from_boosting(model: Any, options: Options) -> Ensemble:
    from sklearn.dummy import DummyClassifier, DummyRegressor

    if not hasattr(model, "estimators_"):
        raise common.not_fitted(model)
    members = model.estimators_[: options.rounds(len(model.estimators_))]
    bare, values = _flatten(model, [m.tree_ for m in members.flat], options)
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
    return replace(bare, margin=margin)


def from_bagging(model: Any, options: Options) -> Ensemble:
    """Each tree knows only the columns and the classes that it drew."""
    members = _members(model, options)
    columns = model.estimators_features_[: len(members)]
    values = [_predictions(model, member) / len(members) for member in members]
    bare, leaves = _flatten(model, [m.tree_ for m in members], options, values, columns)
    link = Link("identity", objective=str(members[0].criterion))
    margin = _summed(leaves, len(members), link, keeps_axis=hasattr(model, "classes_"))
    return replace(bare, margin=margin)


def from_adaboost(model: Any, options: Options) -> Ensemble:
    """A classifier's raw prediction is its `decision_function`: a weighted vote."""
    members = _members(model, options)
    trees = [member.tree_ for member in members]
    if not hasattr(model, "classes_"):
        bare, _ = _flatten(model, trees, options)
        reason = "AdaBoostRegressor predicts a weighted median of its trees, which is not a sum"
        return replace(bare, margin=reason)
    weights = model.estimator_weights_[: options.n_rounds]
    others = max(model.n_classes_ - 1, 1)
    ballots = np.where(np.eye(model.n_classes_), 1, -1 / others) * (model.n_classes_ > 1)
    ballots = np.diff(ballots) if model.n_classes_ == 2 else ballots
    values = [
        ballots[tree.value[:, 0].argmax(axis=1)] * weight / weights.sum()
        for tree, weight in zip(trees, weights, strict=False)
    ]
    bare, leaves = _flatten(model, trees, options, values)
    link = Link("logit") if model.n_classes_ == 2 else Link("softmax", 1 / others)
    margin = _summed(leaves, len(trees), link, keeps_axis=model.n_classes_ == 1)
    return replace(bare, margin=margin)


def _members(model: Any, options: Options) -> list[Any]:
    if not hasattr(model, "estimators_"):
        raise common.not_fitted(model)
    members = model.estimators_[: options.rounds(len(model.estimators_))]
    if others := [type(member).__name__ for member in members if not hasattr(member, "tree_")]:
        raise TypeError(
            f"cannot read trees from a {type(model).__name__} of {others[0]}: its estimator must "
            "be a decision tree"
        )
    return list(members)


def _predictions(model: Any, member: Any) -> np.ndarray:
    """`[nodes, outputs]`. A bag's classifiers are fitted on the positions of its classes."""
    if not hasattr(model, "classes_"):
        return member.tree_.value[:, :, 0]
    values = np.zeros((member.tree_.node_count, model.n_classes_))
    values[:, member.classes_.astype(int)] = member.tree_.value[:, 0]
    return values


def _summed(leaves: np.ndarray, n_trees: int, link: Link, **shape: Any) -> Margin:
    return Margin(np.zeros(leaves.shape[1]), leaves, np.zeros(n_trees, int), link=link, **shape)


def _link(model: Any) -> Link:
    link = _LINKS.get(type(model._loss.link).__name__, Link("unknown"))
    loss = model.loss
    return link._replace(objective=loss if isinstance(loss, str) else type(loss).__name__)


def _flatten(
    model: Any,
    trees: list[Any],
    options: Options,
    values: list[np.ndarray] | None = None,
    columns: list[np.ndarray] | None = None,
) -> tuple[Ensemble, np.ndarray]:
    """The ensemble without a margin, and its leaves' `values`: by default `[targets, classes]`."""
    nodes = common.joined(
        [
            {
                "left": tree.children_left,
                "right": tree.children_right,
                "feature": columns[k][tree.feature.clip(0)] if columns else tree.feature,
                "threshold": tree.threshold,
                "default_left": tree.missing_go_to_left != 0,
                "values": values[k] if values else tree.value,
                "cover": tree.weighted_n_node_samples,
            }
            for k, tree in enumerate(trees)
        ]
    )
    by_node, cover = nodes.pop("values"), nodes.pop("cover")
    source = SourceTrees(
        **nodes, n_features=model.n_features_in_, inclusive=True, missing=options.missing
    )
    # A tree that was pruned by hand keeps the nodes that were cut off.
    forest, leaf_node = flatten(source)
    bare = Ensemble(
        trees=forest,
        rules=_rules(model),
        leaf_number=common.number_in_tree(leaf_node, source.tree_start),
        margin=f"{type(model).__name__} makes no prediction",
        inclusive=True,
        cover=cover[leaf_node],
        classes=getattr(model, "classes_", None),
    )
    return bare, by_node[leaf_node]


def _names(model: Any) -> tuple[str, ...] | None:
    return tuple(getattr(model, "feature_names_in_", ())) or None


def _rules(model: Any) -> InputRules:
    from sklearn.utils import get_tags

    allows_nan = get_tags(model).input_tags.allow_nan
    return InputRules(CONVENTIONS, model.n_features_in_, _names(model), allows_nan=allows_nan)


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
    values, cover = nodes.pop("values"), nodes.pop("cover")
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
        HISTOGRAM_CONVENTIONS,
        n_features=n_features,
        names=_names(model),
        categorical=tuple(column[: len(known)].tolist()),
        labels=labels,
        known={int(j): own for j, own in zip(column, known, strict=False) if j not in labels},
    )
    base = np.ravel(model._baseline_prediction).astype(np.float64)
    margin = Margin(
        base, values[leaf_node, None], np.arange(len(trees)) % len(base), link=_link(model)
    )
    leaf_number = common.number_in_tree(leaf_node, source.tree_start)
    classes = getattr(model, "classes_", None)
    return Ensemble(forest, rules, leaf_number, margin, True, cover[leaf_node], classes)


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
        "cover": nodes["count"].astype(np.float64),
    }


READERS = {
    "sklearn.BaseDecisionTree": from_forest,
    "sklearn.BaseForest": from_forest,
    "sklearn.BaggingClassifier": from_bagging,
    "sklearn.BaggingRegressor": from_bagging,
    "sklearn.BaseWeightBoosting": from_adaboost,
    "sklearn.BaseGradientBoosting": from_boosting,
    "sklearn.BaseHistGradientBoosting": from_histogram,
}
