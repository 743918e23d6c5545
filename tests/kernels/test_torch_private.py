"""If a release of PyTorch changes a private name, the test that fails here says which."""

import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import deeptlf_kernels as dk
from deeptlf_kernels import torch_private as private

X = torch.arange(6.0).reshape(2, 3)


def test_no_other_module_uses_a_private_name():
    # `torch.ops` holds this package's own operators, and `torch._check` is documented.
    used = re.compile(
        r"\btorch(?!\.ops\.|\._check\()(\.\w+)*(\.| import )_[A-Za-z]"
        r"|\._(parameters|buffers|modules|version|forward_\w*hooks)\b"
    )
    files = Path(dk.__file__).parent.rglob("*.py")
    assert [file.name for file in files if used.search(file.read_text())] == ["torch_private.py"]


def test_below_autograd():
    with private.below_autograd():
        assert not (X.clone().requires_grad_() * 2).requires_grad


def test_after_autograd():
    assert private.AFTER_AUTOGRAD.has(torch.DispatchKey.CPU)
    assert not private.AFTER_AUTOGRAD.has(torch.DispatchKey.AutogradCPU)


def test_n_dispatch_modes():
    assert private.n_dispatch_modes() == 0
    with TorchDispatchMode():
        assert private.n_dispatch_modes() == 1


def test_the_first_step_of_fused_adamw_is_the_learning_rate():
    weight, mean, square = torch.zeros(3, 2)
    rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    tensors = [weight], [torch.tensor([3.0, -5])], [mean], [square], [], [torch.ones(())]
    private.fused_adamw(*tensors, **rates, amsgrad=False, maximize=False)
    torch.testing.assert_close(weight, torch.tensor([-0.1, 0.1]))


def test_functional_tensor_mode():
    assert issubclass(private.FunctionalTensorMode, TorchDispatchMode)


def test_a_batch_dimension_comes_off_and_goes_on():
    def doubled(row):
        assert private.in_transform()
        whole, dim = private.remove_batch_dim(row, level := private.transform_level())
        with private.below_vmap():
            assert whole.movedim(dim, 1).equal(X)
        return private.add_batch_dim(whole * 2, dim, level)

    assert not private.in_transform()
    assert torch.vmap(doubled, 1, 1)(X).equal(X * 2)


def test_outside_transforms():
    def loss(x):
        with private.outside_transforms():
            total = float(X.numpy(force=True).sum())
        return x * total

    assert torch.func.grad(loss)(torch.tensor(1.0)) == 15


def test_a_single_level_function_runs_under_a_transform():
    class Triple(private.SingleLevelFunction):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * 3)

    with private.allow_single_level():
        assert torch.func.grad(Triple.apply)(torch.tensor(1.0)) == 3


def test_in_forward_mode():
    seen = [private.in_forward_mode()]
    torch.vmap(lambda x: seen.append(private.in_forward_mode()) or x)(X)
    torch.func.jvp(lambda x: seen.append(private.in_forward_mode()) or x, (X,), (X,))
    with forward_ad.dual_level():
        seen.append(private.in_forward_mode())
    assert seen == [False, False, True, True]


def test_argument_names():
    assert private.argument_names(torch.ops.deeptlf.encode.default) == ["x", "forest"]


def test_register_namedtuple():
    from torch.utils import _pytree

    spec = _pytree.tree_structure(dk.Forest.from_arrays([0], [0.5], [True]))
    assert "deeptlf_kernels.Forest" in _pytree.treespec_dumps(spec)


def test_run_while_tracing():
    calls = []
    note = private.run_while_tracing(lambda: print(end="") or calls.append(None))
    compiled = torch.compile(lambda x: (note(), x + 1)[1], backend="eager", fullgraph=True)
    assert compiled(compiled(X)).equal(X + 2) and len(calls) == 1


def test_n_writes():
    tensor = X.clone()
    before = private.n_writes(tensor)
    tensor.detach()[0].zero_()
    assert private.n_writes(tensor) > before
    with torch.inference_mode():
        assert private.n_writes(X.clone().zero_()) == 0


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_has_forward_hooks(register):
    module = torch.nn.ReLU()
    assert not private.has_forward_hooks(module)
    getattr(module, register)(print)
    assert private.has_forward_hooks(module)


def test_own_buffers_and_children():
    norm = torch.nn.BatchNorm1d(1)
    assert private.own_buffers(norm)["running_mean"] is norm.running_mean
    assert private.own_children(torch.nn.Sequential(norm)) == {"0": norm}
