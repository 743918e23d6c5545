"""CatBoost's trees, read from its binary model or its JSON export."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..ensemble import Ensemble, Margin
from ..links import Link
from ..plan import starts
from . import catboost_features, cbm, common
from .catboost_features import TEXT, Features
from .common import DOCUMENTS, FILES, MODELS, Nodes, Options, integers, reads, reals
from .probing import Reference, own_prediction

_MAX_SYMMETRIC_DEPTH = 16
_MAX_PADDING = 1 << 22
_REFUSAL = (
    "the model has text or embedding splits, which need CatBoost's own dictionaries and models. "
    "Turn those columns into numbers or labels, and fit without text_features and "
    "embedding_features"
)
_LINKS = common.by_member(
    logit="Logloss CrossEntropy Focal MultiLogloss MultiCrossEntropy MultiClassOneVsAll",
    softmax="MultiClass",
    log="Poisson Tweedie",
    mean_and_variance="RMSEWithUncertainty",
    identity="""RMSE MAE MAPE Quantile MultiQuantile Expectile LogLinQuantile Lq Huber LogCosh RMSPE
        MultiRMSE MultiRMSEWithMissingValues Cox SurvivalAft PairLogit PairLogitPairwise YetiRank
        YetiRankPairwise LambdaMart StochasticFilter StochasticRank QueryRMSE QuerySoftMax
        QueryCrossEntropy GroupQuantile""",
    custom="""PythonUserDefinedPerObject PythonUserDefinedMultiTarget UserPerObjMetric
        UserQuerywiseMetric""",
)
# Slots of the table of trees in a .cbm file.
_DIMENSION, _SPLITS, _SIZES, _STARTS = range(4)
_LEAF_VALUES, _LEAF_WEIGHTS, _STEPS, _NODE_VALUE = range(8, 12)
_SCALE, _BIAS, _MULTI_BIAS = range(14, 17)
_INFO = {"params", "loss_function", "class_params", "multiclass_params"}
_SPLIT_KEYS = """split_type split_index border float_feature_index cat_feature_index value
    ctr_target_border_idx"""

# Per node: "left", "right", "split" (an index into the model's tests) and a leaf's "number";
# and per leaf number, a row of "values" and the "cover", which is NaN where none is stored.
Tree = dict[str, np.ndarray]


@reads(MODELS, "catboost.CatBoost")
def from_model(model: Any, options: Options) -> tuple[Ensemble, Reference]:
    from catboost import CatBoost, CatBoostClassifier, CatBoostRegressor

    if not model.is_fitted():
        raise common.not_fitted(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.cbm")
        model.save_model(str(path))
        ensemble = from_binary(path.read_bytes(), options)

    def leaves(rows: np.ndarray) -> np.ndarray:
        return CatBoost.calc_leaf_indexes(model, rows, thread_count=1)

    if not isinstance(model, CatBoostClassifier | CatBoostRegressor):  # it applies no link
        return ensemble, Reference(leaves, margin=model.predict)
    return ensemble, Reference(
        leaves,
        margin=lambda rows: CatBoost.predict(model, rows, "RawFormulaVal", thread_count=1),
        prediction=own_prediction(model),
    )


@reads(FILES, cbm.MAGIC)
def from_binary(data: bytes, options: Options) -> Ensemble:
    core = cbm.root(data).known(4, "the model", options)
    if options.file_size and (version := core.text(0)) != "FlabuffersModel_v1":
        raise common.unknown("the model", "format version", version)
    model = core.table(1).known(19, "the table of trees", options)
    info = {key: entry.text(1) for entry in core.tables(2) if (key := entry.text(0)) in _INFO}
    features = catboost_features.from_binary(model, cbm.counts(data), options)
    n_outputs = common.output_count(model.integer(_DIMENSION, 0))
    splits = integers(model.vector(_SPLITS, "<i4"), "tree splits")
    sizes = integers(model.vector(_SIZES, "<i4"), "tree sizes")
    first = starts(sizes)
    stated = [*model.vector(_STARTS, "<i4"), len(splits)]
    if (sizes < 0).any() or not np.array_equal(first, stated):
        raise ValueError("the model is inconsistent: its tree sizes do not match its splits")
    values = model.vector(_LEAF_VALUES, "<f8").reshape(-1, n_outputs)
    cover = _cover(model.vector(_LEAF_WEIGHTS, "<f8"), len(values))
    steps = model.vector(_STEPS, "<u4")
    node_value = integers(model.vector(_NODE_VALUE, "<u4"), "leaf indexes", len(steps))

    # Before any tree is expanded, since a few bytes can describe a huge one.
    if not len(steps) and (2.0 ** sizes.clip(max=64)).sum() != len(values):
        raise ValueError("the model is inconsistent: its leaf values do not match its depths")

    trees, used = [], 0
    for index in range(options.rounds(len(sizes))):
        own = slice(first[index], first[index + 1])
        if len(steps):
            tree = _stepped(splits[own], steps[own], node_value[own] // n_outputs - used)
        else:
            tree = _symmetric(splits[own])
        n_leaves = int((tree["left"] == -1).sum())
        leaves = slice(used, used + n_leaves)
        trees.append(tree | {"values": values[leaves], "cover": cover[leaves]})
        used += n_leaves
    if options.n_rounds is None and used != len(values):
        raise ValueError("the model is inconsistent: its leaf values do not match its leaves")
    bias = model.vector(_MULTI_BIAS, "<f8")
    bias = bias if len(bias) else np.array([model.scalar(_BIAS, "<f8", 0.0)])
    return _assemble(trees, features, model.scalar(_SCALE, "<f8", 1.0), bias, info, options)


@reads(DOCUMENTS, "features_info")
def from_document(document: Any, options: Options) -> Ensemble:
    parts = "model_info features_info ctr_data oblivious_trees trees scale_and_bias"
    options.check_keys(document, "the model", parts)
    info = document.get("model_info") or {}
    features = catboost_features.from_document(document, _has_several_targets(info), options)
    numeric = [
        (f["feature_index"], border)
        for f in document["features_info"].get("float_features") or []
        for border in f["borders"] or []
    ]
    index_of = {test: index for index, test in enumerate(numeric)}

    def split_index(split: Any) -> int:
        options.check_keys(split, "a split", _SPLIT_KEYS)
        if split["split_type"] in ("OneHotFeature", "OnlineCtr"):
            return int(split["split_index"])
        if (kind := split["split_type"]) != "FloatFeature":
            raise common.unknown("a split", "type", kind)
        test = (split["float_feature_index"], split["border"])
        if test not in index_of:
            raise ValueError(f"a split's feature or border is out of range: {test}")
        return index_of[test]

    symmetric = "oblivious_trees" in document
    stored = document["oblivious_trees" if symmetric else "trees"] or []
    trees = []
    for entry in stored[: options.rounds(len(stored))]:
        if symmetric:
            options.check_keys(entry, "a tree", "splits leaf_values leaf_weights")
            splits = np.array([split_index(split) for split in entry["splits"] or []], dtype=int)
            tree = _symmetric(splits)
            values = reals(entry["leaf_values"], "leaf_values")
            if not len(values) or len(values) % (1 << len(splits)):
                raise ValueError("a tree is inconsistent: its leaf_values do not fit its depth")
            tree["values"] = values.reshape(1 << len(splits), -1)
            tree["cover"] = _cover(entry.get("leaf_weights") or [], 1 << len(splits))
        else:
            tree = _nested(entry, split_index, options)
        trees.append(tree)
    scale, bias = document.get("scale_and_bias", (1, 0))
    return _assemble(trees, features, float(scale), _one_or_more(bias or 0, "bias"), info, options)


def _cover(weights: Any, n_leaves: int) -> np.ndarray:
    return reals(weights, "leaf_weights", n_leaves) if len(weights) else np.full(n_leaves, np.nan)


def _one_or_more(value: Any, name: str) -> np.ndarray:
    return reals(value if isinstance(value, list) else [value], name)


def _symmetric(splits: np.ndarray) -> Tree:
    """The full tree in heap order. With the last split at the root, leaves come out in order."""
    depth = len(splits)
    if depth > _MAX_SYMMETRIC_DEPTH:
        raise ValueError(f"a symmetric tree has depth {depth}, beyond CatBoost's own limit")
    n_inner = (1 << depth) - 1
    node = np.arange(2 * n_inner + 1)
    by_level = np.repeat(splits[::-1], 1 << np.arange(depth))
    return {
        "left": np.where(node < n_inner, 2 * node + 1, -1),
        "right": np.where(node < n_inner, 2 * node + 2, -1),
        "split": np.append(by_level, np.zeros(n_inner + 1, dtype=int)),
        "number": node - n_inner,
    }


def _stepped(splits: np.ndarray, steps: np.ndarray, leaf_number: np.ndarray) -> Tree:
    """A node holds the distance to each child. Where that is 0, its own value is the leaf."""
    if len(steps) != len(splits):
        raise ValueError("the model is inconsistent: its nodes do not match its splits")
    node = np.arange(len(steps))
    step = np.stack([steps & 0xFFFF, steps >> 16]).astype(np.int64)
    child = np.where(steps == 0, -1, node + step)
    if (child >= len(steps)).any():
        raise ValueError(f"a child is out of range in a tree of {len(steps)} nodes")
    side, parent = np.nonzero((step == 0) & (steps != 0))
    child[side, parent] = len(steps) + np.arange(len(parent))
    added = np.full(len(parent), -1)
    return {
        "left": np.append(child[0], added),
        "right": np.append(child[1], added),
        "split": np.append(splits, added),
        "number": np.append(leaf_number, leaf_number[parent]),
    }


def _nested(root: Any, split_index: Any, options: Options) -> Tree:
    """Leaves are numbered depth first, but a leaf comes before a sibling that is not a leaf."""
    nodes, pending = [root], [0]
    values: list[np.ndarray] = []
    found, weights = {}, []
    while pending:
        at = pending.pop()
        node = nodes[at]
        options.check_keys(node, "a node", "split left right value weight")
        if "split" in node:
            left, right = len(nodes), len(nodes) + 1
            nodes += [node["left"], node["right"]]
            found[at] = (left, right, split_index(node["split"]), -1)
            right_first = "split" in node["left"] and "split" not in node["right"]
            pending += [left, right] if right_first else [right, left]
        elif "left" in node or "right" in node:
            raise KeyError("split")
        else:
            found[at] = (-1, -1, 0, len(values))
            values.append(_one_or_more(node["value"], "a leaf value"))
            weights.append(node.get("weight", np.nan))
    table = np.array([found[at] for at in range(len(nodes))]).T
    tree = dict(zip(("left", "right", "split", "number"), table, strict=True))
    return tree | {"values": np.stack(values), "cover": reals(weights, "the leaves' weights")}


def _assemble(
    trees: list[Tree],
    features: Features,
    scale: float,
    bias: np.ndarray,
    info: dict[str, Any],
    options: Options,
) -> Ensemble:
    feature, border, default_left = features.tests(options.missing)

    def by_node(tree: Tree) -> Nodes:
        is_leaf = tree["left"] == -1
        split, number = np.where(is_leaf, -1, tree["split"]), tree["number"] * is_leaf
        if not np.array_equal(np.sort(number[is_leaf]), np.arange(len(tree["values"]))):
            raise ValueError("a tree is inconsistent: its leaf values do not match its leaves")
        if (((split < 0) | (split >= len(feature) - 1)) & ~is_leaf).any():
            raise ValueError("a split's feature is out of range")
        if TEXT in feature[split]:
            raise ValueError(_REFUSAL)
        return {
            "left": tree["left"],
            "right": tree["right"],
            "feature": feature[split],
            "threshold": border[split],
            "default_left": default_left[split],
            "values": scale * tree["values"][number],
            "cover": tree["cover"][number],
            "number": number,
        }

    with np.errstate(all="ignore"):
        nodes, rules = list(map(by_node, trees)), features.rules(options.missing)
    n_outputs = common.output_count(trees[0]["values"].shape[1])
    if len(bias) not in (1, n_outputs):
        raise ValueError(f"the bias has {len(bias)} values for {n_outputs} outputs")
    classes = _entry(info, "class_params") or _entry(info, "multiclass_params")
    known = "class_label_type class_names class_to_label classes_count"
    options.check_keys(classes, "class_params", known)
    margin = {"base": np.resize(bias, n_outputs), "link": _link(info)}
    found = common.assembled(nodes, rules, margin, inclusive=True, missing=options.missing)
    margins = _all_classes(found.require_margin(), classes)
    return replace(found, margin=margins, classes=_classes(classes))


def _entry(info: dict[str, Any], key: str) -> Any:
    value = info.get(key) or {}
    return json.loads(value) if isinstance(value, str) else value


def _link(info: dict[str, Any]) -> Link:
    """A sum of models has a `loss_function` and no `params`."""
    stated = _entry(info, "loss_function") or _entry(info, "params").get("loss_function", {})
    loss = stated.partition(":")[0] if isinstance(stated, str) else stated.get("type", "")
    return Link(_LINKS.get(loss, "unknown") if loss else "custom", objective=loss)


def _has_several_targets(info: dict[str, Any]) -> bool:
    """Whether statistics of one kind may count different targets, or one target cut two ways."""
    settings = _entry(info, "params").get("cat_feature_params", {})
    lists = [settings.get("simple_ctrs", []), settings.get("combinations_ctrs", [])]
    lists += settings.get("per_feature_ctrs", {}).values()
    return (
        "summand_scale_and_biases" in info
        or _link(info).objective.startswith(("MultiRMSE", "MultiLogloss", "MultiCrossEntropy"))
        or any(len({entry["ctr_type"] for entry in own}) < len(own) for own in lists)
    )


def _classes(stated: Any) -> np.ndarray | None:
    """The classes' names, or else as many numbers as are declared, or else those that rows had."""
    if names := stated.get("class_names"):
        return common.class_array(names)
    if count := int(stated.get("classes_count", 0)):
        return np.arange(common.output_count(count))
    found = reals(stated.get("class_to_label") or [], "class_to_label")
    return found.astype(np.int64) if len(found) else None


def _all_classes(margin: Margin, classes: Any) -> Margin | str:
    """A declared class that no row had is not in the trees. CatBoost gives it a margin of -inf."""
    n_leaves, n_stored = margin.leaf_values.shape
    declared = max(int(classes.get("classes_count", 0)), len(classes.get("class_names") or []))
    place = reals(classes.get("class_to_label") or [], "class_to_label")
    if n_stored == 1 or declared <= n_stored or len(place) != n_stored:
        return margin
    if declared * n_leaves > 16 * margin.leaf_values.size + _MAX_PADDING:
        return f"the model declares {declared} classes, and its rows had only {n_stored}"
    if np.isin(np.arange(declared), place).sum() != n_stored:
        raise ValueError("the model is inconsistent: its classes do not match its outputs")
    base, values = np.full(declared, -np.inf), np.zeros((n_leaves, declared))
    base[place.astype(int)], values[:, place.astype(int)] = margin.base, margin.leaf_values
    return replace(margin, base=base, leaf_values=values)
