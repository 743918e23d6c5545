"""LightGBM, read from its text model: the JSON dump misstates infinite thresholds."""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from ..ensemble import Ensemble
from ..links import Link
from ..reading.labels import may_be_codes
from ..rules import Conventions, InputRules, Labels
from ..trees import ZERO_BAND
from . import common
from .common import FILES, MODELS, Nodes, Options, reads
from .probing import Reference, own_prediction

CONVENTIONS = Conventions(keeps_float64=True, underscores=True, zeroes_dense_only=True)
WRAPPER_CONVENTIONS = CONVENTIONS._replace(widens="O")
_MISSING_NONE, _MISSING_ZERO, _MISSING_NAN = range(3)
_LABELS = "pandas_categorical:"
_EARLIER_CATEGORIES = 256  # a model that was trained on describes only its last table
_LINKS = common.by_member(
    logit="binary multiclassova cross_entropy xentropy",
    softmax="multiclass",
    softplus="cross_entropy_lambda xentlambda",
    log="poisson gamma tweedie",
    identity="""regression regression_l2 regression_l1 huber fair quantile mape lambdarank
        rank_xendcg""",
    custom="custom",
)
_HEADER_KEYS = """tree version num_class num_tree_per_iteration label_index max_feature_idx
    objective average_output feature_names monotone_constraints feature_infos tree_sizes
    boost_from_average"""
_TREE_KEYS = """num_leaves num_cat split_feature split_gain threshold decision_type left_child
    right_child leaf_value leaf_weight leaf_count internal_value internal_weight internal_count
    cat_boundaries cat_threshold is_linear leaf_const num_features leaf_features leaf_coeff
    shrinkage"""


@reads(MODELS, "lightgbm.LGBMModel")
def from_wrapper(model: Any, options: Options) -> tuple[Ensemble, Reference]:
    if not model.__sklearn_is_fitted__():
        raise common.not_fitted(model)
    ensemble, reference = from_booster(model.booster_, options)
    rules, margin = replace(ensemble.rules, conventions=WRAPPER_CONVENTIONS), ensemble.margin
    # Few probe rows would be sure enough of their class to show this.
    if str(model.get_params().get("pred_early_stop")).lower() in ("true", "+"):
        margin = "pred_early_stop leaves trees out for some rows. To add all, import its booster_"
    ensemble = replace(
        ensemble, rules=rules, margin=margin, classes=getattr(model, "classes_", None)
    )
    return ensemble, reference._replace(prediction=own_prediction(model))


@reads(MODELS, "lightgbm.Booster")
def from_booster(booster: Any, options: Options) -> tuple[Ensemble, Reference]:
    import lightgbm

    text = booster.model_to_string(num_iteration=None if options.n_rounds is None else -1)
    return from_text(text, options), Reference(
        leaves=lambda rows: lightgbm.Booster.predict(booster, rows, pred_leaf=True),
        margin=lambda rows: lightgbm.Booster.predict(booster, rows, raw_score=True),
        prediction=booster.predict,
    )


@reads(FILES, rb"(\xef\xbb\xbf)?\s*tree\s")
def from_file(data: bytes, options: Options) -> Ensemble:
    return from_text(data.decode("utf-8-sig"), options)


