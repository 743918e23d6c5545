"""A run of a CSR matrix's rows, as its model's library reads them."""

from typing import Any

import numpy as np

from ..rules import InputRules
from ..trees import ZERO_BAND


def from_sparse(
    rules: InputRules, csr: Any, dtype: type, features: np.ndarray | None
) -> np.ndarray:
    """The matrix, or only its sorted `features`, so that unused columns cost nothing."""
    conventions = rules.conventions
    if conventions.absent == "refused":
        raise TypeError("this model's library does not take sparse X: pass X.toarray()")
    csr = _without_repeats(rules, csr)
    stored, column = csr.data.astype(dtype), csr.indices
    if conventions.finite and not (finite := np.isfinite(stored)).all():
        first = finite.argmin()
        raise ValueError(
            f"{rules.column_name(column[first])} of X contains "
            f"{'NaN' if np.isnan(stored[first]) else 'infinity or a value too large for float32'}, "
            "which the source model does not accept"
        )
    if conventions.zeroes_dense_only:
        # A stored value on the band's lower edge stays left of the thresholds there. The forest
        # has the dense rule, so step it outside.
        stored = stored.astype(np.float64)
        edge = (stored == -ZERO_BAND) & ~np.isin(column, rules.zero_missing)
        stored[edge] = np.nextafter(-ZERO_BAND, -1)
    row = np.repeat(np.arange(csr.shape[0]), np.diff(csr.indptr))
    if features is not None:
        place = np.searchsorted(features, column)
        used = features.take(place, mode="clip") == column
        row, column, stored = row[used], place[used], stored[used]
    width = rules.width if features is None else len(features)
    absent = np.nan if conventions.absent == "missing" else 0
    matrix = np.full((width, csr.shape[0]), absent, stored.dtype).T
    matrix[row, column] = stored
    return matrix


def _without_repeats(rules: InputRules, csr: Any) -> Any:
    """To SciPy, a cell that is stored twice holds the sum. Some libraries take the last entry."""
    if csr.has_canonical_format:
        return csr
    summed = csr.copy()
    summed.sum_duplicates()
    when = rules.conventions.sums_repeats
    sums = when == "always" or (when == "unless float32" and csr.dtype != np.float32)
    if summed.nnz < csr.nnz and not sums:
        raise ValueError(
            "X stores several entries for one cell, which SciPy reads as their sum and the model's "
            "library as the last one: call X.sum_duplicates(), or keep one entry for each cell"
        )
    return summed
