"""XGBoost, read from its structured model: JSON or UBJ, as releases 1.0 to 3.5 write it."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from ..ensemble import Ensemble
from ..links import Link
from ..plan import starts
from ..rules import Conventions, InputRules, Labels
from ..trees import to_float32
from . import common, ubjson, xgboost_labels
from .common import DOCUMENTS, FILES, MODELS, Nodes, Options, integers, reads, reals
from .probing import Reference, own_prediction

CONVENTIONS = Conventions(absent="missing", cuts_labels=True)
_LINKS = common.by_member(
    logit="binary:logistic reg:logistic",
    log="count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    log1p="reg:squaredlog1perror",
    softmax="multi:softmax multi:softprob",
    hinge="binary:hinge",
    expectiles="reg:expectileerror",
    identity="""reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror
        reg:absoluteerror reg:quantileerror binary:logitraw rank:pairwise rank:ndcg rank:map
        reg:normal""",
)
_FLOORED = ("count:poisson", "reg:tweedie", "survival:cox")  # from 3.5, at a base score of 1e-6
_TREE_KEYS = """id tree_param left_children right_children parents split_indices split_conditions
    split_type default_left categories categories_nodes categories_segments categories_sizes
    base_weights leaf_weights loss_changes sum_hessian leaf_child_counts"""
_FEATURE_TYPES = {"c", "categorical", "q", "float", "int", "i"}
_PRUNED = 2**31 - 1  # the feature of a node that pruning left behind
# The one float32 whose shortest decimal rounds to its neighbour on the way through float64.
_MISROUNDED, _MISROUNDED_VALUE = 7.038531e-26, 7.0385307e-26


@reads(MODELS, "xgboost.XGBModel")
def from_wrapper(model: Any, options: Options) -> tuple[Ensemble, Reference]:
    if not model.__sklearn_is_fitted__():
        raise common.not_fitted(model)
    if options.given_missing is None and model.missing is not None:
        options = options._replace(given_missing=float(model.missing))
    booster = model.get_booster()
    if options.n_rounds is None and (best := booster.attr("best_iteration")) is not None:
        options = options._replace(n_rounds=min(int(best) + 1, booster.num_boosted_rounds()))
    ensemble, reference = from_booster(booster, options)
    if reference.prediction or hasattr(model, "predict_proba"):
        reference = reference._replace(prediction=own_prediction(model))
    return replace(ensemble, classes=getattr(model, "classes_", None)), reference


@reads(MODELS, "xgboost.Booster")
def from_booster(booster: Any, options: Options) -> tuple[Ensemble, Reference]:
    import xgboost

    try:
        booster.num_features()
    except ValueError:
        raise common.not_fitted(booster) from None
    document = ubjson.loads(bytes(booster.save_raw("ubj")))

    def predict(rows: np.ndarray, method: Any = xgboost.Booster.predict, **kind: bool) -> Any:
        data, rounds = xgboost.DMatrix(rows, missing=options.missing), (0, options.n_rounds or 0)
        return method(booster, data, validate_features=False, iteration_range=rounds, **kind)

    gives_classes = document["learner"]["objective"]["name"] == "multi:softmax"
    return from_document(document, options), Reference(
        leaves=lambda rows: predict(rows, pred_leaf=True),
        margin=lambda rows: predict(rows, output_margin=True),
        prediction=None if gives_classes else lambda rows: predict(rows, type(booster).predict),
    )


@reads(FILES, rb"\{[iUIlL#]")
def from_binary(data: bytes, options: Options) -> Ensemble:
    return from_document(ubjson.loads(data), options)


# 136 bytes of parameters, then the names of the objective and the booster after their lengths.
@reads(FILES, rb"(?s)(binf)?.{137}\0{7}[\w:]+.\0{7}(gbtree|dart|gblinear)")
def from_old_binary(data: bytes, options: Options) -> Ensemble:
    raise ValueError(
        "it is in XGBoost's old binary format. Convert it with XGBoost 3.0 or earlier: "
        'xgboost.Booster(model_file=path).save_model("model.ubj")'
    )


@reads(DOCUMENTS, "learner")
def from_document(document: Any, options: Options) -> Ensemble:
    learner = document["learner"]
    booster, shape = learner["gradient_booster"], learner["learner_model_param"]
    model = _model(document, options)
    n_stored = len(model["trees"])
    if n_stored != int(model["gbtree_model_param"]["num_trees"]):
        raise ValueError(f"the model is inconsistent: num_trees is not its {n_stored} trees")
    n_outputs = common.output_count(max(int(shape["num_class"]), int(shape.get("num_target", 1))))

    attributes = learner.get("attributes", {})
    wrapper = json.loads(attributes.get("scikit_learn", "{}"))
    if options.file_size and options.given_missing is None:  # which wrappers saved before 2.0
        options = options._replace(given_missing=wrapper.get("missing"))
    round_start = _round_start(model, n_outputs, attributes)
    n_rounds = _rounds(attributes, len(round_start) - 1, options)
    trees = [_read_tree(tree, n_outputs) for tree in model["trees"][: round_start[n_rounds]]]
    if n_outputs > n_stored * trees[0]["values"].shape[1]:
        raise ValueError(f"the model is inconsistent: {n_stored} trees give {n_outputs} outputs")
    # Dropout's weights sit beside the nested booster up to 3.2, and inside the model after it.
    if len(dropout := booster.get("weight_drop", model.get("weight_drop", []))):
        for tree, weight in zip(trees, reals(dropout, "weight_drop", n_stored), strict=False):
            tree["values"] = tree["values"] * weight

    objective, version = learner["objective"]["name"], list(document["version"])
    margin: dict[str, Any] | str = f"the link of XGBoost's objective {objective!r} is not known"
    if link := _LINKS.get(objective):
        link = "sorted" if objective == "reg:quantileerror" and version >= [3, 4] else link
        margin = {
            "base": _base_margin(shape["base_score"], objective, n_outputs, version),
            "tree_output": integers(model["tree_info"], "tree_info", n_stored)[: len(trees)],
            "link": Link(link, 1.0, objective),
            "in_float32": True,
            "offset_replaces_base": True,
        }
    rules = _rules(learner, xgboost_labels.read(model, options), version)
    classes = _classes(objective, n_outputs, wrapper)
    n_pruned = sum(int((tree["feature"] == _PRUNED).sum()) for tree in trees)
    return common.assembled(trees, rules, margin, classes, n_pruned, missing=options.missing)


def _model(document: Any, options: Options) -> Any:
    """The part that holds the trees, once every key that leads to them is known."""
    learner, check = document["learner"], options.check_keys
    booster = learner["gradient_booster"]
    inner = booster.get("gbtree", booster)
    for name in (booster["name"], inner["name"]):
        if name == "gblinear":
            raise ValueError("the model has no trees: its booster is gblinear")
        if name not in ("gbtree", "dart"):
            raise common.unknown("gradient_booster", "name", name)
    model = inner["model"]
    check(document, "the model", "learner version")
    parts = "attributes feature_names feature_types gradient_booster learner_model_param objective"
    check(learner, "learner", parts)
    shape = "base_score boost_from_average num_class num_feature num_target"
    check(learner["learner_model_param"], "learner_model_param", shape)
    check((key for key in learner["objective"] if not key.endswith("_param")), "objective", "name")
    check({*booster, *inner}, "gradient_booster", "name model gbtree weight_drop")
    parts = "cats gbtree_model_param iteration_indptr tree_info trees weight_drop"
    check(model, "the booster's model", parts)
    counts = "num_trees num_parallel_tree size_leaf_vector"
    check(model["gbtree_model_param"], "gbtree_model_param", counts)
    for tree in model["trees"]:
        check(tree, "a tree", _TREE_KEYS)
        check(
            tree["tree_param"], "tree_param", "num_deleted num_feature num_nodes size_leaf_vector"
        )
    return model


def _classes(objective: str, n_outputs: int, wrapper: Any) -> np.ndarray | None:
    """XGBoost's classes count from 0. Its old wrappers took any, and saved them."""
    if not objective.startswith(("binary:", "multi:")):
        return None
    if saved := wrapper.get("classes_"):
        return common.class_array(saved)
    return np.arange(n_outputs if objective.startswith("multi:") else 2)


