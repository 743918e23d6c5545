"""What a model knows of its columns, and how its library reads a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from .derived import Derived

Library = Literal["xgboost", "lightgbm", "lightgbm-sklearn", "catboost", "sklearn", "histogram"]
LIGHTGBM = ("lightgbm", "lightgbm-sklearn")
Label = str | int | float | bool | None


class LabelIndex(NamedTuple):
    """What reading a cell needs of a column's labels, in a time that does not grow with them."""

    code: dict[Label, int]
    all_text: bool
    all_ascii: bool
    # Whether a column of numbers would mean one thing as labels and another as codes.
    like_other_codes: bool

    @classmethod
    def of(cls, labels: Sequence[Label]) -> LabelIndex:
        all_text = all(isinstance(label, str | None) for label in labels)
        return cls(
            code={label: code for code, label in enumerate(labels)},
            all_text=all_text,
            all_ascii=all(str(label).isascii() for label in labels),
            like_other_codes=not all_text and list(labels) != list(range(len(labels))),
        )


@dataclass(frozen=True)
class InputRules:
    """What a model knows of its columns. Columns are given by position."""

    library: Library
    n_features: int
    names: tuple[str, ...] | None = None
    categorical: tuple[int, ...] = ()
    # The labels of each labelled column, in code order; None if the model stores none.
    labels: tuple[tuple[Label, ...], ...] | None = None
    # Whose labels those are. LightGBM does not say, so for it this is a guess, or empty.
    labelled: tuple[int, ...] = ()
    # Columns whose labels XGBoost may have stored damaged.
    doubtful: tuple[int, ...] = ()
    # CatBoost's text, categorical and dropped columns, which are NaN in the tensor.
    ignored: tuple[int, ...] = ()
    zero_missing: tuple[int, ...] = ()
    allows_nan: bool = True
    # The forest's `missing`, where reading X depends on it.
    missing: float | None = None
    # Whether CatBoost may have dropped unused columns from the end, which leaves no trace.
    open_ended: bool = False
    # Columns that follow X's own in the tensor.
    derived: Derived | None = None

    def __post_init__(self) -> None:
        if self.library not in get_args(Library):
            raise ValueError(f"unknown tree library {self.library!r}")
        if self.names is not None and (
            len(self.names) != self.n_features or not all(isinstance(n, str) for n in self.names)
        ):
            raise ValueError(f"the feature names do not name {self.n_features} features")
        columns = self.categorical + self.labelled + self.ignored + self.zero_missing
        if not all(isinstance(j, int) and 0 <= j < self.n_features for j in columns):
            raise ValueError(f"a feature is out of range: the model has {self.n_features}")
        read = [] if self.derived is None else self.derived.parts[:, 0].tolist()
        if not all(0 <= j < self.n_features for j in read):
            raise ValueError(f"a derived column reads past the model's {self.n_features} features")
        labels = self.labels or ()
        if self.labelled and len(self.labelled) != len(labels):
            raise ValueError("the category labels do not match the categorical features")
        if not all(isinstance(label, Label) for column in labels for label in column):
            raise ValueError("a category label is neither text nor a number")

    @property
    def width(self) -> int:
        """The number of columns in the tensor."""
        return self.n_features + len(self.derived or ())

    def tensor_names(self, names: Sequence[str]) -> list[str]:
        """The names of the tensor's columns, from those of X's."""
        return [*names, *(self.derived.names(names) if self.derived else ())]

    def labels_by_column(self) -> dict[int, tuple[Label, ...]]:
        return dict(zip(self.labelled, self.labels or (), strict=False))

    def indexed(self, labels: Sequence[Label]) -> LabelIndex:
        """The index of one column's labels. Those that the rules hold are indexed only once."""
        return self._indexes.get(id(labels)) or LabelIndex.of(labels)

    @cached_property
    def _indexes(self) -> dict[int, LabelIndex]:
        return {id(labels): LabelIndex.of(labels) for labels in self.labels or ()}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_json(self) -> dict[str, Any]:
        data = self.__getstate__()
        data["derived"] = self.derived and self.derived.to_json()
        # Left out where they say nothing, so that the result is what every release reads.
        unused = {"missing": None, "open_ended": False, "derived": None}
        return {key: v for key, v in data.items() if key not in unused or v is not unused[key]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> InputRules:
        values = {key: _as_tuples(value) for key, value in data.items()}
        if "derived" in data:
            values["derived"] = Derived.from_json(data["derived"])
        return cls(**values)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
