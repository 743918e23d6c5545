"""Input past a limit, and forged model files, under a cap on memory and on CPU time."""

import copy
import json
import random
import re
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from deeptlf_kernels import NeuroTreeClassifier, NeuroTreeRegressor, load
from deeptlf_kernels.estimators import limits
from deeptlf_kernels.estimators.storage import model_file
from deeptlf_kernels.estimators.tables.schema import Schema

from .common import FIXTURES, fixture_rows, quick, scores, table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
FILES = sorted(FIXTURES.glob("*.safetensors"))
ROWS = pd.DataFrame(json.loads((FIXTURES / "expected.json").read_bytes())["rows"])
TRIALS = 60
ODD = [None, True, -1, 0, 1, 7, 2**20, 2**24, 2**40, 10**400, -0.5, np.nan, "", "<U99999999"]
ODD += [[], {}, [2**24] * 3, [0] * 10**5, {"decimal": "x"}, {"timedelta": [10**30]}]


@pytest.fixture(autouse=True)
def caps():
    used = 1024 * int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, before[1]))
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("out of CPU time"))
    signal.setitimer(signal.ITIMER_PROF, 300)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, handler)
    resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2**31, 1), "2,147,483,648 rows.*fit_dataset"),
        ((3, 100_001), "100,001 columns"),
        ((2**30, 17), "cells, and the limit is 17,179,869,184"),
    ],
)
def test_a_table_past_a_limit(shape, message):
    X, y = np.broadcast_to(0.0, shape), np.broadcast_to(0.0, shape[:1])
    model = quick(NeuroTreeRegressor).fit(*table(20))
    for call in (
        lambda: model.fit(X, y),
        lambda: model.fit(*table(20), eval_set=(X, y)),
        lambda: model.predict(X),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_too_many_classes():
    with pytest.raises(ValueError, match="y has 1,000,000 classes, and the limit is 10,000"):
        quick(NeuroTreeClassifier).fit(np.zeros((10**6, 1)), np.arange(10**6))


def test_past_the_limit_on_labels_the_commonest_are_kept():
    X = pd.DataFrame({"c": [f"k{i}" for i in range(limits.MAX_LABELS + 5)] + ["z", "z"]})
    with pytest.warns(UserWarning, match="column 'c' has 32,774 labels"):
        labels = Schema.fit(X).columns[0].labels
    assert (len(labels), labels[-1]) == (limits.MAX_LABELS, "z")


def test_a_long_cell_is_read_in_linear_time():
    X = pd.DataFrame({"a": ["1" * 10**6 + "x"] * 2, "b": ["1" + " " * 10**6 + "x"] * 2})
    assert Schema.fit(X).n_labels == [1, 1]


def test_a_file_past_the_limit(tmp_path):
    with (tmp_path / "model").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="8,589,934,593 bytes, and the limit"):
        load(tmp_path / "model", "cpu")


def test_a_model_that_could_not_be_read_back_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DOCUMENT_BYTES", 100)
    with pytest.raises(ValueError, match="bytes of labels and history"):
        load(FILES[0], "cpu").save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("NeuroTreeRegressor", {"n_trees": 10**5}),
        ("NeuroTreeRegressor", {"n_layers": 10**5}),
        ("NeuroTreeRegressor", {"n_layers": 2**40}),
        ("NeuroTreeRegressor", {"embedding_size": 10**5}),
        ("DeepTLFRegressor", {"hidden_sizes": [2**17, 2**17]}),
    ],
)
def test_a_small_file_cannot_ask_for_a_large_network(name, change, tmp_path):
    load(FIXTURES / f"v1-{name}.safetensors", "cpu").save(tmp_path / "model")
    _, document, tensors = model_file.read(tmp_path / "model")
    document["architectures"][0] |= change
    model_file.write(tmp_path / "model", document, tensors)
    with pytest.raises(ValueError, match=r"should be torch.float32|lacks|must be an integer"):
        load(tmp_path / "model", "cpu")


def forge_document(document, rng):
    """Replace or drop one value, at a random depth."""
    parent, key = document, rng.choice([*document, "architectures", "columns"])
    while isinstance(child := parent[key], dict | list) and child and rng.random() < 0.85:
        parent, key = (
            child,
            rng.choice(list(child) if isinstance(child, dict) else range(len(child))),
        )
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD)


def forge_tensor(tensors, rng):
    name = rng.choice(sorted(tensors))
    tensor = tensors.pop(name).clone()
    match rng.randrange(8):
        case 0:
            return
        case 1:
            tensor = tensor.to(rng.choice([torch.bool, torch.int8, torch.int64, torch.bfloat16]))
        case 2:
            tensor = rng.choice([tensor[None], tensor.flatten()[1:], torch.empty(2**28, 0)])
        case _ if tensor.numel():
            value = torch.tensor(rng.choice([-1, 0, 1, 5, 2**27, 2**31 - 1, -(2**31), np.nan]))
            tensor.view(-1)[rng.randrange(tensor.numel())] = value.to(tensor.dtype)
    tensors[name] = tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_forged_file_with_a_right_checksum_is_refused_or_works(file, tmp_path, monkeypatch):
    (version, *original), path = model_file.read(file), tmp_path / "model"
    rng, refused = random.Random(0), 0
    rows = fixture_rows(ROWS, load(file, "cpu"), file.name)
    for _ in range(TRIALS):
        document, tensors = copy.deepcopy(original[0]), dict(original[1])
        forge_document(document, rng) if rng.random() < 0.4 else forge_tensor(tensors, rng)
        with monkeypatch.context() as patch:
            patch.setattr(model_file, "FORMAT_VERSION", version)
            model_file.write(path, document, tensors)
        try:
            model = load(path, "cpu")
        except ValueError as error:
            assert str(error).startswith(f"{path} is not a valid model")
            assert not isinstance(error.__cause__, MemoryError)
            assert "allocate" not in str(error)
            refused += 1
            continue
        try:
            assert len(scores(model, rows, offset=0)) == len(rows)
        except ValueError as error:  # the forgery renamed or redefined a column
            assert re.search("column|feature", str(error))
    assert 0 < refused < TRIALS


@pytest.mark.parametrize("text", ["", "{", "[" * 10**5, "3"], ids=len)
def test_a_description_that_is_no_document(text, tmp_path):
    metadata = {"format": model_file.FORMAT, "format_version": "1", "model": text}
    metadata["sha256"] = model_file.checksum(text, {})
    safetensors.torch.save_file({}, tmp_path / "model", metadata)
    with pytest.raises(ValueError, match=r"damaged|not a valid model"):
        load(tmp_path / "model", "cpu")
