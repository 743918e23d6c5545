"""XGBoost, read from its structured model: JSON or UBJ, as releases 1.0 to 3.4 write it."""

from __future__ import annotations

import json
import warnings
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from ..ensemble import Ensemble, Margin
from ..flatten import SourceTrees
from ..links import Link
from ..rules import Conventions, InputRules, Label
from . import common, ubjson
from .common import Options, integers, reals

CONVENTIONS = Conventions(absent="missing", cuts_labels=True)
Origin = Literal["wrapper", "booster", "file"]
_LINKS = common.by_member(
    logit="binary:logistic reg:logistic",
    log="count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    softmax="multi:softmax multi:softprob",
    hinge="binary:hinge",
    expectiles="reg:expectileerror",
    identity="""reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror
        reg:absoluteerror reg:quantileerror binary:logitraw rank:pairwise rank:ndcg rank:map""",
)
_PRUNED = 2**31 - 1  # the feature of a node that pruning left behind
# UBJ has no unsigned types beyond a byte, so labels of these `type`s are written as signed.
_UNSIGNED = {12: np.uint16, 14: np.uint32}
# The one float32 whose shortest decimal rounds to its neighbour on the way through float64.
_MISROUNDED, _MISROUNDED_VALUE = 7.038531e-26, 7.0385307e-26


def from_wrapper(model: Any, options: Options) -> Ensemble:
    if not model.__sklearn_is_fitted__():
        raise common.not_fitted(model)
    if not options.missing_given and model.missing is not None:
        options = options._replace(missing=float(model.missing))
    ensemble = from_booster(model.get_booster(), options, origin="wrapper")
    return replace(ensemble, classes=getattr(model, "classes_", None))


def from_booster(booster: Any, options: Options, origin: Origin = "booster") -> Ensemble:
    try:
        booster.num_features()
    except ValueError:
        raise common.not_fitted(booster) from None
    return from_document(ubjson.loads(bytes(booster.save_raw("ubj"))), options, origin)


READERS = {"xgboost.XGBModel": from_wrapper, "xgboost.Booster": from_booster}


def from_document(document: Any, options: Options, origin: Origin = "file") -> Ensemble:
    learner = document["learner"]
    booster, shape = learner["gradient_booster"], learner["learner_model_param"]
    if booster["name"] == "gblinear":
        raise ValueError("the model has no trees: its booster is gblinear")
    model = booster.get("gbtree", booster)["model"]
    n_stored = len(model["trees"])
    if n_stored != int(model["gbtree_model_param"]["num_trees"]):
        raise ValueError(f"the model is inconsistent: num_trees is not its {n_stored} trees")
    n_outputs = common.output_count(max(int(shape["num_class"]), int(shape.get("num_target", 1))))

    attributes = learner.get("attributes", {})
    round_start = _round_start(model, n_outputs, attributes)
    n_rounds = _rounds(attributes, len(round_start) - 1, options, origin)
    trees = model["trees"][: round_start[n_rounds]]
    nodes = common.joined([_read_tree(tree, n_outputs) for tree in trees])
    values, cover = nodes.pop("values"), nodes.pop("cover")
    if n_outputs > n_stored * values.shape[1]:
        raise ValueError(f"the model is inconsistent: {n_stored} trees give {n_outputs} outputs")
    source = SourceTrees(
        **nodes,
        n_features=int(shape["num_feature"]),
        missing=options.missing,
        listed_right=nodes["categorical"],
        category_rule="floor",
    )
    forest, leaf_node = common.flatten_all(source, int((source.feature == _PRUNED).sum()))

    # Dropout's weights sit beside the nested booster up to 3.2, and inside the model after it.
    dropout = booster.get("weight_drop", model.get("weight_drop", []))
    if len(dropout):
        weight = reals(dropout, "weight_drop", n_stored)[: len(trees)]
        values = values * np.repeat(weight, np.diff(source.tree_start))[:, None]
    tree_output = integers(model["tree_info"], "tree_info", n_stored)[: len(trees)]
    objective, version = learner["objective"]["name"], list(document["version"])
    margin: Margin | str = f"the link of XGBoost's objective {objective!r} is not known"
    if link := _LINKS.get(objective):
        base = _base_margin(shape["base_score"], link, n_outputs, version)
        if objective == "reg:quantileerror" and version >= [3, 4]:
            link = "sorted"
        margin = Margin(
            base,
            values[leaf_node],
            tree_output,
            link=Link(link, 1.0, objective),
            in_float32=True,
            offset_replaces_base=True,
        )
    return Ensemble(
        trees=forest,
        rules=_rules(learner, model, source, version),
        leaf_number=common.number_in_tree(leaf_node, source.tree_start),
        margin=margin,
        inclusive=False,
        cover=cover[leaf_node],
        classes=_classes(objective, n_outputs, attributes),
    )


