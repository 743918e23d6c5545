"""A CatBoost model's columns, and the tests that its trees choose from, in either format."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import derived
from ..derived import KINDS, Derived, Part, Reads
from ..rules import Conventions, InputRules
from ..trees import to_float32
from . import cbm
from .common import Options, integers, reals, unknown

CONVENTIONS = Conventions(
    sums_repeats="always",
    gap_words=(
        *("", "-", "NA", "Na", "na", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A", "None", "none"),
        *("NULL", "Null", "null", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
    ),
)
MAX_COLUMNS = 1 << 20
# A file says nothing of dropped columns, which cost memory. Past these, it needs a byte for each.
_FREE_COLUMNS = 1 << 14
_NAN_TREATMENTS = ("AsIs", "AsFalse", "AsTrue")
_FEATURE_KEYS = """feature_index flat_feature_index feature_id feature_name borders has_nans
    nan_value_treatment values string_values"""
_STATISTIC_KEYS = """identifier elements ctr_type target_border_idx prior_numerator
    prior_denomerator shift scale borders"""
_ELEMENT_KEYS = "combination_element cat_feature_index float_feature_index border value"
_ELEMENTS = ("cat_feature_value", "float_feature", "cat_feature_exact_value")
TEXT = -1  # stands for the feature of a test on text or on an embedding
# Slots of the table of trees in a .cbm file.
_CAT_FEATURES, _FLOAT_FEATURES, _ONE_HOT, _CTR = range(4, 8)
_TEXT_FEATURES, _ESTIMATED, _EMBEDDING_FEATURES = 12, 13, 18
_BUCKET = np.dtype([("hash", "<u8"), ("row", "<u4")])
_MEAN = np.dtype([("sum", "<f4"), ("count", "<i4")])
_EMPTY_BUCKET = np.uint64(2**64 - 1)


class Features:
    """Filled in the order in which a model numbers its tests: numbers, text, one-hot, statistics.

    A model refers to a column by its `index` among those of its type.
    """

    def __init__(self, options: Options) -> None:
        self.limit = min(max(options.file_size or MAX_COLUMNS, _FREE_COLUMNS), MAX_COLUMNS)
        self.width = 0
        self.names: dict[int, str] = {}  # by position in X
        self.numeric: dict[int, tuple[int, bool]] = {}  # the position, and whether NaN goes right
        self.categorical: dict[int, int] = {}
        self.borders: list[tuple[int, np.ndarray, bool]] = []
        self.tables: list[derived.Table] = []
        self.columns: list[derived.Column] = []

    def add(self, position: int, name: str) -> int:
        if not isinstance(position, int) or position < 0:
            raise ValueError(f"a feature's position is {position!r:.20}, not an integer from 0")
        if position >= self.limit:
            raise ValueError(
                f"a feature's position is {position}, and a model of this size may have "
                f"{self.limit:,} columns. If it dropped unused ones, save it with them"
            )
        if position in self.names:
            raise ValueError(f"two features have the position {position}")
        self.names[position] = name
        self.width = max(self.width, position + 1)
        return position

    def add_numeric(
        self, index: int, position: int, name: str, borders: np.ndarray, treatment: Any
    ) -> None:
        nan_right = _named(treatment, _NAN_TREATMENTS, "nan_value_treatment") == "AsTrue"
        self.numeric[index] = (self.add(position, name), nan_right)
        self.borders.append((position, borders, nan_right))

    def add_one_hot(self, index: int, labels: np.ndarray) -> None:
        (part,) = self.parts([index], [], [])
        for label in labels.tolist():
            self.tables.append(derived.one_hot(part.column, label))
            self.add_derived(len(self.tables) - 1, 0, (0, 1, 0, 1), np.array([0.5]))

    def add_derived(self, table: int, slot: int, formula: Any, borders: np.ndarray) -> None:
        self.borders.append((self.width + len(self.columns), borders, False))
        # Where a table has one count, CatBoost reads it whatever class is asked for.
        has_choice = self.tables[table].counts.shape[1] > 2
        self.columns.append(derived.Column(table, slot if has_choice else 0, formula))

    def parts(
        self,
        labels: Iterable[int],
        splits: Iterable[tuple[int, float]],
        one_hot: Iterable[tuple[int, int]],
    ) -> tuple[Part, ...]:
        def split(index: int, border: float) -> Part:
            position, nan_right = self.numeric[index]
            reads = Reads.ABOVE_OR_MISSING if nan_right else Reads.ABOVE
            return Part(position, reads, to_float32(reals([border], "a border")).item())

        try:
            return (
                *(Part(self.categorical[index], Reads.LABEL) for index in labels),
                *(split(*test) for test in splits),
                *(Part(self.categorical[i], Reads.LABEL_IS, int(label)) for i, label in one_hot),
            )
        except KeyError as error:
            raise ValueError(f"a categorical split's feature {error} is out of range") from None

    def tests(self, missing: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each test's feature, border and `default_left`, and then a blank test for the leaves."""
        columns, borders, nan_right = zip(*self.borders, (0, np.zeros(1), False), strict=True)
        sizes, border = list(map(len, borders)), to_float32(np.concatenate(borders))
        feature = np.repeat(columns, sizes)
        # A derived value that happens to equal `missing` must still go where its size sends it.
        above = to_float32(missing) > border
        return feature, border, ~np.where(feature < self.width, np.repeat(nan_right, sizes), above)

    def rules(self, missing: float) -> InputRules:
        columns = Derived.of(self.tables, self.columns) if self.columns else None
        numeric = {position for position, _ in self.numeric.values()}
        names = tuple(self.names.get(j, "") for j in range(self.width))
        return InputRules(
            CONVENTIONS,
            n_features=self.width,
            names=names if any(names) else None,
            ignored=tuple(j for j in range(self.width) if j not in numeric),
            missing=None if columns is None or np.isnan(missing) else missing,
            derived=columns,
        )


