"""What each of test_ranks.py's processes runs: ordinary calls, with nothing said of ranks."""

import os
import pickle
import sys
from pathlib import Path
from unittest import mock

from sklearn.base import clone

from deeptlf_kernels import DeepTLFRegressor, NeuroTreeRegressor
from deeptlf_kernels.estimators.storage import checkpoints
from deeptlf_kernels.estimators.training.spill import Spill
from tests.estimators.common import quick
from tests.estimators.datasets.common import resumable

folder, found = Path(sys.argv[1]), {}

with mock.patch.object(Spill, "add", autospec=True, side_effect=Spill.add) as add:
    found["sorted"] = resumable(folder / "sorted", max_epochs=8, batch_size=64)
found["rows read"] = sum(len(call.args[2]) for call in add.call_args_list)

# The second rank's share has hardly any weight, and so fewer rows than there are steps.
uneven = quick(NeuroTreeRegressor, random_state=None, batch_size=32, max_epochs=8)
found["uneven"] = uneven.fit_dataset(folder / "uneven", "y", sample_weight="weight")
found["one row"] = quick(NeuroTreeRegressor).fit_dataset(folder / "one row", "y")
searching = quick(DeepTLFRegressor, optimizer="LBFGS", dropout=0, n_trees=0, batch_size=1000)
searching.set_params(learning_rate=1, optimizer_params={"line_search_fn": "strong_wolfe"})
found["line search"] = searching.fit_dataset(folder / "uneven", "y", columns=["size", "count"])

try:
    clone(uneven).set_params(random_state=0).fit_dataset(
        folder / "bad", "y", sample_weight="weight", sample_rows=20
    )
except ValueError as error:
    found["error"] = str(error)

write = checkpoints.Checkpoints.write


def stopping(self, index, state):
    write(self, index, state)
    if (index, state["trainer"]["epoch"]) == (1, 2):
        raise InterruptedError


# Each rank is given a folder of its own, as on machines that share no disk.
run = folder / f"run {os.environ['RANK']}"
try:
    with mock.patch.object(checkpoints.Checkpoints, "write", stopping):
        resumable(folder / "sorted", run, max_epochs=8, batch_size=64)
except InterruptedError:
    found["resumed"] = resumable(folder / "sorted", run, max_epochs=8, batch_size=64)

(folder / f"rank {os.environ['RANK']}").write_bytes(pickle.dumps(found))