def _classes(objective: str, n_outputs: int, attributes: Any) -> np.ndarray | None:
    """XGBoost's classes count from 0. Before 1.6 its wrapper took any, and saved them."""
    if not objective.startswith(("binary:", "multi:")):
        return None
    saved = json.loads(attributes.get("scikit_learn", "{}")).get("classes_")
    return np.array(saved) if saved else np.arange(n_outputs if "multi:" in objective else 2)


def _rounds(attributes: Any, stored: int, options: Options, origin: Origin) -> int:
    """A wrapper stops at the best iteration. A Booster keeps that mark when it is trained on."""
    best = int(attributes.get("best_iteration", stored - 1)) + 1
    if origin == "booster" or (origin == "file" and best > stored):
        return options.rounds(stored)
    n_rounds = options.rounds(stored, best)
    in_doubt = origin == "file" and options.n_rounds is None and "scikit_learn" not in attributes
    if in_doubt and 2 * n_rounds < stored:
        warnings.warn(
            f"only {n_rounds} of the file's {stored} rounds are read, because it records that as "
            "its best iteration. The record is stale if the model was trained on afterwards: pass "
            f"n_rounds={stored} for all, as Booster.predict uses, or n_rounds={n_rounds}.",
            stacklevel=2,
        )
    return n_rounds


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
    with np.errstate(over="ignore"):
        return wide.astype(np.float32).astype(np.float64)


def _read_tree(tree: Any, n_outputs: int) -> dict[str, np.ndarray]:
    n_nodes = int(tree["tree_param"]["num_nodes"])
    left, right, feature, default_left = (
        integers(tree[key], key, n_nodes)
        for key in ("left_children", "right_children", "split_indices", "default_left")
    )
    threshold = _float32(tree["split_conditions"], "split_conditions", n_nodes)
    # Before 1.3 there are no categorical splits, and no fields for them.
    categorical = integers(tree.get("split_type", [0] * n_nodes), "split_type", n_nodes) != 0
    owner, first, sizes, category = (
        integers(tree.get(key, []), key)
        for key in ("categories_nodes", "categories_segments", "categories_sizes", "categories")
    )
    if (
        not np.array_equal(owner, np.flatnonzero(categorical))
        or len(sizes) != len(owner)
        or not np.array_equal(common.starts(sizes), [*first, len(category)])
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
        "default_left": default_left != 0,
        "categorical": categorical,
        "category_node": np.repeat(owner, sizes),
        "category": category.astype(np.float64),
        "values": values,
        # Vector leaves have none before 3.2.
        "cover": _float32(tree.get("sum_hessian", [np.nan] * n_nodes), "sum_hessian", n_nodes),
    }


def _base_margin(base_score: str, link: str, n_outputs: int, version: list[int]) -> np.ndarray:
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
            score = np.log(score)
        elif link == "expectiles":
            # Each further expectile is a softplus step above the one before.
            step = (np.diff(score) - 1e-6).clip(1e-6)
            score[1:] = step + np.log(-np.expm1(-step))
    return score.astype(np.float64)


def _rules(learner: Any, model: Any, source: SourceTrees, version: list[int]) -> InputRules:
    stored = [_labels(column) for column in model.get("cats", {}).get("enc", [])]
    labels = {j: column for j, column in enumerate(stored) if column}
    types = learner.get("feature_types", [])
    return InputRules(
        CONVENTIONS,
        n_features=source.n_features,
        names=tuple(learner.get("feature_names", [])) or None,
        categorical=tuple(j for j, kind in enumerate(types) if kind == "c"),
        labels=labels,
        unseen="error",
        doubtful=tuple(j for j, column in labels.items() if _may_be_cut(column, version)),
    )


def _may_be_cut(labels: tuple[Label, ...], version: list[int]) -> bool:
    """Before 3.4, offsets from pandas count characters, not bytes. Saving again mends nothing."""
    text = "".join(map(str, labels))
    return not text.isascii() and (version < [3, 4] or "\N{REPLACEMENT CHARACTER}" in text)


def _labels(column: Any) -> tuple[Label, ...]:
    values = integers(column["values"], "category labels")
    if "offsets" not in column:
        return tuple(values.astype(_UNSIGNED.get(column.get("type"), np.int64)).tolist())
    text = values.astype(np.uint8).tobytes()
    offsets = integers(column["offsets"], "category offsets").tolist()
    if offsets != sorted(offsets):
        raise ValueError("the model is inconsistent: its category offsets are out of order")
    # Damaged labels leave the trees sound, so they are refused only when a frame needs them.
    return tuple(text[start:end].decode(errors="replace") for start, end in pairwise(offsets))
