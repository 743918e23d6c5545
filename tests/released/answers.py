"""The rows that every stored thing is asked about, and how it is asked."""

import json

import lightgbm
import pandas as pd
import torch

import deeptlf_kernels as dk
from tests.estimators.common import FIXTURES, scores

ROWS = pd.DataFrame(json.loads((FIXTURES / "expected.json").read_bytes())["rows"])
X = torch.tensor([[-1.25, 0, 0.3], [0.5, 5, -2], [torch.nan, 2, 0], [40, torch.nan, 1]])
LABELLED = ["size", "count", "colour", "town"]
# For a booster's own rules. No library refuses these, and their codes are not those of training.
KNOWN = ROWS[LABELLED].assign(
    colour=pd.Categorical(["red", "blue", "red", "blue"], ["red", "blue"]),
    town=pd.Categorical(["town 3", "town 10", "town 8", "town 7"]),
)


class Operators(torch.nn.Module):
    """Every operator, on a forest that is an argument of the program."""

    def forward(self, x, forest):
        bits = dk.unpack(dk.encode(x, forest), forest.n_nodes)
        return torch.cat([bits, dk.leaf_weights(x[:, None]).flatten(1)], dim=1)


def modules(forest):
    """An untrained module of each kind, as a user builds one to take a `state_dict`."""
    return {
        "TreeLinear": dk.TreeLinear(forest, 3),
        "FrozenTreeLinear": dk.TreeLinear(forest, 3).freeze(),
        "NeuroTree": dk.NeuroTree(3, 2, n_trees=2, depth=2),
        "SoftForest": dk.SoftForest(forest, torch.zeros(forest.n_leaves, 1), torch.zeros(1)),
    }


def rows_for(thing, name):
    if name.startswith(("HardForest-", "SoftForest-")):
        return KNOWN[["size", "count"]] if name == "HardForest-forest" else KNOWN
    if list(thing.feature_names_in_) == LABELLED:
        return KNOWN
    rows = ROWS[thing.feature_names_in_]
    is_lightgbm = isinstance(getattr(thing, "estimator_", None), lightgbm.LGBMModel)
    return rows.astype({"town": "category"}) if is_lightgbm else rows


def answers(thing, name):
    """What `thing`, which is stored under `name`, makes of the fixed rows, by method."""
    if isinstance(thing, dk.Forest):
        return {"encode": dk.encode(X, thing).tolist()}
    if isinstance(thing, torch.nn.Module) and "-" not in name:
        return {"forward": thing(X).tolist()}
    rows = rows_for(thing, name)
    if isinstance(thing, torch.nn.Module):
        hard = thing.harden() if isinstance(thing, dk.SoftForest) else thing
        x = thing.to_tensor(rows)
        found = {"to_tensor": x, "forward": thing(x), "predict": hard.predict(rows)}
    elif isinstance(thing, dk.TreeDrivenEncoder):
        found = {key: getattr(thing, key)(rows) for key in ("transform", "apply", "predict_margin")}
    else:
        offset = {"offset": [0.5, 0, -1, 2]} if name == "offset" else {}
        found = {"scores": scores(thing, rows, **offset)}
        if name == "gaussian":
            found["std"] = thing.predict(rows, return_std=True)[1]
    return {method: values.tolist() for method, values in found.items()}