def _named(value: Any, names: tuple[str, ...], what: str) -> str:
    """A member of an enumeration, which JSON gives by its name and a .cbm file by its number."""
    if value not in names and value not in range(len(names)):
        raise unknown("a feature", what, value)
    return value if value in names else names[int(value)]


def from_binary(model: cbm.Table, after: Iterable[cbm.Table], options: Options) -> Features:
    """`after` has the tables of counts, which follow the trees in the file."""

    def each(slot: int, slots: int) -> list[cbm.Table]:
        return [table.known(slots, "a feature", options) for table in model.tables(slot)]

    features = Features(options)
    for f, borders in [(f, f.vector(3, "<f4")) for f in each(_FLOAT_FEATURES, 6)]:
        index, position = f.integer(1, -1), f.integer(2, -1)
        features.add_numeric(index, position, f.text(4), borders, f.scalar(5, "i1", 0))
    for f in each(_CAT_FEATURES, 4):
        features.categorical[f.integer(0, -1)] = features.add(f.integer(1, -1), f.text(2))
    for f in model.tables(_TEXT_FEATURES) + model.tables(_EMBEDDING_FEATURES):
        features.add(f.integer(1, -1), f.text(2))
    features.borders += [(TEXT, f.vector(3, "<f4"), False) for f in model.tables(_ESTIMATED)]
    for f in each(_ONE_HOT, 3):
        features.add_one_hot(f.integer(0, -1), f.vector(1, "<i4"))
    if not (statistics := each(_CTR, 2)):
        return features

    shared: dict[tuple[int, int], _Counted] = {}

    def counted(base: cbm.Table) -> _Counted:
        key = base.known(3, "a statistic", options).table(0).known(3, "a combination", options)
        kind, target = _named(base.scalar(1, "u1", 0), KINDS[:-1], "ctr_type"), base.integer(2, 0)
        if (at := (id(key.data), key.start)) not in shared:  # statistics may share one
            vectors = key.vector(0, "<i4"), key.vector(1, "<i4,<f4"), key.vector(2, "<i4,<i4")
            shared[at] = _Counted(kind, target, tuple(tuple(v.tolist()) for v in vectors))
        return shared[at]._replace(kind=kind, target=target)

    # Only those that a statistic reads are opened: the others may count a dropped column.
    stored = {counted(t.known(5, "a table of counts", options).table(0)): t for t in list(after)}
    number: dict[_Counted, int] = {}
    for f in statistics:
        ctr = f.table(0).known(6, "a statistic", options)
        if (what := counted(ctr.table(0))) not in stored:
            raise ValueError("the model is inconsistent: a statistic has no table of counts")
        if what not in number:
            number[what] = len(features.tables)
            features.tables.append(
                _packed_table(what.kind, features.parts(*what.key), stored[what])
            )
        formula = tuple(ctr.scalar(2 + k, "<f4", value) for k, value in enumerate((0, 1, 0, 1)))
        features.add_derived(number[what], ctr.integer(1, 0), formula, f.vector(1, "<f4"))
    return features


class _Counted(NamedTuple):
    kind: str
    target: int  # one of several, or of the parts of a sum of models
    key: tuple[tuple[Any, ...], ...]  # the arguments of `Features.parts`


def _packed_table(kind: str, parts: tuple[Part, ...], stored: cbm.Table) -> derived.Table:
    buckets = np.frombuffer(stored.vector(1, "u1"), _BUCKET)
    buckets = buckets[buckets["hash"] != _EMPTY_BUCKET]
    if "Mean" in kind:
        means = np.frombuffer(stored.vector(2, "u1"), _MEAN)
        rows = np.stack([means["sum"], means["count"]], axis=1)
    else:
        width = stored.integer(4, 0) if kind in ("Borders", "Buckets") else 1
        rows = np.frombuffer(stored.vector(2, "u1"), "<i4").reshape(-1, max(width, 1))
    if len(buckets) > len(rows):
        raise ValueError("the model is inconsistent: a statistic has more keys than counts")
    return _table(kind, parts, buckets["hash"], rows[buckets["row"]], stored.integer(3, 0))