def _rounds(attributes: Any, stored: int, options: Options) -> int:
    """A wrapper stops at the best iteration. A Booster does not, and keeps it when trained on."""
    best = int(attributes.get("best_iteration", stored - 1)) + 1
    if options.file_size is None or options.n_rounds is not None or best >= stored:
        return options.rounds(stored)
    if "scikit_learn" not in attributes:
        raise ValueError(
            f"it has {stored} rounds, and records that the first {best} were best, which is stale "
            f"if it was trained on afterwards. Pass n_rounds={stored} for what Booster.predict "
            f"gives, or n_rounds={best} to stop at the best iteration"
        )
    return options._replace(n_rounds=best).rounds(stored)


def _round_start(model: Any, n_outputs: int, attributes: Any) -> np.ndarray:
    n_trees = len(model["trees"])
    if "iteration_indptr" in model:
        start = integers(model["iteration_indptr"], "iteration_indptr")
    else:  # Files from before 2.0
        # Before 1.6 parallel trees show only in the ratio of these two marks.
        best_trees = int(attributes.get("best_ntree_limit", 0))
        best_rounds = max(int(attributes.get("best_iteration", 0)) + 1, 1)
        stated = model["gbtree_model_param"].get("num_parallel_tree")
        parallel = best_trees // best_rounds if stated is None else int(stated)
        start = np.arange(0, n_trees + 1, max(parallel, 1) * n_outputs)
    if start[0] != 0 or start[-1] != n_trees or (np.diff(start) < 1).any():
        raise ValueError(f"the model is inconsistent: its rounds do not hold its {n_trees} trees")
    return start


