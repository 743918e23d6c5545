import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from catboost import CatBoostRegressor
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator

from deeptlf_kernels import DeepTLFRegressor, NeuroTreeClassifier
from deeptlf_kernels.estimators.training.loop import Trainer
from tests.estimators.common import quick

from .common import frame, labelled, resumable, write

# Dies in the middle of writing its seventh checkpoint: the second network's third epoch.
KILLED = """
import itertools, os, signal, sys, torch
from tests.estimators.datasets.common import resumable
torch.set_num_threads(int(sys.argv[3]))
writes = itertools.count(1)
os.fsync = lambda _: next(writes) == 7 and os.kill(os.getpid(), signal.SIGKILL)
resumable(sys.argv[1], sys.argv[2])
"""


@pytest.fixture
def source(tmp_path):
    return write(labelled(900), tmp_path / "rows.parquet")


@pytest.fixture
def epochs(monkeypatch):
    """The numbers of the epochs trained. Training stops at the count in `epochs.limit`."""

    class Epochs(list):
        limit = None

    trained, train = Epochs(), Trainer._train_epoch

    def counted(self, *arguments):
        if len(trained) == trained.limit:
            raise SystemExit
        trained.append(self.epoch + 1)
        return train(self, *arguments)

    monkeypatch.setattr(Trainer, "_train_epoch", counted)
    return trained


def test_a_killed_run_resumes_to_the_same_model(source, tmp_path, epochs):
    folder = tmp_path / "deep" / "run"
    command = [sys.executable, "-c", KILLED, source, folder, str(torch.get_num_threads())]
    child = subprocess.run(command, cwd=Path(__file__).parents[3], timeout=600)
    assert child.returncode == -signal.SIGKILL
    assert any(name.endswith(".partial") for name in os.listdir(folder))

    resumed = resumable(source, folder)
    assert epochs == [3, 4]
    again = resumable(source, folder)
    assert epochs == [3, 4]
    whole = resumable(source)
    for model in (resumed, again):
        assert_array_equal(model.predict_proba(source), whole.predict_proba(source))
        assert model.history_ == whole.history_
    assert sorted(os.listdir(folder)) == ["network-0.checkpoint", "network-1.checkpoint"]


@pytest.mark.parametrize(
    ("stop", "settings"),
    [(0, {}), (4, {"weight_averaging": 0}), (2, {"optimizer": "Muon", "validation_fraction": 0})],
)
def test_any_epoch_can_be_the_last_before_a_stop(stop, settings, source, tmp_path, epochs):
    epochs.limit = stop
    with pytest.raises(SystemExit):
        resumable(source, tmp_path / "run", **settings)
    epochs.limit = None
    resumed = resumable(source, tmp_path / "run", **settings)
    assert epochs == [1, 2, 3, 4] * 2
    assert_array_equal(*(m.predict_proba(source) for m in (resumed, resumable(source, **settings))))


def test_a_finished_run_can_be_taken_further(source, tmp_path, epochs):
    resumable(source, tmp_path / "run", max_epochs=2, n_networks=1)
    further = resumable(source, tmp_path / "run")
    assert epochs == [1, 2, 3, 4] * 2
    assert_array_equal(further.predict_proba(source), resumable(source).predict_proba(source))
    with pytest.raises(ValueError, match="has 4 epochs, and max_epochs is 3"):
        resumable(source, tmp_path / "run", max_epochs=3)


def test_a_run_without_a_seed_takes_over_the_earlier_one(source, tmp_path):
    first, second = (resumable(source, tmp_path / "run", random_state=None) for _ in range(2))
    assert_array_equal(first.predict_proba(source), second.predict_proba(source))


def test_a_checkpoint_of_another_fit_is_refused_and_kept(source, tmp_path):
    folder, rows = tmp_path / "run", labelled(900)
    resumable(source, folder, n_networks=1)
    file = folder / "network-0.checkpoint"
    before = file.read_bytes()
    with pytest.raises(ValueError, match=r"other settings \(depth\)"):
        resumable(source, folder, n_networks=1, depth=2)
    rows.loc[17, "count"] += 1
    with pytest.raises(ValueError, match=r"other data \(rows\)"):
        resumable(write(rows, tmp_path / "other"), folder, n_networks=1)
    assert file.read_bytes() == before
    file.write_bytes(before[:-1] + bytes([before[-1] ^ 1]))
    with pytest.raises(ValueError, match=r"network-0\.checkpoint is damaged"):
        resumable(source, folder, n_networks=1)


def test_a_multi_label_fit_resumes_and_notices_another_label(tmp_path, epochs):
    rows = frame(200)[["size", "count"]].assign(a=lambda X: X["count"] % 2, b=0, c=1)

    def fit():
        model = quick(NeuroTreeClassifier, max_epochs=1)
        path = write(rows, tmp_path / "rows")
        return model.fit_dataset(path, ["a", "b", "c"], checkpoint_dir=tmp_path / "run")

    assert_array_equal(fit().predict_proba(rows), fit().predict_proba(rows))
    assert epochs == [1]
    rows.loc[17, "b"] = 1
    with pytest.raises(ValueError, match=r"other data \(rows\)"):
        fit()


def test_a_fit_on_a_frozen_catboost_with_labels_resumes(tmp_path, epochs):
    rows = frame(200)[["size", "town", "y"]].astype({"town": str})
    booster = CatBoostRegressor(5, one_hot_max_size=1, verbose=0, allow_writing_files=False)
    booster.fit(rows[["size", "town"]], rows.y, cat_features=["town"])
    model = quick(DeepTLFRegressor, estimator=FrozenEstimator(booster), max_epochs=1)
    path, run = write(rows, tmp_path / "rows"), tmp_path / "run"
    first, second = (model.fit_dataset(path, "y", checkpoint_dir=run).predict(path) for _ in "12")
    assert model.to_tensor(path).shape[1] > 2  # it has tables of counts
    assert_array_equal(first, second)
    assert epochs == [1]


def test_a_checkpoint_of_another_network_is_refused(source, tmp_path):
    resumable(source, tmp_path / "run", n_networks=2)
    first, second = sorted((tmp_path / "run").iterdir())
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match=r"network-1\.checkpoint is the checkpoint of network 0"):
        resumable(source, tmp_path / "run", n_networks=2)
