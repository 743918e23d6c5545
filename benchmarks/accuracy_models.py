"""The library's estimators as the accuracy benchmark runs them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy_rivals import Predictor, Problem
from deeptlf_kernels import Forest, reference
from deeptlf_kernels.estimators.deeptlf import DeepTLFClassifier, DeepTLFRegressor
from deeptlf_kernels.estimators.hybrid import (
    FAMILIES,
    HybridClassifier,
    HybridModel,
    HybridRegressor,
    blend,
)
from deeptlf_kernels.estimators.neurotree import NeuroTreeClassifier, NeuroTreeRegressor
from deeptlf_kernels.fitting.run import Fitting, Member
from deeptlf_kernels.reference.encode import goes_right
from deeptlf_kernels.training.batches import Batch


def _fit(classifier: type, regressor: type, problem: Problem, **settings: Any) -> Any:
    settings |= {"random_state": 0, "device": "cpu"}
    if problem.classify:
        return classifier(**settings).fit(problem.X, problem.y).predict_proba
    if problem.exposure is None:
        return regressor(**settings).fit(problem.X, problem.y).predict
    model = regressor(loss="poisson", **settings)
    return model.fit(problem.X, problem.y, offset=np.log(problem.exposure)).predict


deeptlf = partial(_fit, DeepTLFClassifier, DeepTLFRegressor)
neurotree = partial(_fit, NeuroTreeClassifier, NeuroTreeRegressor)


class Hybrid:
    """The default Hybrid, with what its fit saw, so that other blends need no other fit."""

    def __init__(self, problem: Problem) -> None:
        self.seconds = dict.fromkeys(FAMILIES, 0.0)
        train, weigh = HybridModel._member, HybridModel._weigh

        def timed(model: HybridModel, fold: Any, family: str) -> Member:
            start = time.process_time()
            member = train(model, fold, family)
            self.seconds[family] += time.process_time() - start
            return member

        def noted(model: HybridModel, run: Fitting, outputs: Tensor, rows: Batch) -> None:
            self.members, self.outputs, self.rows = run.members, outputs, rows
            weigh(model, run, outputs, rows)

        with mock.patch.multiple(HybridModel, _member=timed, _weigh=noted):
            self.predict = _fit(HybridClassifier, HybridRegressor, problem)
        self.model = self.predict.__self__

    def __call__(self, X: Any) -> np.ndarray:
        return self.predict(X)

    def ablations(self, X: Any) -> Iterator[tuple[str, np.ndarray, dict[str, float]]]:
        """Each family alone, and each left out, weighted afresh on the out-of-fold outputs."""
        families = list(dict.fromkeys(m.architecture["family"] for m in self.members))
        target, x = self.model._fitted.target, self.model.to_tensor(X)
        with torch.no_grad():
            inputs = (x, *self.model.module_.normalizer(x))
            outputs = torch.stack([m.network.double().eval()(*inputs) for m in self.members], 2)
        outputs = outputs.unflatten(2, (-1, len(families))).mean(2).numpy()

        def predict(kept: list[int]) -> np.ndarray:
            output = outputs[:, :, kept] @ blend(target.loss, self.outputs[:, :, kept], self.rows)
            answer = target.margin(output, 0), output
            with mock.patch.object(self.model, "_outputs", return_value=answer):
                return self.predict(X)

        for k, family in enumerate(families):
            weight = self.model.weights_.get(family, 0)
            facts = {"fit_cpu_s": self.seconds[family], "weight": weight}
            yield f"only_{family}", predict([k]), facts
            if others := [j for j in range(len(families)) if j != k]:
                yield f"without_{family}", predict(others), {}


def deeptlf_paper(problem: Problem) -> Predictor:
    """The paper's network and optimizer, with the settings of its authors' package."""
    import xgboost as xgb
    from pytorch_optimizer import AdaBelief

    booster = xgb.XGBClassifier if problem.classify else xgb.XGBRegressor
    return deeptlf(
        problem,
        estimator=booster(n_estimators=23, max_depth=4, learning_rate=0.5, n_jobs=problem.threads),
        unique=False,
        normalize=False,
        use_columns=False,
        hidden_sizes=(128, 128, 128),
        activation="swish",
        dropout=0.23,
        optimizer=AdaBelief,
        learning_rate=1e-3,
        weight_decay=1e-4,
        weight_averaging=0,
        n_networks=1,
    )


def deeptlf_pytorch(problem: Problem) -> Predictor:
    """`deeptlf_single` in plain PyTorch at its fastest: the bits are made once, and kept."""
    train, pending = Fitting.train, []

    def set_aside(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        pending.append(inputs[0])
        return inputs[1:]

    def product(x: Tensor, forest: Forest, weight: Tensor, bias: Tensor) -> Tensor:
        return bias.addmm(pending.pop().float(), weight)

    def on_bits(run: Fitting, member: Any, *rest: Any) -> None:
        inputs, forest = run.table.inputs, member.network.bits.forest.get()
        bits = torch.cat([goes_right(x, forest).to(torch.uint8) for x in inputs[0].split(256)])
        run.table = run.table._replace(inputs=(bits, *inputs))
        with (
            member.network.register_forward_pre_hook(set_aside),
            mock.patch("deeptlf_kernels.networks.networks.tree_linear", product),
        ):
            train(run, member, *rest)

    with mock.patch.object(Fitting, "train", on_bits):
        return deeptlf(problem, n_networks=1)


def neurotree_pytorch(problem: Problem) -> Predictor:
    """`neurotree_single`, trained through the operator's plain PyTorch twin."""
    with mock.patch("deeptlf_kernels.networks.networks.neurotree", reference.neurotree):
        return neurotree(problem, n_networks=1)


MODELS: dict[str, Callable[[Problem], Predictor]] = {
    "mlp": partial(deeptlf, n_trees=0),
    "deeptlf_paper": deeptlf_paper,
    "deeptlf": deeptlf,
    "neurotree": neurotree,
    "hybrid": Hybrid,
    "deeptlf_single": partial(deeptlf, n_networks=1),
    "deeptlf_pytorch": deeptlf_pytorch,
    "neurotree_single": partial(neurotree, n_networks=1),
    "neurotree_pytorch": neurotree_pytorch,
}
