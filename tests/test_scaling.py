"""docs/scaling.md on real servers, pools and clusters, each started here on the loopback."""

import http.client
import json
import os
import pickle
import re
import socket
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

from deeptlf_kernels import HardForest
from deeptlf_runtime import TreeModel
from tests.only import ROOT

SETUP, DASK = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)
either_class = pytest.mark.parametrize("kind", [TreeModel, HardForest])


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The page's customers and its booster's answers, with its files in the working folder."""
    monkeypatch.chdir(tmp_path)
    exec(SETUP, names := {})
    rows = names["customers"]
    return rows, names["booster"].predict(rows[["age", "plan"]])


def test_the_web_service_under_gunicorn_with_preload(page):
    rows, expected = page
    records = rows.to_dict("records")

    def post(body):
        connection = http.client.HTTPConnection(*address, timeout=60)
        connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            return response.status, json.load(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, fd = listener.getsockname(), listener.fileno()
        options = ["--preload", "--workers=2", f"--bind=fd://{fd}", f"--pythonpath={ROOT}"]
        app = 'examples.web_service:create_app("model.txt")'
        server = subprocess.Popen([sys.executable, "-m", "gunicorn", *options, app], pass_fds=[fd])
    try:
        for body, answers in ((records[0], expected[:1]), (records, expected)):
            status, answer = post(json.dumps(body))
            assert status == 200
            assert_allclose(answer["predictions"], answers, atol=1e-9)
        for body, message in (
            ('{"age": "old", "plan": "yearly"}', "age.*old|old.*age"),
            ('{"age": [1, 2], "plan": "yearly"}', "age"),
            ('{"age": 30}', "plan"),
            ("[1, 2]", "a list of records"),
            ("{", "."),
        ):
            status, answer = post(body)
            assert status == 400 and re.search(message, answer["error"])
    finally:
        server.terminate()
        server.wait()


FORKS = """
import os, signal
import numpy as np, pandas as pd
{load}
rows = pd.concat([pd.read_parquet("customers.parquet")] * 100)

def in_a_worker():
    if not (pid := os.fork()):
        signal.alarm(30)
        np.save("answers", np.r_[model.predict(rows[:1]), model.predict(rows)[:1000]])
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0, "the worker hung or failed"

in_a_worker()
model.predict(rows)
in_a_worker()
"""
LOADS = {
    "TreeModel": "import deeptlf_runtime as rt\n"
    "model = rt.TreeModel.from_file('model.txt', n_jobs=2)",
    "HardForest": "import torch, deeptlf_kernels as dk; torch.set_num_threads(2)\n"
    "model = dk.HardForest.from_file('model.txt')",
}


@pytest.mark.parametrize("kind", LOADS)
def test_a_worker_forked_after_loading_or_after_a_warm_up_answers(kind, page):
    subprocess.run([sys.executable, "-c", FORKS.format(load=LOADS[kind])], check=True)
    assert_allclose(np.load("answers.npy"), np.r_[page[1][0], page[1]], atol=1e-9)


@either_class
def test_joblib_stores_and_sends_a_model(kind, page):
    """With these settings, every array in the model arrives as a read-only map of a file."""
    rows, model = page[0], kind.from_file("model.txt")
    joblib.dump(model, "model.joblib")
    assert_array_equal(joblib.load("model.joblib", "r").predict(rows), model.predict(rows))
    pool = joblib.Parallel(2, max_nbytes=0, mmap_mode="r")
    parts = pool(joblib.delayed(model.predict)(part) for part in (rows[:300], rows[300:]))
    assert_array_equal(np.concatenate(parts), model.predict(rows))


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 2, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
        yield client


def test_the_dask_recipe_on_a_cluster(page, client, tmp_path):
    client.run(os.chdir, tmp_path)
    exec(DASK, names := {})
    assert names["scores"].npartitions == 4
    assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 4
    assert_allclose(pd.read_parquet("scores").sort_values("id").prediction, page[1], atol=1e-9)


@either_class
def test_dask_scatters_a_model(kind, page, client):
    """Dask has its own format for PyTorch's modules, which turns a list into a tuple."""
    rows, model = page[0], kind.from_file("model.txt")
    sent = client.scatter(model, hash=False)
    answers = client.submit(lambda model, rows: model.predict(rows), sent, rows).result()
    assert_array_equal(answers, model.predict(rows))
    assert_array_equal(pickle.loads(pickle.dumps(sent.result())).predict(rows), answers)
