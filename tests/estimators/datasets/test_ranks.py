"""Two real processes under torchrun, on loopback."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.estimators.common import scores

from .common import frame, labelled, resumable, write


def run_ranks(folder):
    rows = frame(900)
    write(labelled(1501), folder / "sorted", row_group_size=None)
    write(rows.assign(weight=np.arange(900) < 453), folder / "uneven")
    write(rows[:1], folder / "one row")
    write(rows.assign(weight=np.where(rows.index == 877, -1, 1)), folder / "bad")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [*command, "-m", "tests.estimators.datasets.worker", folder],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        check=True,
        timeout=900,
    )
    return [pickle.loads((folder / f"rank {rank}").read_bytes()) for rank in (0, 1)]


def test_two_ranks(tmp_path):
    ranks, test = run_ranks(tmp_path), frame(300, 1)
    assert [found["rows read"] for found in ranks] == [750, 751]
    for name in ("sorted", "uneven", "one row", "line search", "resumed"):
        first, second = (found[name] for found in ranks)
        assert_array_equal(scores(first, test), scores(second, test))
        assert first.history_ == second.history_

    # Alone, the second rank would never see the lowest class, nor the first the highest.
    found, classes = ranks[1], labelled(300, 1)
    assert found["sorted"].score(classes, classes.y) > 0.8
    assert found["uneven"].score(test, test.y) > 0.7
    assert found["line search"].score(test, test.y) > 0.4
    assert_array_equal(scores(found["resumed"], test), scores(found["sorted"], test))
    alone = resumable(tmp_path / "sorted", tmp_path / "run 0", max_epochs=8, batch_size=64)
    assert_allclose(scores(alone, test), scores(found["resumed"], test), atol=1e-5)
    for each in ranks:
        assert "sample_weight must not be negative" in each["error"]
