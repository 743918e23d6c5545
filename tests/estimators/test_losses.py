import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from scipy.stats import norm
from sklearn import metrics

from deeptlf_kernels import DeepTLFClassifier, DeepTLFRegressor, NeuroTreeRegressor

from .common import CLASSIFIERS, REGRESSORS, quick, table

METRICS = {
    "squared_error": metrics.mean_squared_error,
    "absolute_error": metrics.mean_absolute_error,
    "poisson": metrics.mean_poisson_deviance,
    "gamma": metrics.mean_gamma_deviance,
    "tweedie": lambda y, p, **weight: metrics.mean_tweedie_deviance(y, p, power=1.5, **weight),
}


def assert_reported(model, loss, rel):
    """`history_` is of single networks, and the Hybrid's blend is about as good as its best."""
    best = min(record["valid_loss"] for record in model.history_)
    if hasattr(model, "members"):
        assert 0.7 * best < loss < 1.03 * best
    else:
        assert best == pytest.approx(loss, rel=rel)


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize("loss", METRICS)
@pytest.mark.parametrize("n_targets", [1, 2])
@pytest.mark.usefixtures("unbalanced")
def test_loss_is_learned_and_reported_as_scikit_learn_measures_it(kind, loss, n_targets):
    X, signal = table(600)
    rng = np.random.default_rng(0)
    y = 50 * np.exp(np.outer(signal, [0.5, -0.5])[:, :n_targets]) * rng.gamma(50, 0.02, (600, 1))
    weight, offset = rng.uniform(0.5, 2, 200), rng.normal(0, 0.05, 600)
    model = quick(kind, loss=loss, max_epochs=8).fit(
        X[:400],
        y[:400],
        offset=offset[:400],
        eval_set=(X[400:], y[400:]),
        eval_sample_weight=weight,
        eval_offset=offset[400:],
    )
    prediction = model.predict(X[400:], offset=offset[400:])

    def measure(p):
        pairs = zip(y[400:].T, p.T, strict=True)
        return np.mean([METRICS[loss](*pair, sample_weight=weight) for pair in pairs])

    assert prediction.shape == (200, n_targets)
    assert_reported(model, measure(prediction), rel=1e-3)
    assert measure(prediction) < 0.7 * measure(np.tile(y.mean(0), (200, 1)))


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize("edges", [[0], [-0.5, 0.5]])
@pytest.mark.usefixtures("unbalanced")
def test_log_loss_is_learned_and_reported(kind, edges):
    X, signal = table(600)
    y = np.digitize(signal, edges)
    model = quick(kind, max_epochs=10).fit(X[:400], y[:400], eval_set=[(X[400:], y[400:])])
    loss = metrics.log_loss(y[400:], model.predict_proba(X[400:]))
    assert_reported(model, loss, rel=1e-4)
    assert loss < 0.7 * np.log(len(edges) + 1)


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.usefixtures("unbalanced")
def test_gaussian_learns_the_spread(kind):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (2000, 2))
    y = 100 * X[:, 0] + rng.normal(size=2000) * np.where(X[:, 1] > 0, 60, 15)
    model = quick(kind, loss="gaussian", max_epochs=20)
    if kind is DeepTLFRegressor:  # in so narrow a network, dropout's own noise would count
        model.set_params(dropout=0)
    model.fit(X[:1500], y[:1500], eval_set=(X[1500:], y[1500:]))
    mean, std = model.predict(X, return_std=True)
    assert np.median(std[X[:, 1] > 0]) == pytest.approx(60, rel=0.2)
    assert np.median(std[X[:, 1] < 0]) == pytest.approx(15, rel=0.3)
    assert_reported(model, -norm.logpdf(y, mean, std)[1500:].mean(), rel=1e-4)


