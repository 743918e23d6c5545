"""scikit-learn's decision trees, and its forests, bags and boosters of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ensemble import Ensemble
from ..links import Link
from ..rules import Conventions, InputRules
from ..trees import last_below, least_above
from . import common, sklearn_labels
from .common import MODELS, Nodes, Options, reads
from .probing import Answers, Reference, own_prediction
from .sklearn_labels import Coding, Encoded

CONVENTIONS = Conventions(finite=True, holds_values=True, sums_repeats="unless float32")
HISTOGRAM_CONVENTIONS = Conventions(
    keeps_float64=True, widens="biufOUST", holds_values=True, absent="refused"
)
MAX_LABEL_TESTS = 1 << 27  # categorical splits times their columns' labels
_LINKS = {
    "IdentityLink": Link("identity"),
    "LogLink": Link("log"),
    "LogitLink": Link("logit"),
    "HalfLogitLink": Link("logit", 2.0),
    "MultinomialLogit": Link("softmax"),
}
_NUMERIC, _BIT_SET, _HASH = range(3)  # a node's `split_kind`


@reads(MODELS, "sklearn.BaseDecisionTree", "sklearn.BaseForest")
def from_forest(model: Any, options: Options) -> tuple[Ensemble, Reference]:
    """A forest's raw prediction, or a single tree's, is its `predict` or `predict_proba`."""
    members = [model] * options.rounds(1) if hasattr(model, "tree_") else _members(model, options)
    counts, classifies = members[0].tree_.n_classes, hasattr(model, "classes_")
    stored = np.arange(counts.max()) < counts[:, None]
    values = [member.tree_.value[:, stored] / len(members) for member in members]
    if not hasattr(model, "predict"):
        return _read(model, members, values, f"{type(model).__name__} makes no prediction", options)
    groups = tuple(counts.tolist()) if classifies and len(counts) > 1 else ()
    link = Link("identity", objective=_name(members[0].criterion))
    margin = {"link": link, "keeps_axis": classifies, "groups": groups}
    return _read(model, members, values, margin, options)


@reads(MODELS, "sklearn.BaggingClassifier", "sklearn.BaggingRegressor")
def from_bagging(model: Any, options: Options) -> tuple[Ensemble, Reference]:
    """Each tree knows only the columns and the classes that it drew."""
    members = _members(model, options)
    values = [_predictions(model, member) / len(members) for member in members]
    link = Link("identity", objective=_name(members[0].criterion))
    margin = {"link": link, "keeps_axis": hasattr(model, "classes_")}
    return _read(model, members, values, margin, options, model.estimators_features_)


@reads(MODELS, "sklearn.BaseWeightBoosting")
def from_adaboost(model: Any, options: Options) -> tuple[Ensemble, Reference]:
    """A classifier's raw prediction is its `decision_function`: a weighted vote."""
    members = _members(model, options)
    if not hasattr(model, "classes_"):
        why = "AdaBoostRegressor predicts a weighted median of its trees"
        return _read(model, members, [m.tree_.value for m in members], why, options)
    weights, n_classes = model.estimator_weights_[: options.n_rounds], model.n_classes_
    others = max(n_classes - 1, 1)
    ballots = np.where(np.eye(n_classes), 1, -1 / others) * (n_classes > 1)
    ballots = np.diff(ballots) if n_classes == 2 else ballots
    values = [
        ballots[member.tree_.value[:, 0].argmax(axis=1)] * weight / weights.sum()
        for member, weight in zip(members, weights, strict=False)
    ]
    link = Link("logit") if n_classes == 2 else Link("softmax", 1 / others)
    return _read(model, members, values, {"link": link, "keeps_axis": n_classes == 1}, options)


@reads(MODELS, "sklearn.BaseGradientBoosting")
def from_boosting(model: Any, options: Options) -> tuple[Ensemble, Reference]:
    from sklearn.dummy import DummyClassifier, DummyRegressor

    members, init = list(_rounds(model, "estimators_", options).flat), model.init_
    values = [model.learning_rate * member.tree_.value[:, 0] for member in members]
    dummy = isinstance(init, DummyClassifier | DummyRegressor) and init.strategy != "stratified"
    if not dummy and init != "zero":
        why = f"its init estimator, {type(init).__name__}, depends on the row"
        return _read(model, members, values, why, options)
    base = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    return _read(model, members, values, _boosted(model, base), options)


