"""The library's estimators as the accuracy benchmark runs them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy_rivals import Predictor, Problem
from deeptlf_kernels import Forest, reference
from deeptlf_kernels.estimators.base import Design
from deeptlf_kernels.estimators.deeptlf import DeepTLFClassifier, DeepTLFRegressor
from deeptlf_kernels.estimators.neurotree import NeuroTreeClassifier, NeuroTreeRegressor
from deeptlf_kernels.reference.encode import goes_right


def _fit(classifier: type, regressor: type, problem: Problem, **settings: Any) -> Predictor:
    settings |= {"random_state": 0, "device": "cpu"}
    if problem.classify:
        return classifier(**settings).fit(problem.X, problem.y).predict_proba
    if problem.exposure is None:
        return regressor(**settings).fit(problem.X, problem.y).predict
    model = regressor(loss="poisson", **settings)
    return model.fit(problem.X, problem.y, offset=np.log(problem.exposure)).predict


deeptlf = partial(_fit, DeepTLFClassifier, DeepTLFRegressor)
neurotree = partial(_fit, NeuroTreeClassifier, NeuroTreeRegressor)


def deeptlf_paper(problem: Problem) -> Predictor:
    """The paper's network and optimizer, with the settings of its authors' package."""
    import xgboost as xgb
    from pytorch_optimizer import AdaBelief

    booster = xgb.XGBClassifier if problem.classify else xgb.XGBRegressor
    return deeptlf(
        problem,
        estimator=booster(n_estimators=23, max_depth=4, learning_rate=0.5, n_jobs=problem.threads),
        unique=False,
        center=False,
        use_columns=False,
        hidden_sizes=(128, 128, 128),
        dropout=0.23,
        optimizer=AdaBelief,
        learning_rate=1e-3,
        weight_decay=1e-4,
        weight_averaging=0,
        n_networks=1,
    )


def deeptlf_pytorch(problem: Problem) -> Predictor:
    """`deeptlf_single` in plain PyTorch at its fastest: the bits are made once, and kept."""
    design_of = DeepTLFRegressor._design

    def with_bits(*args: Any) -> Design:
        design = design_of(*args)
        trees = {name.rpartition(".")[2]: tensor for name, tensor in design.state.items()}
        bits = goes_right(design.x, Forest.from_state(trees))
        return design._replace(x=torch.cat([design.x, bits], dim=1))

    def product(x: Tensor, forest: Forest, weight: Tensor, bias: Tensor) -> Tensor:
        return bias.addmm(x[:, -forest.n_nodes :], weight)

    with (
        mock.patch("deeptlf_kernels.estimators.deeptlf.DeepTLFModel._design", with_bits),
        mock.patch("deeptlf_kernels.nn.tree_linear.tree_linear", product),
    ):
        return deeptlf(problem, n_networks=1)


def neurotree_pytorch(problem: Problem) -> Predictor:
    """`neurotree_single`, trained through the operator's plain PyTorch twin."""
    with mock.patch("deeptlf_kernels.nn.networks.neurotree", reference.neurotree):
        return neurotree(problem, n_networks=1)


MODELS: dict[str, Callable[[Problem], Predictor]] = {
    "mlp": partial(deeptlf, n_trees=0),
    "deeptlf_paper": deeptlf_paper,
    "deeptlf": deeptlf,
    "neurotree": neurotree,
    "deeptlf_single": partial(deeptlf, n_networks=1),
    "deeptlf_pytorch": deeptlf_pytorch,
    "neurotree_single": partial(neurotree, n_networks=1),
    "neurotree_pytorch": neurotree_pytorch,
}