def _float32(values: Any, name: str, length: int | None = None) -> np.ndarray:
    wide = reals(values, name, length)
    wide = np.where(abs(wide) == _MISROUNDED, np.copysign(_MISROUNDED_VALUE, wide), wide)
    return to_float32(wide).astype(np.float64)


def _read_tree(tree: Any, n_outputs: int) -> Nodes:
    n_nodes = int(tree["tree_param"]["num_nodes"])
    left, right, feature, default_left = (
        integers(tree[key], key, n_nodes)
        for key in ("left_children", "right_children", "split_indices", "default_left")
    )
    threshold = _float32(tree["split_conditions"], "split_conditions", n_nodes)
    # Before 1.3 there are no categorical splits, and no fields for them.
    kind = integers(tree.get("split_type", [0] * n_nodes), "split_type", n_nodes)
    categorical = common.check_values(kind, "split_type", 2) == 1
    owner, first, sizes, category = (
        integers(tree.get(key, []), key)
        for key in ("categories_nodes", "categories_segments", "categories_sizes", "categories")
    )
    if (
        not np.array_equal(owner, np.flatnonzero(categorical))
        or len(sizes) != len(owner)
        or not np.array_equal(starts(sizes), [*first, len(category)])
        or (sizes < 0).any()
        or (category < 0).any()
    ):
        raise ValueError("a tree is inconsistent: its categories do not match its splits")

    width = max(int(tree["tree_param"]["size_leaf_vector"]), 1)
    if width == 1:
        values = threshold[:, None]
    elif width != n_outputs:
        raise ValueError(f"a tree's leaves hold {width} values, but the model has {n_outputs}")
    elif "leaf_weights" in tree:
        rows = _float32(tree["leaf_weights"], "leaf_weights").reshape(-1, width)
        if not np.array_equal(np.sort(right[left == -1]), np.arange(len(rows))):
            raise ValueError("a tree is inconsistent: its leaves do not match its leaf_weights")
        values = rows[np.where(left == -1, right, 0)]
    else:
        values = _float32(tree["base_weights"], "base_weights", n_nodes * width).reshape(-1, width)
    return {
        "left": left,
        "right": right,
        "feature": feature,
        "threshold": threshold,
        "default_left": common.check_values(default_left, "default_left", 2) == 1,
        "categorical": categorical,
        "listed_right": categorical,
        "category_node": np.repeat(owner, sizes),
        "category": category.astype(np.float64),
        "values": values,
        # Vector leaves have none before 3.2.
        "cover": _float32(tree.get("sum_hessian", [np.nan] * n_nodes), "sum_hessian", n_nodes),
    }


def _base_margin(base_score: str, objective: str, n_outputs: int, version: list[int]) -> np.ndarray:
    link = _LINKS[objective]
    score = np.array(base_score.strip("[]").split(","), dtype=np.float64)
    if len(score) not in (1, n_outputs):
        raise ValueError(f"base_score has {len(score)} values for {n_outputs} outputs")
    # In float32, as XGBoost does it: near 1 the rounding shows in the logit.
    with np.errstate(all="ignore"):
        score = np.broadcast_to(score, n_outputs).astype(np.float32)
        if link == "logit":
            score = score.clip(1e-6, 1 - 1e-6) if version >= [3, 2] else score
            score = -np.log(1 / score - 1)
        elif link == "log":
            score = np.log(
                score.clip(1e-6) if version >= [3, 5] and objective in _FLOORED else score
            )
        elif link == "log1p":
            score = np.log1p(score)
        elif link == "expectiles":
            # Each further expectile is a softplus step above the one before.
            step = (np.diff(score) - 1e-6).clip(1e-6)
            score[1:] = step + np.log(-np.expm1(-step))
    return score.astype(np.float64)


def _rules(learner: Any, labels: dict[int, Labels], version: list[int]) -> InputRules:
    types = learner.get("feature_types", [])
    if others := set(types) - _FEATURE_TYPES:
        raise common.unknown("feature_types", "value", min(others))
    return InputRules(
        CONVENTIONS,
        n_features=int(learner["learner_model_param"]["num_feature"]),
        names=tuple(learner.get("feature_names", [])) or None,
        categorical=tuple(j for j, kind in enumerate(types) if kind.startswith("c")),
        labels=labels,
        unseen="error",
        doubtful=tuple(j for j in labels if xgboost_labels.may_be_cut(labels[j], version)),
    )