@reads(MODELS, "sklearn.BaseHistGradientBoosting")
def from_histogram(model: Any, options: Options) -> tuple[Ensemble, Reference]:
    predictors = [tree for trees in _rounds(model, "_predictors", options) for tree in trees]
    column, labels = np.arange(model.n_features_in_), {}
    if model.is_categorical_ is not None:
        column = np.argsort(~model.is_categorical_, kind="stable")  # as the trees see them
        encoder = model._preprocessor.named_transformers_["encoder"]
        labels = sklearn_labels.encoded(encoder, np.flatnonzero(model.is_categorical_))
    coding = Coding(labels.items())
    values = {j: coding.values(j, own) for j, own in labels.items()}
    trees = [_predictor_nodes(predictor, column, values) for predictor in predictors]
    reference = Reference(margin=model._raw_predict)
    margin = _boosted(model, np.ravel(model._baseline_prediction).astype(np.float64))
    return _assembled(model, trees, margin, HISTOGRAM_CONVENTIONS, coding, reference, options)


def _rounds(model: Any, attribute: str, options: Options) -> Any:
    if (rounds := getattr(model, attribute, None)) is None:
        raise common.not_fitted(model)
    return rounds[: options.rounds(len(rounds))]


def _members(model: Any, options: Options) -> list[Any]:
    members = _rounds(model, "estimators_", options)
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


def _name(loss: Any) -> str:
    return loss if isinstance(loss, str) else type(loss).__name__


def _boosted(model: Any, base: np.ndarray) -> dict[str, Any]:
    link = _LINKS.get(type(model._loss.link).__name__, Link("unknown"))
    return {"base": base, "link": link._replace(objective=_name(model.loss))}


def _read(
    model: Any,
    members: list[Any],
    values: list[np.ndarray],
    margin: dict[str, Any] | str,
    options: Options,
    drawn: Sequence[np.ndarray] | None = None,
) -> tuple[Ensemble, Reference]:
    """`values` has those of each member's nodes, and `drawn` the columns that each was given."""
    columns = list(drawn or [np.arange(model.n_features_in_)] * len(members))[: len(members)]
    # A forest has one encoder. The members of a bag or of AdaBoost each have their own.
    encoders = [shared] if (shared := _encoded(model)) else list(map(_encoded, members))
    pairs = list(zip(columns, encoders, strict=False))
    coding = Coding((int(own[k]), labels) for own, e in pairs for k, labels in e.items())
    numbers = [{k: coding.values(int(own[k]), e[k]) for k in e} for own, e in pairs]
    numbers *= len(members) // len(numbers)
    _check_size(members, numbers)
    trees = [
        _tree_nodes(member.tree_, own, listed, exact=bool(coding.cells)) | {"values": value}
        for member, own, listed, value in zip(members, columns, numbers, values, strict=True)
    ]

    def leaves(rows: np.ndarray) -> np.ndarray:
        if hasattr(model, "apply"):
            return _inherited(model, "apply")(model, rows)
        parts = zip(members, columns, strict=True)
        return np.transpose([_inherited(m, "apply")(m, rows[:, own]) for m, own in parts])

    conventions = HISTOGRAM_CONVENTIONS._replace(finite=True) if coding.cells else CONVENTIONS
    return _assembled(model, trees, margin, conventions, coding, Reference(leaves), options)


def _inherited(model: Any, method: str) -> Any:
    """scikit-learn's own, whatever a subclass has put in its place."""
    own = (cls for cls in type(model).__mro__ if cls.__module__.startswith("sklearn."))
    return next(vars(cls)[method] for cls in own if method in vars(cls))


def _encoded(model: Any) -> Encoded:
    if getattr(model, "is_categorical_", None) is None:
        return {}
    return sklearn_labels.encoded(model._categorical_encoder, np.flatnonzero(model.is_categorical_))


