"""A CatBoost model's columns, and the tests that its trees choose from, in either format."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import derived
from ..derived import KINDS, Derived, Part, Reads
from ..rules import Conventions, InputRules
from . import cbm
from .common import integers, reals

CONVENTIONS = Conventions(
    sums_repeats="always",
    gap_words=(
        *("", "-", "NA", "Na", "na", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A", "None", "none"),
        *("NULL", "Null", "null", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
    ),
)
MAX_COLUMNS = 1 << 20
TEXT = -1  # stands for the feature of a test on text or on an embedding
# Slots of the table of trees in a .cbm file.
_CAT_FEATURES, _FLOAT_FEATURES, _ONE_HOT, _CTR = range(4, 8)
_TEXT_FEATURES, _ESTIMATED, _EMBEDDING_FEATURES = 12, 13, 18
_BUCKET = np.dtype([("hash", "<u8"), ("row", "<u4")])
_MEAN = np.dtype([("sum", "<f4"), ("count", "<i4")])
_EMPTY_BUCKET = np.uint64(2**64 - 1)


class Tests(NamedTuple):
    """Each sends a row right where `x[feature] > border`."""

    feature: np.ndarray
    border: np.ndarray
    nan_right: np.ndarray


class Features:
    """Filled in the order in which a model numbers its tests: numbers, text, one-hot, statistics.

    A model refers to a column by its `index` among those of its type.
    """

    def __init__(self) -> None:
        self.width = 0
        self.names: dict[int, str] = {}  # by position in X
        self.numeric: dict[int, tuple[int, bool]] = {}  # the position, and whether NaN goes right
        self.categorical: dict[int, int] = {}
        self.borders: list[tuple[int, np.ndarray, bool]] = []
        self.tables: list[derived.Table] = []
        self.columns: list[derived.Column] = []

    def add(self, position: int, name: str) -> int:
        if not isinstance(position, int) or not 0 <= position < MAX_COLUMNS:
            raise ValueError(f"a feature's position is not an integer in [0, {MAX_COLUMNS:,})")
        if position in self.names:
            raise ValueError(f"two features have the position {position}")
        self.names[position] = name
        self.width = max(self.width, position + 1)
        return position

    def add_numeric(
        self, index: int, position: int, name: str, borders: np.ndarray, nan_right: bool
    ) -> None:
        self.numeric[index] = (self.add(position, name), nan_right)
        self.borders.append((position, borders, nan_right))

    def add_one_hot(self, index: int, labels: np.ndarray) -> None:
        (part,) = self.parts([index], [], [])
        for label in labels.tolist():
            self.tables.append(derived.one_hot(part.column, label))
            self.add_derived(derived.Column(len(self.tables) - 1), np.array([0.5]))

    def add_derived(self, column: derived.Column, borders: np.ndarray) -> None:
        self.borders.append((self.width + len(self.columns), borders, False))
        self.columns.append(column)

    def parts(
        self,
        labels: Iterable[int],
        splits: Iterable[tuple[int, float]],
        one_hot: Iterable[tuple[int, int]],
    ) -> tuple[Part, ...]:
        def split(index: int, border: float) -> Part:
            position, nan_right = self.numeric[index]
            reads = Reads.ABOVE_OR_MISSING if nan_right else Reads.ABOVE
            return Part(position, reads, _float32(reals([border], "a border")).item())

        try:
            return (
                *(Part(self.categorical[index], Reads.LABEL) for index in labels),
                *(split(*test) for test in splits),
                *(Part(self.categorical[i], Reads.LABEL_IS, int(label)) for i, label in one_hot),
            )
        except KeyError as error:
            raise ValueError(f"a categorical split's feature {error} is out of range") from None

    def tests(self) -> Tests:
        feature, borders, nan_right = zip((0, np.zeros(0), False), *self.borders, strict=True)
        sizes = list(map(len, borders))
        border = _float32(np.concatenate(borders))
        return Tests(np.repeat(feature, sizes), border, np.repeat(nan_right, sizes))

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


def from_binary(model: cbm.Table, after: Iterable[cbm.Table]) -> Features:
    """`after` has the tables of counts, which follow the trees in the file."""
    features = Features()
    numeric = [(f, f.vector(3, "<f4")) for f in model.tables(_FLOAT_FEATURES)]
    for f, borders in numeric:
        index, position, nan_right = f.integer(1, -1), f.integer(2, -1), f.scalar(5, "i1", 0) == 2
        features.add_numeric(index, position, f.text(4), borders, nan_right)
    for slot in (_CAT_FEATURES, _TEXT_FEATURES, _EMBEDDING_FEATURES):
        for f in model.tables(slot):
            position = features.add(f.integer(1, -1), f.text(2))
            if slot == _CAT_FEATURES:
                features.categorical[f.integer(0, -1)] = position
    features.borders += [(TEXT, f.vector(3, "<f4"), False) for f in model.tables(_ESTIMATED)]
    for f in model.tables(_ONE_HOT):
        features.add_one_hot(f.integer(0, -1), f.vector(1, "<i4"))
    if not (statistics := model.tables(_CTR)):
        return features

    def combination(table: cbm.Table) -> tuple[Part, ...]:
        vectors = table.vector(0, "<i4"), table.vector(1, "<i4,<f4"), table.vector(2, "<i4,<i4")
        return features.parts(*(vector.tolist() for vector in vectors))

    def identity(base: cbm.Table, parts: tuple[Part, ...]) -> Hashable:
        # A sum of models can hold several tables of one kind for one combination.
        return parts, base.scalar(1, "u1", 0), base.integer(2, 0)

    number = {}
    for stored in after:
        base = stored.table(0)
        parts, kind = combination(base.table(0)), KINDS[:-1][int(base.scalar(1, "u1", 0))]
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
        number[identity(base, parts)] = len(features.tables)
        rows = rows[buckets["row"]]
        features.tables.append(_table(kind, parts, buckets["hash"], rows, stored.integer(3, 0)))

    shared: dict[int, tuple[Part, ...]] = {}
    for f in statistics:
        ctr = f.table(0)
        base = ctr.table(0)
        if (at := base.table(0).start) not in shared:
            shared[at] = combination(base.table(0))
        if (table := number.get(identity(base, shared[at]))) is None:
            raise ValueError("the model is inconsistent: a statistic has no table of counts")
        formula = tuple(ctr.scalar(2 + k, "<f4", value) for k, value in enumerate((0, 1, 0, 1)))
        column = _column(features, table, ctr.integer(1, 0), formula)
        features.add_derived(column, f.vector(1, "<f4"))
    return features


def from_document(document: Any) -> Features:
    info, features = document["features_info"], Features()
    for f in info.get("float_features") or []:
        features.add_numeric(
            f["feature_index"],
            f["flat_feature_index"],
            f.get("feature_id", ""),
            reals(f["borders"] or [], "borders"),
            {"AsIs": False, "AsFalse": False, "AsTrue": True}[f["nan_value_treatment"]],
        )
    for kind in ("categorical_features", "text_features", "embedding_features"):
        for f in info.get(kind) or []:
            position = features.add(f["flat_feature_index"], f.get("feature_id", ""))
            if kind == "categorical_features":
                features.categorical[f["feature_index"]] = position
    for f in info.get("categorical_features") or []:
        features.add_one_hot(f["feature_index"], integers(f.get("values") or [], "one-hot values"))

    number: dict[str, int] = {}
    for f in info.get("ctrs") or []:
        if (name := f["identifier"]) not in number:
            number[name] = len(features.tables)
            features.tables.append(_listed_table(features, name, document["ctr_data"][name]))
        keys = ("prior_numerator", "prior_denomerator", "shift", "scale")
        formula = tuple(reals([f[key] for key in keys], "a statistic's prior").tolist())
        column = _column(features, number[name], int(f["target_border_idx"]), formula)
        features.add_derived(column, reals(f["borders"] or [], "borders"))
    return features


def _listed_table(features: Features, name: str, stored: Any) -> derived.Table:
    """A table in JSON. Its name is JSON too, and says what it counts."""
    described = json.loads(name)

    def elements(kind: str) -> list[Any]:
        return [e for e in described["identifier"] if e["combination_element"] == kind]

    parts = features.parts(
        [e["cat_feature_index"] for e in elements("cat_feature_value")],
        [(e["float_feature_index"], e["border"]) for e in elements("float_feature")],
        [(e["cat_feature_index"], e["value"]) for e in elements("cat_feature_exact_value")],
    )
    # Each key, as text, is followed by its counts.
    cells, stride = list(stored["hash_map"]), stored["hash_stride"]
    if stride < 2 or len(cells) % stride or described["type"] not in KINDS[:-1]:
        raise ValueError("the model is inconsistent: a statistic's table does not fit its type")
    hashes = np.array([int(key) for key in cells[::stride]], dtype=np.uint64)
    del cells[::stride]
    rows = reals(cells, "a statistic's counts").reshape(len(hashes), -1)
    kept, everything = hashes != _EMPTY_BUCKET, float(stored["counter_denominator"])
    return _table(described["type"], parts, hashes[kept], rows[kept], everything)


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


def _column(
    features: Features, table: int, slot: int, formula: tuple[float, ...]
) -> derived.Column:
    """Where a table has one count, CatBoost reads it whatever class is asked for."""
    has_choice = features.tables[table].counts.shape[1] > 2
    return derived.Column(table, slot if has_choice else 0, formula)


def _float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32).astype(np.float64)
