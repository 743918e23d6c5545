import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from .common import CLASSIFIERS, ESTIMATORS, REGRESSORS, problem, quick, scores

# A weight of 2 and a repeated row fall differently into batches and validation splits.
EXPECTED = {"check_sample_weight_equivalence_on_dense_data": "training is stochastic"}


@parametrize_with_checks(
    [quick(kind, max_epochs=12) for kind in ESTIMATORS], expected_failed_checks=lambda _: EXPECTED
)
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_pickle_keeps_predictions(kind):
    X, y = problem(kind)
    model = quick(kind).fit(X, y)
    assert_array_equal(scores(pickle.loads(pickle.dumps(model)), X), scores(model, X))


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_search_and_cross_validation_on_a_raw_table(kind):
    X, y = problem(kind, 400)
    model = quick(kind, max_epochs=10)
    assert cross_val_score(model, X, y, cv=2).min() > 0.75
    search = GridSearchCV(model, {"learning_rate": [1e-6, 0.02]}, cv=2).fit(X, y)
    assert search.best_params_ == {"learning_rate": 0.02}


@pytest.mark.parametrize("kind", REGRESSORS)
def test_permutation_importance_finds_the_columns_that_matter(kind):
    X, y = problem(kind, 600)
    model = quick(kind, max_epochs=15).fit(X, y)
    importance = permutation_importance(model, X, y, n_repeats=2, random_state=0).importances_mean
    assert set(X.columns[np.argsort(importance)[:2]]) == {"open", "day"}
