"""CatBoost's numeric splits, read from its binary model or its JSON export."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..ensemble import Ensemble, InputRules, Margin
from ..flatten import SourceTrees
from ..links import Link
from . import cbm, common
from .common import Options, integers, reals

_MAX_SYMMETRIC_DEPTH = 16
_REFUSAL = (
    "the model has categorical, text or embedding splits, which CatBoost makes on hashes and "
    "target statistics that a forest cannot hold. Turn those columns into numbers (one-hot or "
    "target encoding) and fit without cat_features, or use XGBoost, LightGBM or scikit-learn's "
    "histogram gradient boosting, whose categorical splits are supported"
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
_DIMENSION, _SPLITS, _SIZES, _STARTS, _CAT_FEATURES, _FLOAT_FEATURES = range(6)
_ONE_HOT, _CTR, _LEAF_VALUES, _, _STEPS, _NODE_VALUE, _TEXT_FEATURES, _ESTIMATED = range(6, 14)
_SCALE, _BIAS, _MULTI_BIAS, _, _EMBEDDING_FEATURES = range(14, 19)

_INFO = {"params", "class_params", "multiclass_params"}

# Per node: "left", "right", "split" (an index into the model's tests) and "leaf_number";
# and "values", a row per leaf number.
Tree = dict[str, np.ndarray]


class _Column(NamedTuple):
    position: int
    name: str
    borders: np.ndarray | None = None  # None unless the column is numeric
    nan_right: bool = False


def from_model(model: Any, options: Options) -> Ensemble:
    if not model.is_fitted():
        raise common.not_fitted(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.cbm")
        model.save_model(str(path))
        return from_binary(path.read_bytes(), options)


READERS = {"catboost.CatBoost": from_model}


def from_binary(data: bytes, options: Options) -> Ensemble:
    core = cbm.root(data)
    model = core.table(1)
    entries = {entry.text(0): entry for entry in core.tables(2)}
    info = {key: json.loads(entries[key].text(1) or "{}") for key in entries.keys() & _INFO}
    columns = [
        _Column(
            int(f.scalar(2, "<i4", -1)), f.text(4), f.vector(3, "<f4"), f.scalar(5, "i1", 0) == 2
        )
        for f in model.tables(_FLOAT_FEATURES)
    ] + [
        _Column(int(f.scalar(1, "<i4", -1)), f.text(2))
        for slot in (_CAT_FEATURES, _TEXT_FEATURES, _EMBEDDING_FEATURES)
        for f in model.tables(slot)
    ]
    n_outputs = common.output_count(int(model.scalar(_DIMENSION, "<i4", 0)))
    splits = integers(model.vector(_SPLITS, "<i4"), "tree splits")
    sizes = integers(model.vector(_SIZES, "<i4"), "tree sizes")
    first = common.starts(sizes)
    stated = [*model.vector(_STARTS, "<i4"), len(splits)]
    if (sizes < 0).any() or not np.array_equal(first, stated):
        raise ValueError("the model is inconsistent: its tree sizes do not match its splits")
    values = model.vector(_LEAF_VALUES, "<f8").reshape(-1, n_outputs)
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
        trees.append(tree | {"values": values[used : used + n_leaves]})
        used += n_leaves
    if options.n_rounds is None and used != len(values):
        raise ValueError("the model is inconsistent: its leaf values do not match its leaves")
    bias = model.vector(_MULTI_BIAS, "<f8")
    bias = bias if len(bias) else np.array([model.scalar(_BIAS, "<f8", 0.0)])
    derived = any(model.tables(slot) for slot in (_ONE_HOT, _CTR, _ESTIMATED))
    return _assemble(trees, columns, model.scalar(_SCALE, "<f8", 1.0), bias, derived, info, options)


def from_document(document: Any, options: Options) -> Ensemble:
    info = document["features_info"]
    columns = [
        _Column(
            f["flat_feature_index"],
            f.get("feature_id", ""),
            reals(f["borders"] or [], "borders"),
            {"AsIs": False, "AsFalse": False, "AsTrue": True}[f["nan_value_treatment"]],
        )
        for f in info.get("float_features", [])
    ] + [
        _Column(f["flat_feature_index"], f.get("feature_id", ""))
        for kind in ("categorical_features", "text_features", "embedding_features")
        for f in info.get(kind, [])
    ]
    tests = [
        (feature, border)
        for feature, column in enumerate(columns)
        if column.borders is not None
        for border in column.borders.tolist()
    ]
    index_of = {test: index for index, test in enumerate(tests)}

    def split_index(split: Any) -> int:
        if (kind := split["split_type"]) != "FloatFeature":
            raise ValueError(f"a split has the type {kind!r}: {_REFUSAL}")
        test = (split["float_feature_index"], split["border"])
        if test not in index_of:
            raise ValueError(f"a split's feature or border is out of range: {test}")
        return index_of[test]

    symmetric = "oblivious_trees" in document
    stored = document["oblivious_trees" if symmetric else "trees"] or []
    trees = []
    for entry in stored[: options.rounds(len(stored))]:
        if symmetric:
            splits = np.array([split_index(split) for split in entry["splits"] or []], dtype=int)
            tree = _symmetric(splits)
            values = reals(entry["leaf_values"], "leaf_values")
            if not len(values) or len(values) % (1 << len(splits)):
                raise ValueError("a tree is inconsistent: its leaf_values do not fit its depth")
            tree["values"] = values.reshape(1 << len(splits), -1)
        else:
            tree = _nested(entry, split_index)
        trees.append(tree)
    scale, bias = document.get("scale_and_bias", (1, 0))
    bias = reals(np.atleast_1d(bias or 0), "bias")
    return _assemble(
        trees, columns, float(scale), bias, False, document.get("model_info") or {}, options
    )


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
        "leaf_number": node - n_inner,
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
        "leaf_number": np.append(leaf_number, leaf_number[parent]),
    }


def _nested(root: Any, split_index: Any) -> Tree:
    """Leaves are numbered depth first, but a leaf comes before a sibling that is not a leaf."""
    nodes, pending = [root], [0]
    values: list[np.ndarray] = []
    found = {}
    while pending:
        at = pending.pop()
        node = nodes[at]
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
            values.append(reals(np.atleast_1d(node["value"]), "a leaf value"))
    table = np.array([found[at] for at in range(len(nodes))]).T
    tree = dict(zip(("left", "right", "split", "leaf_number"), table, strict=True))
    return tree | {"values": np.stack(values)}


def _link(info: dict[str, Any]) -> Link:
    loss = info.get("params", {}).get("loss_function", {}).get("type", "")
    return Link(_LINKS.get(loss, "unknown") if loss else "custom", objective=loss)


def _assemble(
    trees: list[Tree],
    columns: list[_Column],
    scale: float,
    bias: np.ndarray,
    has_derived_tests: bool,
    info: dict[str, Any],
    options: Options,
) -> Ensemble:
    """The model's tests are the borders of its numeric columns in order, then the derived ones."""
    for tree in trees:
        numbers = np.sort(tree["leaf_number"][tree["left"] == -1])
        if not np.array_equal(numbers, np.arange(len(tree["values"]))):
            raise ValueError("a tree is inconsistent: its leaf values do not match its leaves")
    if sorted(column.position for column in columns) != list(range(len(columns))):
        raise ValueError("a feature's position is out of range or repeated")
    nodes = common.joined(trees)
    borders = [np.zeros(0) if c.borders is None else c.borders for c in columns]
    owner = np.repeat(np.arange(len(columns)), [len(b) for b in borders])
    inner = nodes["left"] != -1
    split = nodes["split"][inner]
    if ((split < 0) | (split >= len(owner))).any():
        raise ValueError(_REFUSAL if has_derived_tests else "a split's feature is out of range")

    def per_node(values: np.ndarray) -> np.ndarray:
        spread = np.zeros(len(inner), values.dtype)
        spread[inner] = values[split]
        return spread

    with np.errstate(over="ignore", invalid="ignore"):
        threshold = np.concatenate(borders).astype(np.float32).astype(np.float64)
    source = SourceTrees(
        tree_start=nodes["tree_start"],
        left=nodes["left"],
        right=nodes["right"],
        feature=per_node(np.array([c.position for c in columns])[owner]),
        threshold=per_node(threshold),
        default_left=per_node(np.array([not c.nan_right for c in columns])[owner]),
        n_features=len(columns),
        inclusive=True,
        missing=options.missing,
    )
    forest, leaf_node = common.flatten_all(source)
    first_value = common.starts(len(tree["values"]) for tree in trees)[:-1]
    row = nodes["leaf_number"] + np.repeat(first_value, np.diff(source.tree_start))
    n_outputs = common.output_count(nodes["values"].shape[1])
    if len(bias) not in (1, n_outputs):
        raise ValueError(f"the bias has {len(bias)} values for {n_outputs} outputs")
    with np.errstate(all="ignore"):
        values = scale * nodes["values"][row[leaf_node]]
    names = tuple(c.name or str(c.position) for c in sorted(columns, key=lambda c: c.position))
    rules = InputRules(
        library="catboost",
        n_features=len(columns),
        names=None if names == tuple(map(str, range(len(names)))) else names,
        ignored=tuple(c.position for c in columns if c.borders is None),
    )
    margin = Margin(
        np.resize(bias, n_outputs), values, np.zeros(len(trees), dtype=int), link=_link(info)
    )
    return Ensemble(forest, rules, nodes["leaf_number"][leaf_node], margin, inclusive=True)
