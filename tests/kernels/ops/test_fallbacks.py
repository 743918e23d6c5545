"""Where kernels cannot run: `device="auto"` keeps away, and the twins take rows in blocks."""

import sys
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import deeptlf_kernels as dk
from deeptlf_kernels import _C
from deeptlf_kernels.estimators import settings
from deeptlf_kernels.ops import backend, blocks, device
from tests.forests import random_forest
from tests.kernels.ops import samples

ROWS, OPS = 300, torch.ops.deeptlf


class Largest(TorchDispatchMode):
    """The most elements in any tensor that an operation makes."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = [t.numel() for t in tree_leaves(result) if torch.is_tensor(t)]
        self.elements = max([self.elements, *sizes])
        return result


def on_a_device_without_kernels(op, *args):
    return op.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.MPS), *args)


@pytest.mark.parametrize(
    "name", ["encode", "tree_linear", "neurotree", "soft_forest", "leaf_index", "hard_forest"]
)
def test_a_twin_holds_no_value_for_each_row_and_node(name, monkeypatch):
    torch.manual_seed(0)
    forest, x = random_forest("categorical", n_features=4, edges=False), torch.randn(ROWS, 4)
    args = {
        "encode": [x, forest],
        "tree_linear": samples.tree_linear_args(x, forest),
        "neurotree": samples.neurotree_args(ROWS, trees=8, depth=4),
        "soft_forest": samples.soft_forest_args(x, forest),
        "leaf_index": [x, forest],
        "hard_forest": [x, forest, torch.randn(forest.n_leaves, 2), torch.randn(2)],
    }[name]
    trained = samples.prepared(name, args, "cpu")
    expected = getattr(dk.reference, name)(*trained)
    grad = torch.randn(expected.shape)
    monkeypatch.setattr(blocks, "BLOCK_CELLS", 10_000)
    with Largest() as largest:
        results = [on_a_device_without_kernels(getattr(OPS, name), *args)]
        if name == "tree_linear":
            results += [on_a_device_without_kernels(OPS._tree_linear_backward, grad, x, forest)]
        elif name == "hard_forest":
            backward = OPS._hard_forest_backward
            results += [on_a_device_without_kernels(backward, grad, x, forest, None, None)]
        elif samples.TRAINED[name]:
            backward = getattr(OPS, f"_{name}_backward")
            results += on_a_device_without_kernels(backward, grad, *args, True)
    assert largest.elements <= 10_000 < ROWS * min(forest.n_nodes, 8 * 15)
    inputs = [trained[index] for index in samples.TRAINED[name]][: len(results) - 1]
    gradients = torch.autograd.grad(expected, inputs, grad) if inputs else ()
    samples.assert_near(results, [expected.detach(), *gradients], 1e-5)


@pytest.mark.parametrize("game", ["cover", "pairs", "background"])
def test_tree_shaps_twin_takes_rows_and_background_in_blocks(game, monkeypatch):
    forest = random_forest(n_trees=3, n_features=4, edges=False)
    args = samples.tree_shap_args(torch.randn(60, 4), forest, game)
    monkeypatch.setattr(blocks, "BLOCK_CELLS", 2000)
    with Largest() as largest:
        found = on_a_device_without_kernels(OPS.tree_shap, *args)
    assert largest.elements <= max(2000, found.numel()) < 60 * forest.n_leaves * 4
    torch.testing.assert_close(found, dk.tree_shap(*args))


@pytest.mark.parametrize("name", ["leaf_weights", "neurotree"])
def test_soft_trees_train_without_triton(name, monkeypatch):
    monkeypatch.setattr(backend, "TRITON_ON_CPU", True)
    monkeypatch.setattr(backend, "has_triton", lambda device: False)
    monkeypatch.setattr(blocks, "BLOCK_CELLS", 100)
    samples.assert_matches_twin(name, samples.sample(name, rows=70), "cpu")


@pytest.fixture
def pretended_gpu(monkeypatch):
    """A T4 whose trial launches are real calls, on the CPU."""
    pytest.importorskip("triton")
    real = device._try
    monkeypatch.setattr(device, "_try", lambda _: real(torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(_C, "has_cuda", True)
    device._serves.cache_clear()
    yield
    device._serves.cache_clear()


@pytest.mark.usefixtures("pretended_gpu")
@pytest.mark.filterwarnings("error")
def test_auto_takes_a_gpu_on_which_both_kinds_of_kernel_run():
    assert settings.device("auto") == torch.device("cuda")
    assert device.auto_device(1) == torch.device("cuda:1")


def raising(message):
    def launch(*args):
        raise RuntimeError(message)

    return launch


@pytest.mark.usefixtures("pretended_gpu")
@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (_C, "has_cuda", False, "built without CUDA"),
        (torch.cuda, "get_device_capability", lambda device: (7, 0), "capability 7.5"),
        (torch.version, "hip", "7.0", "NVIDIA GPU"),
        (sys, "triton", None, "Triton is not installed"),
        (device, "unpack", raising("the driver is too old"), "RuntimeError: the driver is"),
        (device, "leaf_weights", raising("Failed to find C compiler"), "find C compiler"),
        (device, "leaf_weights", lambda nodes: torch.zeros(2), "wrong results"),
    ],
)
def test_auto_says_once_why_it_takes_the_cpu(owner, name, value, reason, monkeypatch):
    if owner is sys:
        monkeypatch.setitem(sys.modules, name, value)
    else:
        monkeypatch.setattr(owner, name, value)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert device.auto_device() == device.auto_device() == torch.device("cpu")
    assert [reason in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_auto_is_silent_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device.auto_device() == torch.device("cpu")
