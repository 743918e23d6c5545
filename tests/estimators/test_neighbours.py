"""A fit disturbs nothing else, shares the machine, and costs what its job needs."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import joblib
import numpy as np
import pytest
import torch
import xgboost
from numpy.testing import assert_array_equal
from sklearn.ensemble import RandomForestRegressor
from torch.utils._python_dispatch import TorchDispatchMode

from deeptlf_kernels import DeepTLFRegressor, Forest, load
from deeptlf_kernels.estimators.training.loop import Trainer
from deeptlf_kernels.estimators.training.threads import Threads
from tests.kernels.ops.test_fallbacks import Largest

from .common import CLASSIFIERS, ESTIMATORS, REGRESSORS, problem, quick, table

# What calls back into Python as XGBoost builds a matrix. Its module depends on the release.
FEEDER = (vars(xgboost.core) | vars(import_module("xgboost.data")))["SingleBatchInternalIter"]


class Calls(TorchDispatchMode):
    """Each operation, with its arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("kind", REGRESSORS)
def test_neither_fit_nor_load_draws_from_the_global_generator(kind, tmp_path):
    """Putting its state back afterwards would make another thread's numbers repeat."""
    with Calls() as calls:
        quick(kind).fit(*table()).save(tmp_path / "model")
        load(tmp_path / "model", "cpu")
    draws = [(op, kw) for op, _, kw in calls.seen if torch.Tag.nondeterministic_seeded in op.tags]
    assert draws
    assert not {op for op, keywords in draws if keywords.get("generator") is None}


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("unbalanced", "interruptible")
def test_ctrl_c_waits_for_xgboosts_matrix_and_keeps_the_finished_network(monkeypatch):
    fed, feed = [], FEEDER.next

    def interrupted(iterator, input_data):
        if len(model_history) == 3 and not fed:
            signal.raise_signal(signal.SIGINT)
            fed.append("it was put off")
        return feed(iterator, input_data)

    monkeypatch.setattr(FEEDER, "next", interrupted)
    (X, y), model_history, handler = table(), [], signal.getsignal(signal.SIGINT)
    model = quick(DeepTLFRegressor, n_networks=2, callback=model_history.append)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert fed
    assert signal.getsignal(signal.SIGINT) is handler
    assert_array_equal(model.predict(X), quick(DeepTLFRegressor).fit(X, y).predict(X))


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("kind", [xgboost.XGBRegressor, xgboost.XGBRFRegressor])
def test_ctrl_c_stops_an_xgboost_estimator_after_its_matrix_and_one_round(kind, monkeypatch):
    rounds, feed, update = [], FEEDER.next, xgboost.Booster.update
    monkeypatch.setattr(
        FEEDER,
        "next",
        lambda *given: signal.raise_signal(signal.SIGINT) or feed(*given),
    )
    monkeypatch.setattr(xgboost.Booster, "update", lambda *a, **k: rounds.append(update(*a, **k)))
    with pytest.raises(KeyboardInterrupt):
        quick(DeepTLFRegressor, estimator=kind(n_estimators=5)).fit(*table())
    assert len(rounds) == 1


@pytest.mark.parametrize(
    ("allowed", "cores", "batch_size", "networks", "workers", "each"),
    [
        (2, 2, 4096, 1, 1, 1),
        (2, 2, 512, 5, 2, 1),
        (16, 16, 64, 5, 1, 1),
        (16, 16, 4096, 1, 1, 8),
        (16, 16, 4096, 4, 4, 2),
        (1, 16, 4096, 5, 1, 1),
    ],
)
def test_threads_go_to_whole_networks_first(allowed, cores, batch_size, networks, workers, each):
    threads = Threads(allowed, cores, batch_size)
    assert (threads.workers(networks), threads.each(workers)) == (workers, each)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_networks_train_side_by_side_within_the_quota_to_the_same_model(
    kind, monkeypatch, set_threads
):
    X, y = table(300)

    def fit(quota):
        seen = set()

        def note(_):
            seen.add(
                (threading.current_thread() is threading.main_thread(), torch.get_num_threads())
            )

        monkeypatch.setattr(joblib, "cpu_count", lambda: quota)
        model = quick(kind, n_networks=2, batch_size=256, callback=note).fit(X, y)
        return seen, model.predict(X)

    set_threads(4)
    (alone, first), (together, second) = fit(1), fit(2)
    assert (alone, together) == ({(True, 1)}, {(False, 1)})
    assert_array_equal(first, second)
    with ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 4


