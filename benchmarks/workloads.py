"""Each operator at a given shape, beside the other ways to get its result."""

import functools
import json
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import deeptlf_kernels as dk
from deeptlf_kernels import Forest, reference
from deeptlf_kernels.reference.soft_forest import by_levels, levels_of

from . import measure
from .measure import Call


@dataclass
class Workload:
    """`calls` has "kernel" and its rivals, which must agree with it. `others` need not."""

    calls: dict[str, Callable[[], Sequence[Tensor]]]
    operations: float  # the least arithmetic, a multiply-add counting as two
    bytes_moved: float  # the inputs and the results, once each
    others: dict[str, Call] = field(default_factory=dict)
    forwards: dict[str, Call] = field(default_factory=dict)  # the first pass alone
    tensor_cores: bool = False  # on a GPU, the arithmetic is matrix products
    inputs: Sequence[Any] = ()  # the operator's arguments, where a tree library could take them

    def floors(self, device: str) -> dict[str, float]:
        """The seconds that the machine needs for the arithmetic alone, and the memory alone."""
        rate = measure.flops(device, self.tensor_cores and device == "cuda")
        memory = measure.seconds_to_move(self.bytes_moved, device)
        return {"arithmetic": self.operations / rate, "memory": memory}


@dataclass
class Case:
    name: str
    make: Callable[[], Workload]
    # The least speed-up over each rival, if there is a target. No rivals stands for all of them.
    targets: dict[str, float] = field(default_factory=dict)
    rivals: Sequence[str] = ()
    most_seconds: float | None = None
    libraries: Sequence[str] = ()  # those of gpu_rivals.py

    def workload(self) -> Workload:
        workload = self.make()
        if self.rivals:
            workload.calls = {name: workload.calls[name] for name in ("kernel", *self.rivals)}
            workload.others = {}
        return workload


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
    feature = rng.integers(features, size=(trees, size))
    threshold = rng.choice(rng.normal(size=255), (trees, size))
    x = torch.from_numpy(rng.standard_normal((16_384, features), np.float32))
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        file.write(json.dumps(xgboost_model(feature, threshold, features)))
        file.flush()
        return Table(x.to(device), Forest.from_file(file.name).to(device))


