"""With two pretended GPUs, a call allocates and launches where its tensors are.

The first GPU is the current one. test_device.py asks the same of two real ones.
"""

import ctypes
import types
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import deeptlf_kernels as dk
from tests.forests import random_forest
from tests.kernels.cuda.host import build
from tests.kernels.ops import samples


@pytest.fixture(scope="module")
def gpus():
    """Loading it registers csrc/torch's operators again, as `torch.ops.pretended`."""
    library = ctypes.CDLL(build("pretend", "pretend.so", f"TORCH={Path(torch.__file__).parent}"))
    library.place.argtypes = ctypes.c_int32, ctypes.c_void_p
    library.finish.restype = ctypes.c_char_p
    return library


@pytest.fixture(scope="module")
def calls():
    """Each operator that has a CUDA kernel, with every tensor that it can take."""
    forest = random_forest("categorical", n_trees=3)
    x, grad, bias = torch.ones(5, 7), torch.ones(5, 2), torch.ones(2)
    weight, leaves = torch.ones(forest.n_nodes, 2), torch.ones(forest.n_leaves, 1)
    threshold, sharpness = torch.ones(forest.n_nodes), torch.ones(forest.n_nodes)
    output, player, cover = torch.zeros(3).int(), torch.zeros(7).int(), torch.ones(forest.n_leaves)
    soft = x, forest, threshold, sharpness, leaves
    return {
        "encode": (x, forest),
        "unpack": (dk.encode(x, forest), forest.n_nodes),
        "_tree_lookup": (x, forest, torch.ops.deeptlf._tree_table(forest, weight), 2, bias),
        "_tree_linear_table": (x, forest, weight, bias),
        "_tree_linear_table_backward": (grad, x, forest),
        "_soft_forest_fused": (*soft, output, 2),
        "_soft_forest_fused_backward": (grad, *soft, True, output),
        "leaf_index": (x, forest),
        "_hard_forest_fused": (x, forest, leaves, bias, output, threshold),
        "_hard_forest_fused_backward": (grad, x, forest, output, threshold),
        "_tree_shap_fused": (x, forest, leaves, cover, None, bias, output, player, False),
    }


def test_no_cuda_operator_is_left_out(gpus, calls):
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    ours = {name.split("::")[1] for name in registered if name.startswith("pretended::")}
    assert ours == set(calls)


@pytest.mark.parametrize("device", [0, 1])
def test_cuda_kernels_follow_their_tensors(gpus, calls, device):
    for name, args in calls.items():
        gpus.place(device, None)
        getattr(torch.ops.pretended, name)(*args)
        *events, after = gpus.finish().decode().splitlines()
        wanted = {f"{event} {device}" for event in ("allocation", "launch", "stream")}
        assert set(events) - {f"query {device}"} == wanted, name
        assert after == "current 0", name


def test_a_tensor_on_the_other_gpu_is_refused_before_any_launch(gpus, calls):
    for name, args in calls.items():
        tensors = [a.tests if isinstance(a, dk.Forest) else a for a in args]
        tensors = [t for t in tensors if torch.is_tensor(t)]
        for stray in tensors if len(tensors) > 1 else ():
            gpus.place(1, stray.data_ptr())
            with pytest.raises(RuntimeError, match=r"is on cuda:(\d), but \w+ is on cuda:(?!\1)"):
                getattr(torch.ops.pretended, name)(*args)
            assert b"launch" not in gpus.finish(), name


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need that build")
def test_triton_kernels_follow_their_tensors(monkeypatch):
    """Triton launches on the current device, and keeps what it has compiled for each."""
    pytest.importorskip("triton")
    from deeptlf_kernels.ops.triton import leaf_weights, neurotree, runtime

    current, asked, launches = [0], set(), []

    def exchange(index):
        before, current[0] = current[0], index
        return before

    def properties(device):
        asked.add(device.index)
        return types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)

    def launch(self, *tensors):
        launches.append(self)
        assert {t.device for t in tensors} == {torch.device("cuda", current[0])}

    def passes(index):
        launches.clear(), asked.clear()
        with FakeTensorMode():
            *inputs, grad, nodes, reached = (
                torch.empty(shape, device=f"cuda:{index}")
                for shape in (*shapes, (5, 2), (5, 2, 3), (5, 2, 4))
            )
            results = [neurotree.forward(*inputs), *neurotree.backward(grad, *inputs, True)]
            results += [leaf_weights.forward(nodes), leaf_weights.backward(reached, nodes)]
        assert {t.device.index for t in results} == asked == {index}
        assert current == [0]
        return set(launches)

    shapes = [t.shape for t in samples.neurotree_args()]
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(runtime, "card", runtime.card.__wrapped__)
    monkeypatch.setattr(runtime.Launch, "__call__", launch)
    on_second, on_first = passes(1), passes(0)
    assert len(on_second) == len(on_first) >= 7
    assert not on_second & on_first
