"""Which rows train each network, and which stop it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

# Fewer validation rows than this would stop training by chance.
_LEAST_VALIDATION = 5


def rotating_splits(
    strata: np.ndarray, rows: np.ndarray, fraction: float, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Endless (training, validation) splits of `rows`, each validating on the next `fraction`.

    Every stratum is split in proportion and keeps a training row. The validation rows are empty
    where there would be too few.
    """
    order = rng.permutation(rows)
    order = order[np.argsort(strata[order], kind="stable")]
    _, first, stratum, counts = np.unique(
        strata[order], return_index=True, return_inverse=True, return_counts=True
    )
    place = (np.arange(len(order)) - first[stratum] + rng.random(len(counts))[stratum]) / counts[
        stratum
    ]
    while True:
        held = place < fraction
        held[first[np.bincount(stratum, held) == counts]] = False
        if held.sum() < _LEAST_VALIDATION:
            held[:] = False
        yield order[~held], order[held]
        place = (place - fraction) % 1