def from_document(document: Any, several_targets: bool, options: Options) -> Features:
    info, features = document["features_info"], Features(options)
    parts = "float_features categorical_features ctrs cat_features_hash"
    options.check_keys(info, "features_info", parts)
    numeric, categorical = info.get("float_features") or [], info.get("categorical_features") or []
    options.check_keys(set().union(*numeric, *categorical), "a feature", _FEATURE_KEYS)
    for f in numeric:
        index, position, name = f["feature_index"], f["flat_feature_index"], f.get("feature_id", "")
        borders = reals(f["borders"] or [], "borders")
        features.add_numeric(index, position, name, borders, f["nan_value_treatment"])
    for f in categorical:
        position = features.add(f["flat_feature_index"], f.get("feature_id", ""))
        features.categorical[f["feature_index"]] = position
    for f in categorical:
        features.add_one_hot(f["feature_index"], integers(f.get("values") or [], "one-hot values"))

    number: dict[str, int] = {}
    listed = set()
    for f in info.get("ctrs") or []:
        options.check_keys(f, "a statistic", _STATISTIC_KEYS)
        options.check_keys(set().union(*f.get("elements", ())), "a combination", _ELEMENT_KEYS)
        keys = ("prior_numerator", "prior_denomerator", "shift", "scale")
        formula = tuple(reals([f[key] for key in keys], "a statistic's prior").tolist())
        name, slot = f["identifier"], int(f["target_border_idx"])
        if (name, slot, formula) in listed or (several_targets and name in number):
            raise ValueError(
                "CatBoost's JSON keeps one table of counts for a categorical column, where a model "
                "of several targets, or a sum of models, may have more. Save the model as .cbm"
            )
        listed.add((name, slot, formula))
        if name not in number:
            number[name] = len(features.tables)
            features.tables.append(
                _listed_table(features, name, document["ctr_data"][name], options)
            )
        features.add_derived(number[name], slot, formula, reals(f["borders"] or [], "borders"))
    return features


def _listed_table(features: Features, name: str, stored: Any, options: Options) -> derived.Table:
    """A table in JSON. Its name is JSON too, and says what it counts."""
    described = json.loads(name)
    options.check_keys(described, "a statistic's identifier", "identifier type")
    options.check_keys(stored, "a table of counts", "hash_map hash_stride counter_denominator")
    elements: dict[str, list[Any]] = {kind: [] for kind in _ELEMENTS}
    for e in described["identifier"]:
        options.check_keys(e, "a combination", _ELEMENT_KEYS)
        elements[_named(e["combination_element"], _ELEMENTS, "combination_element")].append(e)
    labels, splits, one_hot = elements.values()
    parts = features.parts(
        [e["cat_feature_index"] for e in labels],
        [(e["float_feature_index"], e["border"]) for e in splits],
        [(e["cat_feature_index"], e["value"]) for e in one_hot],
    )
    # Each key, as text, is followed by its counts.
    cells, stride = list(stored["hash_map"]), stored["hash_stride"]
    if stride < 2 or len(cells) % stride:
        raise ValueError("the model is inconsistent: a statistic's table does not fit its stride")
    hashes = np.array([int(key) for key in cells[::stride]], dtype=np.uint64)
    del cells[::stride]
    rows = reals(cells, "a statistic's counts").reshape(len(hashes), -1)
    kept, everything = hashes != _EMPTY_BUCKET, float(stored["counter_denominator"])
    kind = _named(described["type"], KINDS[:-1], "ctr_type")
    return _table(kind, parts, hashes[kept], rows[kept], everything)


def _table(
    kind: str, parts: tuple[Part, ...], hashes: np.ndarray, rows: np.ndarray, everything: float
) -> derived.Table:
    """`rows` has, for each key, a count by class, a sum and a count, or a count of `everything`."""
    if not len(rows):
        raise ValueError("the model is inconsistent: a statistic's table is empty")
    rows = np.vstack([rows, np.zeros(rows.shape[1])])
    if kind == "Borders":  # the rows of all classes, then of those above each border
        counts = rows[:, ::-1].cumsum(axis=1)[:, ::-1]
    elif kind == "Buckets":
        counts = np.column_stack([rows.sum(axis=1), rows])
    elif "Mean" in kind:
        counts = rows[:, ::-1]
    else:
        counts = np.column_stack([np.full(len(rows), everything), rows])
    return derived.Table(kind, parts, hashes, counts)
