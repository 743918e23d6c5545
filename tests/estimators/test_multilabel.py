import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import deeptlf_kernels as dk

from .common import CLASSIFIERS, quick, reloaded, table

X, SIGNAL = table(500)
Y = np.stack([SIGNAL > 0, X["count"] > 3, SIGNAL < -1.3], axis=1).astype(int)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_each_label_is_learned_balanced_and_saved(kind, tmp_path):
    model = quick(kind, max_epochs=8).fit(X, Y)
    found = model.predict_proba(X)
    assert roc_auc_score(Y, found, average=None).min() > 0.9
    assert_allclose(found.sum(0), Y.sum(0), rtol=1.1e-3)
    assert_array_equal(model.predict(X), found > 0.5)
    assert model.score(X, Y) == (model.predict(X) == Y).all(1).mean()
    assert_array_equal(reloaded(model, tmp_path).predict(X), model.predict(X))


def test_any_container_and_a_label_that_never_occurs():
    y = np.c_[Y, np.zeros(len(Y), int)]
    expected = quick(dk.DeepTLFClassifier).fit(X, y).predict_proba(X)
    assert expected[:, 3].max() < 1e-3
    for same in (pd.DataFrame(y == 1), scipy.sparse.csr_array(y), y.astype(float).tolist()):
        assert_array_equal(quick(dk.DeepTLFClassifier).fit(X, same).predict_proba(X), expected)


def test_in_a_stream(tmp_path):
    X.assign(a=Y[:, 0], b=Y[:, 1] == 1).to_parquet(tmp_path / "rows.parquet")
    model = quick(dk.DeepTLFClassifier, max_epochs=8)
    model.fit_dataset(tmp_path / "rows.parquet", ["a", "b"])
    assert roc_auc_score(Y[:, :2], model.predict_proba(X)) > 0.9


def test_bad_labels():
    with pytest.raises(ValueError, match="must hold only 0 and 1, but holds '2'"):
        quick(dk.HybridClassifier).fit(X, 2 * Y)
    with pytest.raises(ValueError, match="class_weight does not apply"):
        quick(dk.HybridClassifier, class_weight="balanced").fit(X, Y)
    with pytest.raises(ValueError, match=r"eval_set's y has shape \(500, 2\), but y has 3 labels"):
        quick(dk.HybridClassifier).fit(X, Y, eval_set=(X, Y[:, :2]))
