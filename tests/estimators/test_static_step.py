"""The step that a GPU runs neither waits for it nor depends on the rows, as a CUDA graph needs."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from deeptlf_kernels import DeepTLFClassifier, DeepTLFRegressor, NeuroTreeRegressor
from deeptlf_kernels.estimators.networks import deeptlf, neurotree
from deeptlf_kernels.estimators.training.loop import Trainer

from .common import quick, table


def waits(op, arguments):
    if op is torch.ops.aten.index.Tensor:  # only a mask must be counted
        return any(index and index[1] == torch.bool for index in arguments[1])
    return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        plain = tree_map_only(torch.Generator, type, (args, kwargs))
        self.seen.append((op, tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), plain)))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (DeepTLFClassifier, {}),
        (DeepTLFRegressor, {"monotonic_cst": {"size": 1}}),
        (NeuroTreeRegressor, {"n_layers": 2}),
        *((DeepTLFRegressor, {"loss": loss}) for loss in ("gaussian", "quantile", "tweedie")),
    ],
)
def test_steps_make_the_same_calls_and_read_nothing_back(kind, settings, monkeypatch):
    steps, step = [], Trainer._step

    def recorded(*arguments):
        with Calls() as calls:
            result = step(*arguments)
        steps.append(calls.seen)
        return result

    monkeypatch.setattr(Trainer, "_step", recorded)
    for module in (deeptlf, neurotree):
        monkeypatch.setattr(module, "serves", lambda _: False)
    X, signal = table(256)
    model = quick(kind, max_epochs=1, batch_size=64, validation_fraction=0, **settings)
    model.fit(X, np.digitize(signal, [-0.5, 0.5]))

    _, second, third, fourth = steps  # the first warms up, as it would before a capture
    assert second == third == fourth
    ops = {op for op, _ in second}
    assert torch.ops.aten._fused_adamw_.default in ops
    assert torch.ops.aten.lift_fresh.default not in ops  # a tensor from the host
    assert not [op for op, arguments in second if waits(op, arguments[0])]
