"""What a model knows of its columns, and how its library reads a table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .derived import Derived

Label = str | int | float | bool | None
Labels = tuple[Label, ...]
Unseen = Literal["missing", "error"]


class Conventions(NamedTuple):
    """How a library turns a table into numbers. Its importer states them."""

    keeps_float64: bool = False  # or else it rounds everything to float32
    # The kinds of an array that become float64. A frame does, unless it is all float32.
    widens: str = ""
    finite: bool = False  # infinity is refused, and so is NaN in a sparse matrix
    gap_words: tuple[str, ...] = ()  # text that stands for a gap among numbers
    # An array holds labels and not their codes, and a category's value may be read as a number.
    holds_values: bool = False
    underscores: bool = False  # it stores "a b" as "a_b"
    cuts_labels: bool = False  # some of its releases stored non-ASCII labels cut short

    # A sparse matrix.
    absent: Literal["zero", "missing", "refused"] = "zero"
    sums_repeats: Literal["always", "unless float32", "never"] = "never"  # a cell stored twice
    zeroes_dense_only: bool = False  # ZERO_BAND does not apply to stored entries


@dataclass(frozen=True)
class InputRules:
    """What a model knows of its columns. Columns are given by position."""

    conventions: Conventions
    n_features: int
    names: tuple[str, ...] | None = None
    categorical: tuple[int, ...] = ()
    # The labels of each column that is read as codes, in code order.
    labels: Mapping[int, Labels] = field(default_factory=dict)
    # The labels of each column whose trees or tables take the labels themselves.
    known: Mapping[int, Labels] = field(default_factory=dict)
    # Lists of labels that the model stores without their columns. Some may be among `labels`.
    lists: tuple[Labels, ...] = ()
    unseen: Unseen = "missing"
    doubtful: tuple[int, ...] = ()  # columns whose stored labels may be damaged
    ignored: tuple[int, ...] = ()  # columns that are NaN in the matrix, whatever X holds
    zero_missing: tuple[int, ...] = ()
    allows_nan: bool = True
    derived: Derived | None = None  # columns that follow X's own in the matrix
    missing: float | None = None  # the forest's, which the derived columns need

    def __post_init__(self) -> None:
        if self.names is not None and (
            len(self.names) != self.n_features or not all(isinstance(n, str) for n in self.names)
        ):
            raise ValueError(f"the feature names do not name {self.n_features} features")
        columns = (*self.categorical, *self.labels, *self.known, *self.ignored, *self.zero_missing)
        if not all(isinstance(j, int) and 0 <= j < self.n_features for j in columns):
            raise ValueError(f"a feature is out of range: the model has {self.n_features}")
        read = [] if self.derived is None else self.derived.parts[:, 0].tolist()
        if not all(0 <= j < self.n_features for j in read):
            raise ValueError(f"a derived column reads past the model's {self.n_features} features")
        lists = (*self.labels.values(), *self.known.values(), *self.lists)
        if not all(isinstance(label, Label) for column in lists for label in column):
            raise ValueError("a category label is neither text nor a number")

    @cached_property
    def width(self) -> int:
        """The number of columns in the matrix."""
        return self.n_features + len(self.derived or ())

    @cached_property
    def ready_width(self) -> int | None:
        """The width at which the kernels take an array of floats as it is, if they ever do."""
        read = self.derived or self.conventions.holds_values or self.conventions.finite
        return None if read else self.n_features

    @cached_property
    def hashed(self) -> list[int]:
        """The columns whose labels the derived columns read."""
        return self.derived.labelled if self.derived else []

    @cached_property
    def unplaced(self) -> tuple[Labels, ...]:
        """The `lists` that no column has been given, in order."""
        placed, left = Counter(self.labels.values()), []
        for labels in self.lists:
            placed[labels] -= 1
            left += [labels] * (placed[labels] < 0)
        return tuple(left)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """What reading works out from the rules alone, kept so that one row is cheap."""
        return {}

    def key(self, j: int) -> str | int:
        """How a user refers to a column."""
        return self.names[j] if self.names and self.names[j] else int(j)

    def column_name(self, j: int) -> str:
        return f"column {self.key(j)!r}"

    def shown_names(self) -> list[str]:
        return [name or f"x{j}" for j, name in enumerate(self.names or [""] * self.n_features)]

    def tensor_names(self, names: Sequence[str]) -> list[str]:
        """The names of the matrix's columns, from those of X's."""
        return [*names, *(self.derived.names(names) if self.derived else ())]

    def stored(self) -> dict[str, Any]:
        """What JSON can hold, except that "derived" is None or a dict of arrays."""
        return {item.name: getattr(self, item.name) for item in fields(self)} | {
            "conventions": self.conventions._asdict(),
            "labels": list(self.labels.items()),
            "known": list(self.known.items()),
            "derived": self.derived and self.derived.arrays(),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.stored(),)


def restored(stored: Mapping[str, Any]) -> InputRules:
    """The reverse of `InputRules.stored`. Pickles name this function."""
    values = {key: as_tuples(value) for key, value in stored.items()}
    conventions = {key: as_tuples(value) for key, value in stored["conventions"].items()}
    values |= {
        "conventions": Conventions(**conventions),
        "labels": dict(values["labels"]),
        "known": dict(values["known"]),
        "derived": stored["derived"] and Derived(**stored["derived"]),
    }
    return InputRules(**values)


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value