def _check_size(members: list[Any], numbers: list[dict[int, np.ndarray]]) -> None:
    size = sum(
        np.count_nonzero(member.tree_.feature == k) * len(labels)
        for member, own in zip(members, numbers, strict=True)
        for k, labels in own.items()
    )
    if size > MAX_LABEL_TESTS:
        raise ValueError(
            f"the model's categorical splits times their columns' labels come to {size:,}, and the "
            f"limit is {MAX_LABEL_TESTS:,}: fit fewer or shallower trees, or merge rare labels"
        )


def _tree_nodes(tree: Any, column: np.ndarray, values: dict[int, np.ndarray], exact: bool) -> Nodes:
    is_inner, default_left = tree.children_left != -1, tree.missing_go_to_left != 0
    kind = np.where(is_inner, getattr(tree, "split_kind", _NUMERIC), _NUMERIC)
    common.check_values(kind, "split_kind", _HASH + 1)

    def goes_left(nodes: np.ndarray, count: int) -> np.ndarray:
        words = tree._left_cat_bitset[nodes]
        hashed = sklearn_labels.hashed_bits(words[:, 0], count)
        return np.where(kind[nodes, None] == _HASH, hashed, sklearn_labels.bits(words, count))

    threshold = tree.threshold
    if exact:  # Labels are matched before rounding, so a model that has any is given float64.
        threshold = np.where(threshold == np.inf, threshold, last_below(least_above(threshold)))
    nodes = {
        "left": tree.children_left,
        "right": tree.children_right,
        "feature": column[tree.feature.clip(0)],
        "threshold": threshold,
        "cover": tree.weighted_n_node_samples,
    }
    feature = np.where(kind == _NUMERIC, -1, tree.feature)
    return nodes | sklearn_labels.listed(feature, default_left, values, goes_left)


def _predictor_nodes(predictor: Any, column: np.ndarray, values: dict[int, np.ndarray]) -> Nodes:
    stored = predictor.nodes
    is_leaf, default_left = stored["is_leaf"] != 0, stored["missing_go_to_left"] != 0

    def goes_left(nodes: np.ndarray, count: int) -> np.ndarray:
        return sklearn_labels.bits(
            predictor.raw_left_cat_bitsets[stored["bitset_idx"][nodes]], count
        )

    nodes = {
        "left": np.where(is_leaf, -1, stored["left"].astype(np.int64)),
        "right": np.where(is_leaf, -1, stored["right"].astype(np.int64)),
        "feature": column[stored["feature_idx"]],
        "threshold": stored["num_threshold"],
        "values": stored["value"][:, None],
        "cover": stored["count"].astype(np.float64),
    }
    feature = np.where((stored["is_categorical"] != 0) & ~is_leaf, nodes["feature"], -1)
    return nodes | sklearn_labels.listed(feature, default_left, values, goes_left)


def _assembled(
    model: Any,
    trees: list[Nodes],
    margin: dict[str, Any] | str,
    conventions: Conventions,
    coding: Coding,
    reference: Reference,
    options: Options,
) -> tuple[Ensemble, Reference]:
    from joblib import parallel_config
    from sklearn.utils import get_tags

    rules = InputRules(
        conventions,
        model.n_features_in_,
        tuple(getattr(model, "feature_names_in_", ())) or None,
        allows_nan=get_tags(model).input_tags.allow_nan,
        **coding.rules(),
    )
    classes = getattr(model, "classes_", None)
    routing = {"inclusive": True, "missing": options.missing, "category_rule": "exact"}
    # A tree that was pruned by hand keeps the nodes that were cut off.
    ensemble = common.assembled(trees, rules, margin, classes, n_pruned=None, **routing)

    def given_codes(answers: Answers) -> Answers:
        def answer(rows: np.ndarray) -> Any:
            with parallel_config(backend="sequential"):  # a bag would start processes
                return answers(coding.decoded(rows))

        return answer

    answers = reference._replace(prediction=own_prediction(model))
    return ensemble, Reference(*(a and given_codes(a) for a in answers))
