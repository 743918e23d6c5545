import inspect
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mean_squared_error
from torch.utils.data import DataLoader

from deeptlf_kernels import DeepTLFRegressor, Forest, HybridRegressor, NeuroTreeRegressor, load
from deeptlf_kernels.estimators.fitting.folds import rotating_splits

from .common import ESTIMATORS, REGRESSORS, STREAMING_REGRESSORS, problem, quick, scores, table

OPTIMIZERS = [
    kind
    for _, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
]


def interrupting(after):
    """An optimizer class whose instances press Ctrl-C once they have made `after` steps in all."""
    steps = iter(range(after))

    class Interrupting(torch.optim.Adam):
        def step(self, closure):
            if next(steps, None) is None:
                raise KeyboardInterrupt
            return super().step(closure)

    return Interrupting


@pytest.mark.parametrize("kind", STREAMING_REGRESSORS)
@pytest.mark.parametrize("averaging", [0, 2])
@pytest.mark.usefixtures("unbalanced")
def test_early_stopping_restores_the_best_epoch(kind, averaging):
    X, y = table(160)
    y = y + np.random.default_rng(0).normal(size=160)
    model = quick(kind, max_epochs=300, patience=4, weight_averaging=averaging, learning_rate=0.05)
    model.fit(X[:80], y[:80], eval_set=(X[80:], y[80:]))
    losses = [record["valid_loss"] for record in model.history_]
    assert len(losses) == np.argmin(losses) + 5 < 300
    assert mean_squared_error(y[80:], model.predict(X[80:])) == pytest.approx(min(losses), 1e-5)


@pytest.mark.parametrize(("batch_size", "patience"), [(32, 10), (4, 2)])
def test_automatic_patience_is_50_steps_and_at_least_2_epochs(batch_size, patience):
    model = quick(NeuroTreeRegressor, max_epochs=50, learning_rate=0, batch_size=batch_size)
    assert len(model.fit(*table(200)).history_) == 1 + patience


@pytest.mark.parametrize(("visits", "epochs"), [(1, 20), (1000, 50), (10**9, 100)])
def test_automatic_epochs_follow_the_rows(visits, epochs, monkeypatch):
    monkeypatch.setattr(NeuroTreeRegressor, "_ROW_VISITS", visits)
    model = quick(NeuroTreeRegressor, max_epochs="auto", validation_fraction=0)
    assert len(model.fit(*table(20)).history_) == epochs


def test_automatic_patience_grows_with_the_best_epoch():
    X, y = table(160)
    y = y + np.random.default_rng(0).normal(size=160)
    model = quick(NeuroTreeRegressor, max_epochs=300, batch_size=16, learning_rate=0.01)
    losses = [
        r["valid_loss"] for r in model.fit(X[:80], y[:80], eval_set=(X[80:], y[80:])).history_
    ]
    best = np.argmin(losses) + 1
    assert best >= 4
    assert len(losses) == best + best // 4 + 13


@pytest.mark.parametrize("max_epochs", ["auto", 20])
def test_the_rate_falls_over_the_second_half_of_automatic_epochs(max_epochs, monkeypatch):
    monkeypatch.setattr(NeuroTreeRegressor, "_ROW_VISITS", 1)
    rates = []

    class Noting(torch.optim.SGD):
        def step(self, closure):
            rates.append(self.param_groups[0]["lr"])
            return super().step(closure)

    settings = {"optimizer": Noting, "learning_rate": 0.01, "validation_fraction": 0}
    quick(NeuroTreeRegressor, max_epochs=max_epochs, **settings).fit(*table(20))
    late = np.arange(10, 0, -1) / 1000 if max_epochs == "auto" else [0.01] * 10
    assert_allclose(rates, [*[0.01] * 10, *late])


def test_without_validation_every_epoch_runs():
    model = quick(NeuroTreeRegressor, validation_fraction=0, patience=1, n_networks=2)
    history = model.fit(*table()).history_
    assert [(r["network"], r["epoch"]) for r in history] == [
        (n, e) for n in (0, 1) for e in (1, 2, 3)
    ]
    assert history[0].keys() == {"network", "family", "fold", "epoch", "train_loss"}


def test_splits_rotate_and_keep_every_class_in_training():
    strata = np.repeat([0, 1, 2, 3], [80, 20, 2, 1])
    splits = rotating_splits(strata, np.arange(103), 0.2, np.random.default_rng(0))
    held = []
    for training, validation in (next(splits) for _ in range(5)):
        assert sorted([*training, *validation]) == list(range(103))
        assert set(strata[training]) == {0, 1, 2, 3}
        assert np.bincount(strata[validation])[:2].tolist() == [16, 4]
        held += validation.tolist()
    assert sorted(held) == list(range(102))


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_seed_fixes_the_model_and_global_state_is_untouched(kind):
    X, y = problem(kind)

    def state():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()

    before = state()
    first, other, _ = (scores(quick(kind, random_state=s).fit(X, y), X) for s in (1, 2, None))
    assert state() == before
    torch.manual_seed(99)
    assert_array_equal(scores(quick(kind, random_state=1).fit(X, y), X), first)
    assert not np.allclose(first, other)


def test_fits_in_threads_do_not_disturb_each_other():
    X, y = table()

    def fit(seed):
        return quick(DeepTLFRegressor, random_state=seed, n_networks=2).fit(X, y).predict(X)

    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(fit, range(2))), [fit(0), fit(1)])


@pytest.mark.parametrize("kind", REGRESSORS)
def test_threads_can_share_a_model(kind):
    X, y = table()
    model = quick(kind).fit(X, y)
    parts = [X[k::8] for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(model.predict, parts)), list(map(model.predict, parts)))


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_data_loader_workers_can_predict():
    X, y = table()
    model = quick(HybridRegressor).fit(X, y)
    parts = [X[k::4] for k in range(4)]
    expected = list(map(model.predict, parts))
    loader = DataLoader(parts, None, collate_fn=model.predict, num_workers=2, timeout=300)
    assert_allclose(list(loader), expected, atol=1e-12)


