"""What is the Hybrid's own: its blend, its boosters and its label means."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss

from deeptlf_kernels import HybridClassifier, HybridRegressor, load
from deeptlf_kernels.estimators.fitting import booster, committee, hybrid_booster, priors
from deeptlf_kernels.estimators.fitting.blend import blend, contenders
from deeptlf_kernels.estimators.fitting.members import Member
from deeptlf_kernels.estimators.hybrid import FAMILIES
from deeptlf_kernels.estimators.networks.columns import Normalizer
from deeptlf_kernels.estimators.networks.features import Means
from deeptlf_kernels.estimators.training.batches import Batch
from deeptlf_kernels.estimators.training.loss import Objective
from deeptlf_kernels.estimators.training.losses import SquaredError

from .common import quick, table

SQUARED = Objective(SquaredError(), torch.zeros(1))


def batch(y, *inputs, weight=None):
    return Batch(
        inputs, y, torch.ones(len(y), 1) if weight is None else weight, torch.zeros_like(y)
    )


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_blend_finds_known_weights_and_drops_the_useless():
    outputs = noise(4000, 1, 4)
    y = outputs @ torch.tensor([0.7, 0.3, 0.02, -0.2]) + 0.1 * noise(4000, 1)
    weights = blend(SQUARED, outputs, batch(y))
    np.testing.assert_allclose(weights[:2], [0.7, 0.3], atol=0.02)
    assert weights[2:].tolist() == [0, 0]


def test_blend_follows_the_row_weights():
    outputs, first = noise(2000, 1, 2), torch.arange(2000)[:, None] < 1000
    y = torch.where(first, outputs[:, :, 0], outputs[:, :, 1])
    weights = blend(SQUARED, outputs, batch(y, weight=first.float()))
    np.testing.assert_allclose(weights, [1, 0], atol=0.01)


def test_blend_keeps_a_member_when_all_mislead():
    y = noise(2000, 1)
    assert blend(SQUARED, torch.stack([-y, -2 * y], dim=2), batch(y)).any()


def test_with_few_rows_only_a_family_that_is_both_poor_and_unweighted_is_given_up():
    y, (error, other) = noise(300, 1), 0.1 * noise(2, 300, 1)
    best, close, poor_but_different, poor = error, 1.1 * error, 2 * other, 3 * error
    outputs = y[:, :, None] + torch.stack([best, close, poor_but_different, poor], dim=2)
    assert contenders(SQUARED, outputs, batch(y)).tolist() == [True, True, True, False]


def test_with_many_rows_the_later_of_two_families_that_do_one_job_is_given_up():
    y, (error, other) = noise(4000, 1), 0.1 * noise(2, 4000, 1)
    outputs = y[:, :, None] + torch.stack([error, 2 * other, error], dim=2)
    assert contenders(SQUARED, outputs, batch(y)).tolist() == [True, True, False]


def test_a_small_gain_counts_where_y_is_mostly_noise():
    """The second family lowers the loss by 0.16%: 4% of what can be explained, or 0.04% of it."""
    strong, weak, error = noise(3, 200_000, 1)
    for signal, kept in [(0.2, True), (2, False)]:
        outputs = torch.stack([signal * strong, 0.04 * weak], dim=2)
        outputs[:, :, 1] += outputs[:, :, 0] / 10
        rows = batch(signal * strong + 0.04 * weak + error)
        assert contenders(SQUARED, outputs, rows).tolist() == [True, kept]


def test_a_family_that_is_given_up_trains_on_no_further_fold(monkeypatch):
    """The verdict is planted: a family of any error can earn a little weight by chance."""
    trained, start = [], Member.start

    def noted(member):
        trained.append(member.family.architecture.family)
        return start(member)

    monkeypatch.setattr(Member, "start", noted)
    monkeypatch.setattr(committee, "contenders", lambda _, out, __: np.arange(out.shape[2]) < 2)
    model = quick(HybridRegressor, members=("booster", "mlp"), n_networks=3).fit(*table(300))
    assert trained == ["booster", "booster", "mlp", *["booster"] * 4]
    assert list(model.weights_) == ["booster"]
    assert model.score(*table(300, seed=1)) > 0.8


def test_the_blend_is_better_than_its_average_member():
    (X, y), fresh = table(600), table(600, seed=1)
    whole = quick(HybridRegressor, max_epochs=10).fit(X, y)
    alone = [quick(HybridRegressor, max_epochs=10, members=[f]).fit(X, y) for f in FAMILIES]
    assert [list(model.weights_) for model in alone] == [[family] for family in FAMILIES]
    scores = [model.score(*fresh) for model in alone]
    assert min(scores) > 0.7
    assert whole.score(*fresh) > np.mean(scores)
    assert sum(whole.weights_.values()) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("members", [(), "booster", ("booster", "forest")])
def test_bad_members_are_refused(members):
    with pytest.raises(ValueError, match="members"):
        quick(HybridRegressor, members=members).fit(*table(30))


def test_without_validation_rows_the_families_count_equally():
    model = quick(HybridRegressor, validation_fraction=0).fit(*table())
    assert model.weights_ == pytest.approx(dict.fromkeys(FAMILIES, 0.25))


@pytest.mark.parametrize("loss", ["absolute_error", "gaussian", "poisson", "gamma", "tweedie"])
def test_the_booster_learns_each_loss_for_two_targets_with_an_offset(loss):
    rng = np.random.default_rng(0)
    X, offset = rng.integers(0, 2, (1500, 2)), rng.uniform(0, 1, (1500, 2))
    margin = X * [1, -1] + 2 + offset
    if loss in ("absolute_error", "gaussian"):
        mean, y = margin, margin + rng.normal(0, [0.1, 0.2], margin.shape)
    else:
        mean, y = np.exp(margin), np.exp(margin) * rng.gamma(100, 0.01, margin.shape)
    model = quick(HybridRegressor, members=["booster"], loss=loss).fit(X, y, offset=offset)
    np.testing.assert_allclose(model.predict(X, offset), mean, rtol=0.05)
    if loss == "gaussian":
        std = model.predict(X, offset, return_std=True)[1]
        np.testing.assert_allclose(std.mean(0), [0.1, 0.2], rtol=0.2)


def test_rare_claims_are_not_memorised():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=8000), "town": rng.integers(0, 40, 8000).astype(str)})
    rate = np.where(X.age > 0, 0.08, 0.02)
    model = quick(
        HybridRegressor, members=["booster"], loss="poisson", categorical_features=["town"]
    )
    assert np.abs(model.fit(X, rng.poisson(rate)).predict(X) - rate).mean() < 0.012


def test_the_booster_learns_many_classes_and_survives_a_file(tmp_path):
    X, signal = table(600)
    y = np.digitize(signal, [-0.7, 0, 0.7])
    model = quick(HybridClassifier, members=["booster"]).fit(X[:450], y[:450])
    assert log_loss(y[450:], model.predict_proba(X[450:])) < 0.7
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict_proba(X), model.predict_proba(X))


def test_a_booster_member_gives_the_margin_of_xgboost():
    x = noise(400, 3).round(decimals=1).masked_fill(noise(3, 400).T > 1.5, torch.nan)
    rows = batch(x.nan_to_num(2).prod(1, keepdim=True), x)
    model = booster.boost(rows, None, [0] * 3, SQUARED, 10, lambda: False, max_depth=4)
    network = hybrid_booster.as_network(model, Means(torch.zeros(0, 1), torch.zeros(1, 0, 1)), 1)
    output = network.eval()(x, x, torch.zeros(400, 0, dtype=torch.int64))
    expected = model.inplace_predict(x.numpy(), base_margin=np.zeros(400))
    np.testing.assert_allclose(output[:, 0], expected, atol=1e-5)


def test_rare_values_that_settle_the_class_are_learned():
    """As with capital gains in a census: mostly 0, and each other amount has its own class."""
    rng = np.random.default_rng(0)
    gain = np.where(rng.random(4000) < 0.1, rng.integers(1, 21, 4000), 0)
    other = rng.normal(size=4000)
    X, y = np.c_[gain, other], np.where(gain, gain % 2, other + rng.logistic(size=4000) > 0)
    model = quick(HybridClassifier, members=["booster"], max_epochs=10).fit(X, y)
    assert log_loss(y[gain > 0], model.predict_proba(X[gain > 0])) < 0.3


@pytest.mark.parametrize("effect", [0, 1])
def test_a_category_of_many_labels_is_learned_but_not_memorised(effect):
    rng = np.random.default_rng(0)
    code, value = rng.integers(0, 200, 3000), effect * rng.normal(size=200)
    X = pd.DataFrame({"shop": code.astype(str), "other": rng.normal(size=3000)})
    y = value[code] + rng.normal(size=3000)
    model = quick(HybridRegressor, members=["booster"], categorical_features=["shop"]).fit(X, y)
    # Unshrunk means of 12 training rows would be off by a variance of 1/12, effect or none.
    assert np.mean((model.predict(X) - value[code]) ** 2) < (0.15 if effect else 0.02)


def test_curves_go_to_important_numbers_of_many_values():
    x = noise(500, 4)
    x[:, 0] = x[:, 0] > 0
    x[:, 1] = x[:, 1].round()
    normalizer = Normalizer.fit(x, [0] * 4, 8)
    assert priors.curved(normalizer, 2).tolist() == [2, 3]
    assert priors.curved(normalizer, 2, torch.tensor([9.0, 3, 1, 2])).tolist() == [1, 3]