def xgboost_model(
    feature: np.ndarray, threshold: np.ndarray, features: int, cover: np.ndarray | None = None
) -> dict[str, Any]:
    """What XGBoost would store for complete trees, given as `[trees, nodes]` in heap order.

    A leaf's threshold is its value, and `cover` is `[trees, leaves]`.
    """
    count, size = feature.shape
    inner, outer = range(size // 2), [-1] * (size // 2 + 1)
    levels = [np.ones((count, len(outer))) if cover is None else cover]
    while levels[0].shape[1] > 1:
        levels.insert(0, levels[0][:, ::2] + levels[0][:, 1::2])
    no_sets = ("categories", "categories_nodes", "categories_segments", "categories_sizes")
    sizes = {"num_nodes": size, "num_deleted": 0, "num_feature": features, "size_leaf_vector": 1}
    shape: dict[str, Any] = {name: [] for name in no_sets} | {
        "tree_param": {name: str(value) for name, value in sizes.items()},
        "left_children": [2 * node + 1 for node in inner] + outer,
        "right_children": [2 * node + 2 for node in inner] + outer,
        "parents": [2**31 - 1] + [node // 2 for node in range(size - 1)],
        **dict.fromkeys(("default_left", "split_type"), [0] * size),
        **dict.fromkeys(("base_weights", "loss_changes"), [0.0] * size),
    }
    own = {
        "split_indices": feature,
        "split_conditions": threshold,
        "sum_hessian": np.hstack(levels),
    }
    trees = [
        shape | {"id": t} | {name: values[t].tolist() for name, values in own.items()}
        for t in range(count)
    ]
    rounds = {"num_trees": str(count), "num_parallel_tree": "1"}
    model = {"trees": trees, "tree_info": [0] * count, "gbtree_model_param": rounds}
    learner = {
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {"num_feature": str(features), "num_class": "0", "base_score": "0"},
        "objective": {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}},
        "attributes": {},
    }
    return {"learner": learner, "version": [2, 1, 0]}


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


def _on_rows(name: str, x: Tensor, forest: Forest, *others: Tensor) -> dict[str, Any]:
    """An operator's forms. Eager PyTorch takes the rows in blocks that need a few gigabytes."""
    twin, step = getattr(reference, name), 2**27 // forest.n_nodes

    def in_blocks(x: Tensor, *others: Any) -> Tensor:
        return torch.cat([twin(block, *others) for block in x.split(step)])

    forms = _forms(getattr(dk, name), twin) | {"eager": twin if len(x) <= step else in_blocks}
    return _forward_only(forms, x, forest, *others)


def _to_bools(x: Tensor, forest: Forest) -> Tensor:
    value = x.gather(1, forest.feature.long().expand(len(x), -1))
    return (value >= forest.threshold) | value.isnan() & ~forest.default_left


def encode(table: Table, rows: int) -> Workload:
    x, forest = table.rows(rows), table.forest
    calls = _on_rows("encode", x, forest)
    others: dict[str, Call] = {"eager, to bools": lambda: _to_bools(x, forest)}
    if table.booster is not None and x.is_cpu:
        table.booster.set_param({"nthread": torch.get_num_threads()})
        others["xgboost"] = functools.partial(table.booster.inplace_predict, x.numpy())
    bits = rows * forest.n_nodes
    return Workload(calls, 2 * bits, x.nbytes + bits / 8, others)


def _steps(forest: Forest, rows: int) -> float:
    """The nodes that the rows meet, if the trees are balanced."""
    return rows * forest.n_trees * math.log2(forest.n_leaves / forest.n_trees)


def leaf_index(table: Table, rows: int) -> Workload:
    x, forest = table.rows(rows), table.forest
    calls = _on_rows("leaf_index", x, forest)
    return Workload(calls, 2 * _steps(forest, rows), x.nbytes + 4 * rows * forest.n_trees)


def hard_forest(table: Table, rows: int) -> Workload:
    x, forest = table.rows(rows), table.forest
    inputs = x, forest, torch.randn(forest.n_leaves, 1, device=x.device)
    calls = _on_rows("hard_forest", *inputs)
    return Workload(calls, 2 * _steps(forest, rows), x.nbytes + 4 * rows, inputs=inputs)


def tree_shap(table: Table, rows: int) -> Workload:
    """By cover. benchmarks/explanations.py has the tree libraries' own, and the other games."""
    x, forest = table.rows(rows), table.forest
    leaves, cover = torch.randn(forest.n_leaves, 1).to(x.device), torch.rand(forest.n_leaves)
    depth = forest.extent.shape[1]

    def eager(x: Tensor, *others: Any) -> Tensor:
        blocks = x.split(2**25 // (forest.n_leaves * depth))
        return torch.cat([reference.tree_shap(block, *others) for block in blocks])

    inputs = x, forest, leaves, cover.to(x.device)
    calls = _forward_only({"kernel": dk.tree_shap, "eager": eager}, *inputs)
    # At each point of the quadrature, a node takes two products, a sum and two multiply-adds.
    work = 7 * rows * forest.n_nodes * ((depth + 1) // 2)
    return Workload(calls, work, 2 * x.nbytes, inputs=inputs)


def leaf_embedding(table: Table, rows: int, outputs: int) -> Workload:
    """`hard_forest` with a trained vector in each leaf."""
    x, forest = table.rows(rows), table.forest
    forms = _forms(
        functools.partial(dk.hard_forest, x, forest),
        lambda leaves: reference.hard_forest(x, forest, leaves),
    )
    leaves = torch.randn(forest.n_leaves, outputs, device=x.device)
    work = 2 * _steps(forest, rows) + 2 * rows * forest.n_trees * outputs
    return _both_passes(forms, [leaves], (rows, outputs), work)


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
    forms["unpack, dense"] = lambda w, bias: bias.addmm(dk.unpack(words, forest.n_nodes), w)
    weight = torch.randn(forest.n_nodes, outputs, device=x.device)
    additions = 2 * outputs * (rows * len(forest.feature.unique()) + forest.n_nodes)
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
    forms = _forms(dk.neurotree, reference.neurotree)
    return replace(_both_passes(forms, inputs, (rows, outputs), products), tensor_cores=True)


def ensemble(members: int, rows: int, features: int, trees: int, device: str) -> Workload:
    """`vmap` over stacked `NeuroTree`s that share their rows, beside a loop over them."""
    layers = [dk.NeuroTree(features, 1, trees, device=device) for _ in range(members)]
    x, grad = torch.randn(rows, features).to(device), torch.randn(members, rows, 1).to(device)
    state = torch.func.stack_module_state(layers)[0]
    mapped = torch.vmap(lambda tensors: torch.func.functional_call(layers[0], tensors, x))
    apart = [weight for layer in layers for weight in layer.parameters()]

    def run(out: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        torch.autograd.grad(out, weights, grad)
        return [out.detach()]

    calls: dict[str, Callable[[], Sequence[Tensor]]] = {
        "kernel": lambda: run(mapped(state), [*state.values()]),
        "loop": lambda: run(torch.stack([layer(x) for layer in layers]), apart),
    }
    products = 4 * rows * (state["weight"].numel() + state["leaves"].numel())
    return Workload(calls, products, 2 * sum(each.nbytes for each in (x, grad, *apart)))


def soft_forest(table: Table, rows: int, outputs: int) -> Workload:
    # The public twin reads the trees at each call, so it is slower, and cannot be compiled.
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


def soft_prediction(table: Table, rows: int) -> Workload:
    """The first pass of `soft_forest` alone, as the Hybrid's booster runs it."""
    whole = soft_forest(table, rows, 1)
    calls = _forward_only({name: torch.no_grad()(call) for name, call in whole.forwards.items()})
    return Workload(calls, 24 * rows * table.forest.n_nodes, whole.bytes_moved / 2)


def check(workload: Workload) -> None:
    """Raise unless every rival gives the kernel's results."""
    ours = workload.calls["kernel"]()
    for name, call in workload.calls.items():
        for mine, theirs in zip(ours, call(), strict=True):
            slack = 2e-4 * float(theirs.abs().max()) if theirs.is_floating_point() else 0
            message = f"{name}: {{}}".format
            torch.testing.assert_close(mine, theirs, rtol=0, atol=slack, msg=message)