def from_text(text: str, options: Options) -> Ensemble:
    body, lists = _sections(text)
    header, *blocks = map(_fields, re.split(r"\nTree=\d+\s", body))
    options.check_keys(header, "the header", _HEADER_KEYS)
    options.check_keys(set().union(*blocks), "a tree", _TREE_KEYS)
    if options.file_size and header.get("version", "v2") not in ("v2", "v3", "v4"):
        raise common.unknown("the header", "version", header["version"])
    n_outputs = common.output_count(
        int(header.get("num_tree_per_iteration") or header["num_class"])
    )
    stated = len(header["tree_sizes"].split()) if "tree_sizes" in header else len(blocks)
    if len(blocks) != stated or len(blocks) % n_outputs:
        raise ValueError(f"the model is inconsistent: its header does not fit {len(blocks)} trees")
    blocks = blocks[: options.rounds(len(blocks) // n_outputs) * n_outputs]

    # A numeric feature is described by its range, "[low:high]"; a categorical one by its codes.
    infos = header["feature_infos"].split(" ")
    most_listed = max(info.count(":") for info in infos) + _EARLIER_CATEGORIES
    trees = [_read_tree(block, most_listed) for block in blocks]
    link = _link(header, len(blocks) // n_outputs)
    margin: dict[str, Any] | str = {"base": np.zeros(n_outputs), "link": link}
    if any(block.get("is_linear", "0") != "0" for block in blocks):
        margin = "the model has linear leaves (linear_tree=True), whose values depend on the row"

    names = tuple(header["feature_names"].split(" "))
    if len(names) != int(header["max_feature_idx"]) + 1:
        raise ValueError("the model is inconsistent: feature_names does not fit max_feature_idx")
    categorical = tuple(j for j, info in enumerate(infos) if not info.startswith(("[", "none")))
    settled = len(lists) == len(categorical) and all(
        _is_of(labels, infos[j], infos) for j, labels in zip(categorical, lists, strict=True)
    )
    zero_missing = np.unique(np.concatenate([t["feature"][t["zero_missing"]] for t in trees]))
    rules = InputRules(
        CONVENTIONS,
        n_features=len(names),
        names=None if names == tuple(f"Column_{j}" for j in range(len(names))) else names,
        categorical=categorical,
        labels=dict(zip(categorical, lists, strict=True)) if settled else {},
        lists=lists,
        zero_missing=tuple(zero_missing.tolist()),
    )
    return common.assembled(
        trees, rules, margin, inclusive=True, missing=options.missing, category_rule="trunc"
    )


def _sections(text: str) -> tuple[str, tuple[Labels, ...]]:
    """The header with the trees, and the lists of labels on the last line."""
    # Before 2.2 nothing marks the end of the trees, and no parameters follow.
    body, *footer = re.split(r"\n(?=end of trees|feature importances:)", text, maxsplit=1)
    if not footer:
        raise ValueError("it is truncated or damaged: no line reads 'end of trees'")
    _, has_parameters, line = footer[0].partition("\nend of parameters")
    if not has_parameters:
        before, has_labels, after = footer[0].partition("\n" + _LABELS)
        if not has_labels and ("\nparameters:" in before or not before.endswith("\n")):
            raise ValueError("it is truncated: 'end of parameters' is missing")
        line = has_labels + after
    if not (line := line.strip() or f"{_LABELS}null").startswith(_LABELS):
        raise ValueError(f"it is truncated or damaged: its last line is not {_LABELS}")
    return body, tuple(map(tuple, json.loads(line.removeprefix(_LABELS)) or ()))


def _link(header: dict[str, str], n_rounds: int) -> Link:
    """From a line such as `objective=binary sigmoid:1`, which a custom objective lacks."""
    objective, *words = header.get("objective", "").split() or ["custom"]
    settings = dict(word.partition(":")[::2] for word in words)
    if settings.keys() - {"sigmoid", "num_class", "sqrt"}:
        return Link("unknown", objective=header["objective"])
    name = _LINKS.get(objective, "unknown")
    # A random forest's raw score is the sum of its trees, and its prediction comes from the mean.
    scale = float(settings.get("sigmoid", 1)) / (n_rounds if "average_output" in header else 1)
    return Link("sqrt" if name == "identity" and "sqrt" in settings else name, scale, objective)


def _fields(block: str) -> dict[str, str]:
    pairs = (line.strip(" \r").partition("=") for line in block.split("\n"))
    return {key.lstrip(): value for key, _, value in pairs if key.strip()}


def _numbers(block: dict[str, str], key: str, dtype: type, length: int) -> np.ndarray:
    words = block[key].split() if length else []
    if len(words) != length:
        raise ValueError(f"{key} has length {len(words)}, where {length} is expected")
    try:
        return np.array(words, dtype=dtype)
    except ValueError as error:
        raise ValueError(f"{key} is damaged: {error}") from None


def _read_tree(block: dict[str, str], most_listed: int) -> Nodes:
    """Inner nodes keep their numbers, and the leaves follow them."""
    n_leaves = int(block["num_leaves"])
    n_inner = n_leaves - 1
    values = _numbers(block, "leaf_value", np.float64, n_leaves)
    # A tree of one leaf may have no count, and needs none.
    cover = _numbers(block, "leaf_count", np.float64, n_leaves) if n_inner else np.ones(1)
    threshold = _numbers(block, "threshold", np.float64, n_inner)
    feature, kind, left, right = (
        _numbers(block, key, np.int64, n_inner)
        for key in ("split_feature", "decision_type", "left_child", "right_child")
    )
    if any(((child >= n_inner) | (child < -n_leaves)).any() for child in (left, right)):
        raise ValueError(f"a child is out of range in a tree of {n_leaves} leaves")
    common.check_values(kind, "decision_type", (_MISSING_NAN + 1) << 2)
    categorical, missing_type = kind & 1 == 1, kind >> 2
    category_node, category = _category_sets(
        block, np.flatnonzero(categorical), threshold, most_listed
    )

    # Without a missing type NaN is read as 0, whatever the stored default direction.
    default_left = np.where(missing_type == _MISSING_NONE, threshold >= 0, kind & 2 == 2)
    # Input in the band around zero is read as 0, so a threshold inside it moves to its edge.
    edge = np.where(threshold >= 0, ZERO_BAND, np.nextafter(-ZERO_BAND, -1))
    inner = {
        "left": np.where(left < 0, n_inner + ~left, left),
        "right": np.where(right < 0, n_inner + ~right, right),
        "feature": feature,
        "threshold": np.where(abs(threshold) <= ZERO_BAND, edge, threshold),
        "default_left": default_left & ~categorical,
        "zero_missing": (missing_type == _MISSING_ZERO) & ~categorical,
        "categorical": categorical,
    }
    tree = {key: np.append(a, np.zeros(n_leaves, a.dtype)) for key, a in inner.items()}
    tree["left"][n_inner:] = tree["right"][n_inner:] = -1
    return tree | {
        "category_node": category_node,
        "category": category,
        "values": np.append(np.zeros(n_inner), values)[:, None],
        "cover": np.append(np.zeros(n_inner), cover),
        "number": np.arange(-n_inner, n_leaves),
    }


def _category_sets(
    block: dict[str, str], nodes: np.ndarray, threshold: np.ndarray, most_listed: int
) -> tuple[np.ndarray, np.ndarray]:
    """A categorical split's threshold is the index of its bit set."""
    in_turn = np.array_equal(np.sort(threshold[nodes]), np.arange(len(nodes)))
    if not in_turn or int(block["num_cat"]) != len(nodes):
        raise ValueError("a tree is inconsistent: its category sets do not match its splits")
    if not len(nodes):
        return nodes, np.zeros(0)
    bounds = _numbers(block, "cat_boundaries", np.int64, len(nodes) + 1)
    if bounds[0] != 0 or (np.diff(bounds) < 0).any():
        raise ValueError("a tree is inconsistent: its cat_boundaries are out of order")
    words = _numbers(block, "cat_threshold", np.uint32, bounds[-1]).astype("<u4")
    bits = np.unpackbits(words.view(np.uint8), bitorder="little")
    if np.count_nonzero(bits) > most_listed * len(nodes):  # each bit would cost many bytes
        raise ValueError("a tree is inconsistent: it lists more categories than its features have")
    bit = np.flatnonzero(bits)
    which = np.searchsorted(bounds, bit // 32, side="right") - 1
    node_of_set = nodes[np.argsort(threshold[nodes])]
    return node_of_set[which], (bit - 32 * bounds[which]).astype(np.float64)


def _is_of(labels: Labels, info: str, infos: list[str]) -> bool:
    """Whether a list of labels can be that of the categorical feature with this `info`.

    Counts can agree by chance: an ordered category has a list and is split as a number, and a
    column of integers can be split as a category and have none. Text in a wrong column shows as
    soon as rows arrive, but numbers would not, so they must have no other column that fits as well.
    """
    last, top = len(labels) - 1, max(map(int, info.split(":")))
    ranges = (re.fullmatch(r"\[(\d{1,9}):(\d{1,9})\]", other) for other in infos)
    spans = [int(r[2]) - int(r[1]) + 1 for r in ranges if r and int(r[2]) <= last]
    alone = max(spans, default=0) <= top
    return top <= last and (alone or may_be_codes(labels))
