"""A user's own ensemble inside DeepTLF: fitted on the table's tensor, or taken as it is."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import AdaBoostClassifier
from sklearn.frozen import FrozenEstimator

from deeptlf_runtime.categories import with_categories
from deeptlf_runtime.derived import KINDS
from deeptlf_runtime.importers import import_model
from deeptlf_runtime.matrix import settled
from deeptlf_runtime.reading.table import Table, read_table
from deeptlf_runtime.rules import Conventions, InputRules
from deeptlf_runtime.trees import selected

from ...forest import Forest, from_trees
from ...nn.forest_buffers import may_be_wider
from ..tables.readers import SourceReader
from ..tables.targets import Outcome
from .cloning import unfitted
from .interrupts import fit_ensemble
from .task import Task

# The columns that CatBoost derives from labels alone.
_WITHOUT_TARGET = ("Counter", "FeatureFreq", "OneHot")
# These leave numbers as they are, so that a bare forest can apply its own rounding.
_AS_THEY_ARE = Conventions(keeps_float64=True, widens="biufOUST", absent="refused")


class GivenEnsemble(NamedTuple):
    """DeepTLF's `estimator`, and its parameters that go with that."""

    estimator: Any
    unique: bool
    normalize: bool
    categories: Any
    new_rows: bool

    @property
    def frozen(self) -> bool:
        """Whether it is wrapped as such, or is something that cannot be fitted, as a Booster."""
        return isinstance(self.estimator, FrozenEstimator) or not hasattr(self.estimator, "fit")


def read_frozen(given: GivenEnsemble, X: Any) -> tuple[Forest, SourceReader, list[int]]:
    """The forest, how it reads X, and the columns of that tensor which no network may read.

    Those are CatBoost's statistics of the target. Each holds the y of the rows that it was made of,
    so a network that trains on those rows would learn to trust it far too much.
    """
    estimator, leaking = given.estimator, []
    table = next(read_table(X).parts(1))
    estimator = estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator
    if isinstance(estimator, Forest):
        if given.categories is not None:
            raise ValueError("a Forest takes codes, so it has no use for categories")
        _check_bare(estimator, table)
        forest, rules = estimator.to("cpu"), InputRules(_AS_THEY_ARE, table.width)
    else:
        ensemble = import_model(estimator)
        trees, rules = ensemble.trees, with_categories(ensemble.rules, given.categories)
        if rules.derived and not given.new_rows:
            kinds = np.take(KINDS, rules.derived.table_kind[rules.derived.column_table])
            leaking = (rules.n_features + np.flatnonzero(~np.isin(kinds, _WITHOUT_TARGET))).tolist()
        if (reads := np.isin(trees.feature, leaking)).any():
            trees = selected(trees, ~reads)
        forest = from_trees(trees)
    rules = settled(rules, table, "the frozen ensemble")
    return forest, SourceReader(rules, next(iter(forest.missing.tolist()), None)), leaking


def _check_bare(forest: Forest, table: Table) -> None:
    """A `Forest` knows neither its columns' names nor their labels."""
    surplus = table.width - forest.n_features
    if surplus < 0 or (surplus and not may_be_wider(forest)):
        raise ValueError(f"X has {table.width} columns, but the Forest has {forest.n_features}")
    for column in map(table.column, range(table.width)):
        if column.is_category:
            raise ValueError(
                f"column {column.name!r} is categorical, and a Forest stores no labels: pass the "
                "codes that it was trained on, or the model itself as FrozenEstimator(model)"
            )


def missing_of(estimator: Any) -> float | None:
    """The number that an unfitted XGBoost model would take for a gap."""
    missing: Any = getattr(estimator, "missing", None)
    return float(missing) if isinstance(missing, Real) and not math.isnan(missing) else None


def fit_clone(estimator: Any, x: np.ndarray, task: Task, outcome: Outcome, seed: int) -> Forest:
    """In x, the estimator's `missing` is already NaN. That number may now be a code."""
    model, loss = unfitted(estimator), task.loss
    if missing_of(model) is not None:
        model.set_params(missing=np.nan)
    if loss.classifies and outcome.y.shape[1] == 1:
        _name_classes_by_code(model, task.classes)
    if model.get_params().get("random_state", 0) is None:
        model.set_params(random_state=seed)
    y, weight, offset = outcome
    if loss.link == "identity":
        y = (y - offset)[:, : None if loss.several_targets else 1]
    elif loss.link == "log":
        # Not every library takes an offset, but all take a rate weighted by its exposure.
        y, weight = y / np.exp(offset), weight * np.exp(offset).mean(axis=1)
    weights = {} if (weight == weight[0]).all() else {"sample_weight": weight / weight.mean()}
    # scikit-learn's boosters cannot take a column of gaps alone, which an identifier becomes.
    x = np.where(np.isnan(x).all(axis=0), np.float32(0), x)
    try:
        fit_ensemble(model, x, y[:, 0] if y.shape[1] == 1 else y, **weights)
    except Exception as error:
        error.add_note(
            "DeepTLF fits its estimator on an array without names, with codes for labels and NaN "
            "for gaps, and gives it no eval_set. To fit it your own way, pass "
            "FrozenEstimator(fitted_model)."
        )
        raise
    return Forest.from_model(model)


def _name_classes_by_code(model: Any, classes: np.ndarray) -> None:
    """The model is fitted on codes, and its settings name the user's classes."""
    code, params = {name: k for k, name in enumerate(classes)}, model.get_params()
    # AdaBoost hands its classes to its members, where a bag hands them codes.
    inner = ["estimator__class_weight"] if isinstance(model, AdaBoostClassifier) else []
    for key in ("class_weight", "class_weights", "class_names", *inner):
        if isinstance(given := params.get(key), Mapping):
            strays = [name for name in given if name not in code]
            if strays and not code.keys() <= given.keys():
                raise ValueError(
                    f"the estimator's {key} has the key {strays[0]!r}, which is not a class"
                )
            model.set_params(**{key: {k: given.get(name, 1) for name, k in code.items()}})
        elif key == "class_names" and given is not None:
            unseen = iter(range(len(code), len(code) + len(given)))
            model.set_params(class_names=[code[c] if c in code else next(unseen) for c in given])