@contextmanager
def doubles_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_float64_may_be_the_callers_default(kind, tmp_path):
    X, y = table()
    with doubles_by_default():
        model = quick(kind, max_epochs=10).fit(X, y)
        model.save(tmp_path / "model")
        assert_array_equal(load(tmp_path / "model", "cpu").predict(X), model.predict(X))
    assert model.score(X, y) > 0.5


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_change_nothing(kind, mode):
    X, y = table()
    with mode():
        inside = quick(kind).fit(X, y).predict(X)
    assert_array_equal(inside, quick(kind).fit(X, y).predict(X))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_torch_optimizer_descends(optimizer):
    X, y = table()
    rate = {"Adadelta": 0.1}.get(optimizer.__name__, 0.002)
    settings = {"optimizer": optimizer, "learning_rate": rate, "batch_size": 200, "dropout": 0}
    history = quick(DeepTLFRegressor, **settings).fit(X, y).history_
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_weight_decay_means_the_same_for_every_optimizer():
    X, y = table()
    adamw, adam, plain = (
        quick(NeuroTreeRegressor, optimizer=name, weight_decay=decay).fit(X, y).predict(X)
        for name, decay in (("AdamW", 2.0), ("Adam", 2.0), ("Adam", 0.0))
    )
    assert np.abs(adam - adamw).max() < 0.2 * np.abs(adam - plain).max()


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@pytest.mark.parametrize("fraction", [0, 0.2])
def test_divergence_is_an_error(kind, optimizer, fraction):
    model = quick(kind, optimizer=optimizer, learning_rate=1e4, validation_fraction=fraction)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        model.set_params(weight_decay=0).fit(*table())
    with pytest.raises(NotFittedError):
        model.predict(table()[0])


@pytest.mark.parametrize("kind", STREAMING_REGRESSORS)
def test_ctrl_c_keeps_the_best_weights_and_propagates(kind):
    X, y = table()
    model = quick(kind, optimizer=interrupting(14), batch_size=50, max_epochs=50, n_networks=3)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y, eval_set=(X, y))
    losses = [record["valid_loss"] for record in model.history_]
    assert len(losses) == 3
    assert mean_squared_error(y, model.predict(X)) == pytest.approx(min(losses), 1e-5)


@pytest.mark.usefixtures("unbalanced")
def test_ctrl_c_keeps_finished_networks_or_the_earlier_fit():
    X, y = table()
    model = quick(NeuroTreeRegressor, optimizer="Adam", batch_size=200)
    finished = model.fit(X, y).predict(X)
    for steps, target in ((4, y), (0, -y)):
        with pytest.raises(KeyboardInterrupt):
            model.set_params(optimizer=interrupting(steps), n_networks=2).fit(X, target)
        assert_array_equal(model.predict(X), finished)


@pytest.mark.parametrize("verbose", [False, True])
def test_progress_only_when_verbose(verbose, capsys):
    quick(DeepTLFRegressor, verbose=verbose).fit(*table())
    out, err = capsys.readouterr()
    assert not out
    assert "valid_loss" in err if verbose else not err
    quick(DeepTLFRegressor, verbose=verbose).fit(*table(), verbose=not verbose)
    assert bool(capsys.readouterr().err) != verbose


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_epochs", 0),
        ("batch_size", "big"),
        ("learning_rate", np.nan),
        ("validation_fraction", 1),
        ("optimizer", "Adamant"),
        ("device", "abacus"),
        ("loss", "mse"),
        ("depth", 11),
        ("n_trees", 100_001),
        ("n_networks", 10**9),
        ("gate_activation", "relu"),
        ("categorical_features", ["absent"]),
        ("random_state", "seed"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        quick(NeuroTreeRegressor, **{name: value}).fit(*table(20))


def test_the_last_eval_set_counts_in_a_list_or_a_tuple():
    X, y = table(40)
    last = X[:2], y[:2]
    forms = [last, [(X, y), last], ((X, y), last), (last,)]
    first, *others = (quick(NeuroTreeRegressor).fit(X, y, eval_set=f).history_ for f in forms)
    assert all(history == first for history in others)


def test_bad_fit_arguments_are_named():
    X, y = table(20)
    for arguments, message in [
        ({"sample_weight": -np.ones(20)}, "sample_weight must not be negative"),
        ({"offset": np.full(20, -np.inf)}, "offset contains NaN, infinity"),
        ({"eval_set": X}, "eval_set must be"),
        ({"eval_set": (X, y[:5])}, "eval_set's X has 20 rows"),
        ({"eval_set": (X, y), "offset": y}, "eval_offset"),
    ]:
        with pytest.raises(ValueError, match=message):
            quick(NeuroTreeRegressor).fit(X, y, **arguments)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("kind", "settings"), [(NeuroTreeRegressor, {}), (DeepTLFRegressor, {})])
def test_auto_trains_on_the_gpu_and_loads_on_the_cpu(kind, settings, tmp_path):
    X, y = table(400)
    if kind is DeepTLFRegressor:  # a hand-made forest, so that no tree library is needed
        X = X[["size", "count"]]
        settings = {"estimator": Forest.from_arrays([0, 0, 1], [-0.5, 0.5, 3], [True] * 3)}
    model = quick(kind, device="auto", max_epochs=10, **settings).fit(X, y)
    assert next(model.module_.parameters()).is_cuda
    assert model.score(X, y) > 0.4
    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model", "cpu").predict(X), model.predict(X), atol=1e-2)