def test_return_std_needs_the_gaussian_loss():
    X, y = table(50)
    with pytest.raises(ValueError, match="loss='gaussian'"):
        quick(NeuroTreeRegressor).fit(X, y).predict(X, return_std=True)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_claim_frequency_with_exposure(kind):
    rng = np.random.default_rng(0)
    young = rng.random(4000) < 0.5
    # Young drivers are insured for less time, which hides their higher rate in the counts.
    exposure = rng.uniform(0.5, 1, 4000) * np.where(young, 0.5, 2)
    claims = rng.poisson(exposure * np.where(young, 2, 0.5))
    X = pd.DataFrame({"young": young})
    model = quick(kind, loss="poisson", max_epochs=10).fit(X, claims, offset=np.log(exposure))
    assert_allclose(model.predict(X, 0), np.where(young, 2, 0.5), rtol=0.15)
    assert_allclose(model.predict(X, offset=np.log(exposure)), model.predict(X, 0) * exposure)


def test_offsets_of_a_classifier():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (3000, 1))
    offset = 3.0 * X[:, 0] - 1
    y = rng.random(3000) < expit(offset)
    model = quick(DeepTLFClassifier).fit(X, y, offset=offset)
    assert_allclose(model.decision_function(X, 0), 0, atol=0.3)
    assert_allclose(
        model.predict_proba(X, offset)[:, 1], expit(model.decision_function(X, 0) + offset)
    )
    three = quick(DeepTLFClassifier).fit(X[:90], np.arange(90) % 3, offset=np.zeros((90, 3)))
    assert_array_equal(three.predict(X[:3], offset=50 * np.eye(3)), [0, 1, 2])
    with pytest.raises(ValueError, match=r"offset must have shape \(3, 3\)"):
        three.predict(X[:3], offset=np.zeros(3))


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize(
    ("class_weight", "weigh_rows", "expected"),
    [(None, False, 0.2), ("balanced", False, 0.5), ({"b": 16}, False, 0.8), (None, True, 0.8)],
)
def test_weights_shift_the_prior(kind, class_weight, weigh_rows, expected):
    X, y = np.zeros((500, 1)), np.repeat(["a", "b"], [400, 100])
    weight = np.where(y == "b", 16, 1) if weigh_rows else None
    model = quick(kind, class_weight=class_weight).fit(X, y, sample_weight=weight)
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_rows_of_zero_weight_do_not_count(kind):
    X, y = table()
    weight = np.arange(200) % 4 > 0
    first, second = (quick(kind).fit(X, np.where(weight, y, junk), weight) for junk in (0, 1e300))
    assert_array_equal(first.predict(X), second.predict(X))


@pytest.mark.parametrize(("shift", "factor"), [(1.7e12, 1), (0, 1e200), (0, 1e-200)])
def test_targets_of_any_size(shift, factor):
    X, y = table(400)
    model = quick(DeepTLFRegressor, max_epochs=10).fit(X, shift + factor * y)
    assert metrics.r2_score(y, (model.predict(X) - shift) / factor) > 0.7


def test_absolute_error_ignores_wild_targets():
    X, y = table(500)
    wild = np.where(np.arange(500) % 25, y, 1e9)
    model = quick(DeepTLFRegressor, loss="absolute_error", max_epochs=15).fit(X, wild)
    assert metrics.r2_score(y, model.predict(X)) > 0.6


@pytest.mark.parametrize(
    ("loss", "value", "message"),
    [
        ("squared_error", np.nan, "y contains NaN.*row 7"),
        ("squared_error", np.inf, "y contains NaN, infinity"),
        ("squared_error", None, "y contains NaN"),
        ("squared_error", "many", "y must hold numbers"),
        ("poisson", -1, "non-negative"),
        ("gamma", 0, "positive"),
    ],
)
def test_bad_targets(loss, value, message):
    y = [1.0] * 7 + [value]
    with pytest.raises(ValueError, match=message):
        quick(NeuroTreeRegressor, loss=loss).fit(np.zeros((8, 1)), y)
