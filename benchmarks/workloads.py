"""Each operator at a given shape, beside the other ways to get its result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import deeptlf_kernels as dk
from deeptlf_kernels import Forest, reference
from deeptlf_kernels.forest.flatten import SourceTrees, flatten
from deeptlf_kernels.reference.encode import goes_right
from deeptlf_kernels.reference.soft_forest import by_levels, levels_of

from .measure import Call


@dataclass
class Workload:
    """`calls` has "kernel" and its rivals, which must agree with it. `others` need not."""

    calls: dict[str, Callable[[], Sequence[Tensor]]]
    operations: float  # the least arithmetic, a multiply-add counting as two
    bytes_moved: float  # the inputs and the results, once each
    others: dict[str, Call] = field(default_factory=dict)
    forwards: dict[str, Call] = field(default_factory=dict)  # the first pass alone


@dataclass
class Table:
    x: Tensor
    forest: Forest
    booster: Any = None

    def rows(self, count: int) -> Tensor:
        return self.x.repeat(-(-count // len(self.x)), 1)[:count]


def generated(features: int, trees: int, depth: int, device: str) -> Table:
    """Normal rows, and complete random trees with up to 255 thresholds a feature."""
    rng, size = np.random.default_rng(0), 2 ** (depth + 1) - 1
    left = np.tile(np.where(np.arange(size) < size // 2, 2 * np.arange(size) + 1, -1), trees)
    source = SourceTrees(
        tree_start=size * np.arange(trees + 1),
        left=left,
        right=np.where(left < 0, -1, left + 1),
        feature=rng.integers(features, size=len(left)),
        threshold=rng.choice(rng.normal(size=255), len(left)),
        default_left=np.zeros(len(left), bool),
        n_features=features,
    )
    x = torch.from_numpy(rng.standard_normal((16_384, features), np.float32))
    return Table(x.to(device), flatten(source)[0].to(device))


@functools.cache
def fitted(directory: str, name: str, trees: int, depth: int, device: str) -> Table:
    """A real table and the XGBoost forest fitted on it."""
    import xgboost

    from .datasets import load

    data = load(directory, name)
    x = np.ascontiguousarray(data.X.to_numpy(np.float32))
    objective = "binary:logistic" if data.task == "binary" else "reg:squarederror"
    options = {"max_depth": depth, "eta": 0.1, "objective": objective}
    booster = xgboost.train(options, xgboost.DMatrix(x, data.y), trees)
    return Table(torch.tensor(x, device=device), Forest.from_model(booster).to(device), booster)


def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def _forward_only(forms: dict[str, Any], *args: Any) -> dict[str, Any]:
    return {name: lambda form=form: [form(*args)] for name, form in forms.items()}


def _both_passes(
    forms: dict[str, Callable[..., Tensor]], inputs: list[Tensor], shape: Sequence[int], work: float
) -> Workload:
    """Every input gets a gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    grad = torch.randn(shape, device=inputs[0].device)

    def run(form: Callable[..., Tensor]) -> list[Tensor]:
        out = form(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    return Workload(
        {name: functools.partial(run, form) for name, form in forms.items()},
        operations=work,
        bytes_moved=2 * sum(tensor.nbytes for tensor in (grad, *inputs)),
        forwards={name: functools.partial(form, *inputs) for name, form in forms.items()},
    )


def _forms(kernel: Callable[..., Tensor], twin: Callable[..., Tensor]) -> dict[str, Any]:
    return {"kernel": kernel, "eager": twin, "compiled": _compiled(twin)}


def encode(table: Table, rows: int) -> Workload:
    x, forest = table.rows(rows), table.forest
    calls = _forward_only(_forms(dk.encode, reference.encode), x, forest)
    others: dict[str, Call] = {"eager, to bools": lambda: goes_right(x, forest)}
    if table.booster is not None and x.is_cpu:
        table.booster.set_param({"nthread": torch.get_num_threads()})
        others["xgboost"] = functools.partial(table.booster.inplace_predict, x.numpy())
    bits = rows * forest.n_nodes
    return Workload(calls, 2 * bits, x.nbytes + bits / 8, others)


def unpack(table: Table, rows: int) -> Workload:
    words, n_nodes = dk.encode(table.rows(rows), table.forest), table.forest.n_nodes
    calls = _forward_only(_forms(dk.unpack, reference.unpack), words, n_nodes)
    return Workload(calls, rows * n_nodes, words.nbytes + 4 * rows * n_nodes)


def tree_linear(table: Table, rows: int, outputs: int) -> Workload:
    x, forest = table.rows(rows), table.forest
    words = dk.encode(x, forest)
    bits = functools.cache(lambda: dk.unpack(words, forest.n_nodes))
    forms = _forms(
        functools.partial(dk.tree_linear, x, forest),
        lambda weight, bias: reference.tree_linear(x, forest, weight, bias),
    )
    forms["dense"] = lambda weight, bias: bias.addmm(bits(), weight)
    if x.is_cuda:
        forms["unpack, dense"] = lambda w, bias: bias.addmm(dk.unpack(words, forest.n_nodes), w)
    weight = torch.randn(forest.n_nodes, outputs, device=x.device)
    additions = 2 * outputs * (rows * len(forest.groups) + forest.n_nodes)
    return _both_passes(forms, [weight, weight[0].clone()], (rows, outputs), additions)


def leaf_weights(rows: int, trees: int, depth: int, device: str) -> Workload:
    nodes = torch.rand(rows, trees, 2**depth - 1, device=device)
    forms = _forms(dk.leaf_weights, reference.leaf_weights)
    return _both_passes(forms, [nodes], (rows, trees, 2**depth), 8 * nodes.numel())


def neurotree(
    rows: int,
    features: int,
    trees: int,
    depth: int,
    outputs: int,
    device: str,
    oblivious: bool = False,
) -> Workload:
    layer = dk.NeuroTree(features, outputs, trees, depth, oblivious, device=device)
    inputs = [torch.randn(rows, features, device=device), *layer.parameters()]
    # One product forward and two backward, for the gates and for the leaves.
    products = 6 * rows * (layer.weight.numel() + layer.leaves.numel())
    return _both_passes(
        _forms(dk.neurotree, reference.neurotree), inputs, (rows, outputs), products
    )


def soft_forest(table: Table, rows: int, outputs: int) -> Workload:
    x, forest, levels = table.rows(rows), table.forest, levels_of(table.forest)
    forms = _forms(
        lambda x, *parameters: dk.soft_forest(x, forest, *parameters),
        lambda x, *parameters: by_levels(x, forest, levels, *parameters),
    )
    sharpness = 4 / table.x.std(0)[forest.feature]
    leaves = torch.randn(forest.n_leaves, outputs, device=x.device)
    # About 20 for a sigmoid, and 16 for the tree around it.
    work = rows * (36 * forest.n_nodes + 6 * leaves.numel())
    return _both_passes(forms, [x, forest.threshold, sharpness, leaves], (rows, outputs), work)


def check(workload: Workload) -> None:
    """Raise unless every rival gives the kernel's results."""
    ours = workload.calls["kernel"]()
    for name, call in workload.calls.items():
        for mine, theirs in zip(ours, call(), strict=True):
            slack = 2e-4 * float(theirs.abs().max()) if theirs.is_floating_point() else 0
            message = f"{name}: {{}}".format
            torch.testing.assert_close(mine, theirs, rtol=0, atol=slack, msg=message)
