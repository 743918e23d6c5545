"""The encoder's default estimator: XGBoost with its own defaults, fitted to a raw table."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from ..tables import cells
from ..tables.schema import Schema

MAX_CLASSES = 1000
# A numeric target with more distinct whole numbers than this is taken for a quantity.
MAX_NUMBERED_CLASSES = 32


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
    target, classifies = _read_target(y)
    if len(target) != X.shape[0]:
        raise ValueError(f"X has {X.shape[0]} rows, but y has {len(target)}")
    booster = (xgboost.XGBClassifier if classifies else xgboost.XGBRegressor)(**settings)
    return booster.fit(X, target, **fit_params), schema


def _keep_numbers(schema: Schema) -> Schema:
    """Leave numbers unshifted unless float32 would merge integers, so thresholds are the user's."""
    columns = tuple(
        replace(c, origin=0.0)
        if c.kind == "number" and c.scale == 1 and abs(c.origin) < 2**24
        else c
        for c in schema.columns
    )
    return replace(schema, columns=columns)


def _has_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OSTU" and any(isinstance(cell, str | bytes) for cell in values)


def _read_target(y: Any) -> tuple[np.ndarray, bool]:
    """The target as numbers, and whether they are class codes."""
    if y is None:
        raise ValueError("TreeDrivenEncoder requires y to be passed, but the target y is None")
    declared = str(getattr(y, "dtype", None)) == "category"
    y = cells.as_array(y)
    if y.ndim not in (1, 2):
        raise ValueError(f"y must have shape [rows] or [rows, targets], got {y.shape}")
    y = y[:, None] if y.ndim == 1 else y
    raw, _ = cells.split_columns(y)
    text = [j for j, c in enumerate(raw) if _has_text(c.values)]
    columns = Schema.fit(y, categorical=[0] if declared else text).columns
    target = np.stack([c.read(r) for c, r in zip(columns, raw, strict=True)], axis=1)
    if not np.isfinite(target).all():
        row = int((~np.isfinite(target)).any(axis=1).argmax())
        raise ValueError(f"y has a gap, NaN or infinity in row {row}")
    labelled = any(column.kind == "category" for column in columns)
    if len(columns) > 1:
        if labelled:
            raise ValueError("y has several columns, which must then hold numbers, not labels")
        return target, False
    levels, codes = np.unique(target[:, 0], return_inverse=True)
    if labelled and len(levels) > MAX_CLASSES:
        raise ValueError(f"y has {len(levels)} classes, and the limit is {MAX_CLASSES}")
    numbered = len(levels) <= MAX_NUMBERED_CLASSES and bool((levels % 1 == 0).all())
    classifies = len(levels) > 1 and (labelled or numbered)
    return (codes if classifies else target[:, 0]), classifies
