"""An estimator in forked workers, in threads, and sent from one process to another."""

import io
import pickle
import pickletools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import joblib
import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal

import deeptlf_kernels as dk
from benchmarks.measure import peak_bytes
from tests.estimators.common import quick

from .models import X, fitted, runs_a_program

# The rows are enough for any PyTorch operator on them to ask for threads.
FORKS = """
import atexit, os, pickle, signal, sys, threading
import numpy as np, torch
import deeptlf_kernels as dk

def in_child(work):
    if not (pid := os.fork()):
        signal.alarm(120)
        work()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0, work.__name__

def predict():
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-5)

def start_afresh():
    for twin in (dk.load(sys.argv[1], "cpu"), pickle.loads(pickle.dumps(model)).prepare()):
        np.testing.assert_allclose(twin.predict_proba(X), expected, atol=1e-5)

def own_operator():
    assert torch.ones(10**6).exp().sum() > 0

torch.set_num_threads(2)
X = np.random.default_rng(0).normal(size=(20_000, 3))
model = dk.load(sys.argv[1], "cpu")
in_child(own_operator)
expected = model.predict_proba(X)
own_operator()
in_child(predict)
in_child(start_afresh)
model.module_
in_child(predict)
in_child(start_afresh)
assert torch.get_num_threads() == 2

def outlive():
    threading.main_thread().join()
    start_afresh()
    print("loaded late")

threading.Thread(target=outlive).start()
atexit.register(model.save, sys.argv[1] + " at exit")
"""


def test_a_worker_answers_whenever_it_was_forked_and_until_the_end(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    model = quick(dk.DeepTLFClassifier, max_epochs=1, hidden_sizes=(200, 200))
    model.fit(x, x.argmax(1)).save(tmp_path / "model")
    output = subprocess.check_output([sys.executable, "-c", FORKS, tmp_path / "model"])
    assert b"loaded late" in output and (tmp_path / "model at exit").exists()


def test_threads_share_a_model():
    model = fitted("hybrid")[0]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: model.predict_proba(X[k : k + 1]), range(40)))
    assert_array_equal(np.concatenate(found), model.predict_proba(X[:40]))


def through_joblib(model, path):
    joblib.dump(model, path)
    return joblib.load(path, mmap_mode="r")


def through_torch(model, _):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_multiprocessing(model, _):
    return pickle.loads(ForkingPickler.dumps(model))


def through_dask(model, _):
    protocol = pytest.importorskip("distributed.protocol")
    return protocol.loads(protocol.dumps({"data": protocol.to_serialize(model)}))["data"]


@pytest.mark.parametrize(
    "send", [through_joblib, through_torch, through_multiprocessing, through_dask]
)
def test_sender_and_receiver_both_run_the_program(send, tmp_path):
    model = fitted("hybrid")[0]
    twin = send(model, tmp_path / "model")
    assert runs_a_program(model) and runs_a_program(twin)
    assert_array_equal(twin.predict_proba(X), model.predict_proba(X))
    assert not any(weight.is_shared() for weight in model._fitted.module.parameters())


@pytest.mark.parametrize("read", [False, True])
@pytest.mark.parametrize("name", ["monotone", "float64 rows"])
def test_a_pickle_names_no_inner_class(name, read):
    model = pickle.loads(pickle.dumps(fitted(name)[0]))
    model.note = "mine"
    if read:
        model.module_.weights.mul_(2)
    data = pickle.dumps(model, protocol=3)
    names = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    own = f"{type(model).__module__} {type(model).__name__}"
    assert {name for name in names if "deeptlf" in name or "torch" in name} == {own}
    assert pickle.loads(data).note == "mine"


def test_a_pickle_from_a_device_that_is_absent_or_from_a_newer_release():
    model, twin = fitted("deeptlf")[0], dk.DeepTLFRegressor()
    state = model.__getstate__()
    state["_fitted"]["device"] = "cuda:99"
    twin.__setstate__(state)
    assert_array_equal(twin.predict(X), model.predict(X))
    state["_fitted"]["format_version"] += 1
    with pytest.raises(ValueError, match=r"newer than this release.*upgrade"):
        twin.__setstate__(state)


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
@pytest.mark.filterwarnings("ignore:the columns")
def test_a_sparse_matrix_is_never_dense_whole():
    xgboost, rng, shape = pytest.importorskip("xgboost"), np.random.default_rng(0), (50_000, 2000)
    cells = np.arange(shape[0]), rng.zipf(1.5, shape[0]) % shape[1]
    x = scipy.sparse.csr_matrix((np.ones(shape[0], np.float32), cells), shape)
    y = x[:300, 1].toarray()[:, 0]
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(x[:300], y), 2)
    model = quick(dk.DeepTLFRegressor, estimator=booster, max_epochs=1, use_columns=False)
    model.fit(x[:300], y)
    assert peak_bytes(lambda: model.predict(x), "cpu") < shape[0] * shape[1]
    assert_array_equal(model.predict(x)[-50:], model.predict(x[-50:]))
    reasons = []
    model.explain(x[:1], x[:1])  # it imports shap
    assert peak_bytes(lambda: reasons.append(model.explain(x[:1], x)), "cpu") < shape[0] * shape[1]
    total = reasons[0].base_values + reasons[0].values.sum(1)
    assert total == pytest.approx(model.predict(x[:1]))
