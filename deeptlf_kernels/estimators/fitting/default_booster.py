"""The encoder's default estimator: XGBoost with its own defaults, fitted to a raw table."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from .. import limits
from ..tables.schema import Schema
from ..tables.targets import read_either
from .interrupts import fit_ensemble

MAX_CLASSES = 1000


def fit_default(
    X: Any, y: Any, fit_params: dict[str, Any], missing: float | None
) -> tuple[Any, Schema | None]:
    """The fitted booster, and the schema that makes its input from X, unless X is sparse."""
    import xgboost

    if fit_params.get("eval_set") is not None:
        raise ValueError(
            "the default estimator does not stop early, so it takes no eval_set: pass an estimator "
            "that does, such as XGBClassifier(early_stopping_rounds=10)"
        )
    schema = None
    settings: dict[str, Any] = {"missing": np.nan if missing is None else missing}
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csr_matrix(X)
    else:
        # A column of identifiers would otherwise take nearly every split.
        schema = _keep_numbers(Schema.fit(X, min_count=2))
        # XGBoost would look for `missing` among codes and shifted numbers.
        X = schema.transform(X, missing=missing)
        types = ["c" if column.kind == "category" else "q" for column in schema.columns]
        settings = {"enable_categorical": True, "feature_types": types}
    target, n_classes = read_either(y)
    limits.check("y", n_classes, "classes", MAX_CLASSES)
    if len(target) != X.shape[0]:
        raise ValueError(f"X has {X.shape[0]} rows, but y has {len(target)}")
    booster = (xgboost.XGBClassifier if n_classes > 1 else xgboost.XGBRegressor)(**settings)
    return fit_ensemble(booster, X, target, **fit_params), schema


def _keep_numbers(schema: Schema) -> Schema:
    """Leave numbers unshifted unless float32 would merge integers, so thresholds are the user's."""
    columns = tuple(
        replace(c, origin=0.0)
        if c.kind == "number" and c.scale == 1 and abs(c.origin) < 2**24
        else c
        for c in schema.columns
    )
    return replace(schema, columns=columns)
