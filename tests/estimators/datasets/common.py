"""Small Parquet files, and the calls that a test and its child processes both make."""

import numpy as np
import pandas as pd

from deeptlf_kernels import DeepTLFClassifier
from tests.estimators.common import quick, table


def frame(n=2000, seed=0):
    X, signal = table(n, seed)
    return X.assign(y=signal)


def labelled(n=2000, seed=0):
    """Sorted by class, with the last class in only the last tenth of the rows."""
    rows = frame(n, seed).sort_values("y", ignore_index=True)
    edges = [-np.inf, -0.2, 1.3, np.inf]
    return rows.assign(y=pd.cut(rows.y, edges, labels=["low", "mid", "top"]).astype(str))


def write(rows, path, **options):
    rows.to_parquet(path, **{"row_group_size": 300, **options})
    return path


def resumable(source, checkpoint_dir=None, **settings):
    settings = {"n_networks": 2, "max_epochs": 4, "device": "cpu", **settings}
    model = quick(DeepTLFClassifier, **settings)
    return model.fit_dataset(source, "y", sample_rows=500, checkpoint_dir=checkpoint_dir)