def test_an_error_in_one_network_stops_those_beside_it(monkeypatch, set_threads):
    seen = []

    def prune(entry):
        seen.append(entry["network"])
        if entry["network"] == 0 and 1 in seen:
            raise LookupError

    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    set_threads(2)
    endless = {"max_epochs": 2000, "patience": 2000, "batch_size": 256, "callback": prune}
    with pytest.raises(LookupError):
        quick(DeepTLFRegressor, n_networks=3, **endless).fit(*table(300))
    assert seen.count(1) < 2000 and seen.count(2) < 2000


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_step_reads_nothing_back_and_runs_the_same_operations(kind, monkeypatch):
    """Reading a value, or a shape that depends on values, would make the host wait for a GPU."""
    steps, step = {}, Trainer._step

    def watched(trainer, *arguments):
        with Calls() as calls:
            result = step(trainer, *arguments)
        steps.setdefault(trainer, []).append(calls.seen)
        return result

    def waits(op, args):
        if op.overloadpacket is torch.ops.aten.index:
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)

    monkeypatch.setattr(Trainer, "_step", watched)
    quick(kind, max_epochs=1, monotonic_cst={"count": 1}).fit(*problem(kind))
    assert steps
    for _, *later in steps.values():  # the first makes the optimizer's state
        assert len({tuple(op for op, *_ in seen) for seen in later}) == 1
        assert not {op for op, args, _ in later[0] if waits(op, args)}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_nothing_is_rows_times_classes(kind, monkeypatch):
    monkeypatch.setattr("deeptlf_kernels.estimators.training.batches._CHUNK_OUTPUTS", 2**14)
    monkeypatch.setattr("deeptlf_kernels.estimators.fitting.folds._BOOSTED_OUTPUTS", 2**14)
    monkeypatch.setattr("deeptlf_kernels.estimators.fitting.folds._VALIDATED_OUTPUTS", 2**14)
    rows, classes = 3000, 500
    X, y = np.random.default_rng(0).normal(size=(rows, 2)), np.arange(rows) % classes
    settings = {"members": ("mlp",)} if hasattr(kind, "members") else {}
    with Largest() as largest:
        quick(kind, max_epochs=1, **settings).fit(X, y).predict(X)
    assert largest.elements <= rows * classes / 3


def test_a_large_forests_bits_are_counted_a_few_rows_at_a_time():
    rng, nodes = np.random.default_rng(0), 50_000
    forest = Forest.from_arrays(rng.integers(5, size=nodes), rng.normal(size=nodes), [True] * nodes)
    X = rng.normal(size=(600, 5))
    with Largest() as largest:
        quick(DeepTLFRegressor, estimator=forest, hidden_sizes=(1,), max_epochs=1).fit(X, X[:, 0])
    assert largest.elements < 64 * nodes


def test_a_large_forest_starts_as_steadily_as_a_small_one():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 6))
    y = X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=len(X))

    def first_loss(n_trees):
        forest = RandomForestRegressor(n_trees, max_features=2, random_state=0)
        model = DeepTLFRegressor(forest, n_networks=1, max_epochs=1, random_state=0, device="cpu")
        return model.fit(X, y).history_[0]["train_loss"]

    assert first_loss(60) < 1.3 * first_loss(5)
