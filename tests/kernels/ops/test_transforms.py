"""`torch.func` gives the twin's answers, and `vmap` and `grad` get them from the kernels."""

from functools import partial

import pytest
import torch
from torch.func import grad, hessian, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import deeptlf_kernels as dk
from tests.forests import random_forest
from tests.kernels.ops.samples import DIFFERENTIABLE, TRAINED, sample

every = pytest.mark.parametrize("name", TRAINED)
differentiable = pytest.mark.parametrize("name", DIFFERENTIABLE)


def constants(name, device="cpu", **options):
    return [a.detach() if torch.is_tensor(a) else a for a in sample(name, device, **options)]


def stacked(args, places, dim=0, size=3):
    """Members that differ in `places`: the arguments and dimensions of `vmap`, and one by one."""
    members = [
        [a.roll(k, 0) if i in places else a for i, a in enumerate(args)] for k in range(size)
    ]
    joined = [
        torch.stack([member[i] for member in members], dim) if i in places else a
        for i, a in enumerate(args)
    ]
    return joined, tuple(dim if i in places else None for i in range(len(args))), members


def choices(name):
    """Rows, each parameter, all parameters, and everything."""
    parameters = {*TRAINED[name]} - {0}
    return [p for p in ({0}, *({i} for i in parameters), parameters, {0, *parameters}) if p]


def loss(function):
    return lambda *args: function(*args).sin().sum()


def operations(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


@every
@pytest.mark.parametrize("dim", [0, -1])
def test_vmap_equals_a_loop(device, name, dim):
    for places in choices(name):
        args, dims, members = stacked(constants(name, device), places, dim)
        expected = torch.stack([getattr(dk.reference, name)(*member) for member in members])
        assert_close(vmap(getattr(dk, name), dims)(*args), expected)


@every
def test_vmap_of_nothing(name):
    for places in choices(name):
        args, dims, members = stacked(constants(name), places)
        args = [a[:0] if i in places else a for i, a in enumerate(args)]
        out = vmap(getattr(dk, name), dims)(*args)
        assert out.shape == (0, *getattr(dk, name)(*members[0]).shape)


@every
def test_nested_vmaps(name):
    for inner in choices(name):
        args, dims, members = stacked(constants(name), inner)
        op, twin = getattr(dk, name), getattr(dk.reference, name)
        twice = torch.stack([args[0], args[0].flip(-1)])
        found = vmap(lambda x, f=vmap(op, dims), rest=args[1:]: f(x, *rest))(twice)  # noqa: B008
        assert_close(found[1], torch.stack([twin(x.flip(-1), *rest) for x, *rest in members]))


@pytest.mark.parametrize("threads", [1, 2])
def test_stacked_neurotrees_make_one_call_a_pass(set_threads, threads):
    set_threads(threads)
    args, dims, members = stacked(constants("neurotree", rows=70), {1, 2, 3})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = vmap(grad(loss(dk.neurotree), (1, 2, 3)), dims)(*args)
    calls = [event.name for event in profile.events() if event.name.endswith("_cpu")]
    assert calls == ["deeptlf::_neurotree_cpu", "deeptlf::_neurotree_backward_cpu"]
    each = [grad(loss(dk.reference.neurotree), (1, 2, 3))(*member) for member in members]
    assert_close(found, tuple(map(torch.stack, zip(*each, strict=True))))


def test_stacked_neurotrees_under_other_transforms():
    (x, *parameters), dims, _ = stacked(constants("neurotree", dtype=torch.float64), {1, 2, 3})
    ours, twin = (
        lambda x, f=f: vmap(f, dims)(x, *parameters) for f in (dk.neurotree, dk.reference.neurotree)
    )
    assert_close(hessian(loss(ours))(x), hessian(loss(twin))(x))
    assert_close(jacrev(grad(loss(ours)))(x), hessian(loss(twin))(x))
    torch.compiler.reset()
    compiled = torch.compile(loss(ours), fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(x.requires_grad_()), x)[0], grad(loss(twin))(x))


def test_vmap_over_forests():
    forests = [dk.Forest.from_arrays([0, 1], [t, -t], [True, False]) for t in (0.5, 1.0)]
    x, both = torch.randn(9, 2), tree_map(lambda *fields: torch.stack(fields), *forests)
    expected = torch.stack([dk.encode(x, forest) for forest in forests])
    assert_close(vmap(partial(dk.encode, x))(both), expected)


@differentiable
def test_gradients_of_members(device, name):
    op, twin, trained = getattr(dk, name), getattr(dk.reference, name), TRAINED[name]
    for places in choices(name):
        args, dims, members = stacked(constants(name, device), places)
        each = [grad(loss(twin), trained)(*member) for member in members]
        expected = tuple(map(torch.stack, zip(*each, strict=True)))
        assert_close(vmap(grad(loss(op), trained), dims)(*args), expected)

        wanted = [args[i].requires_grad_() for i in trained]
        totals = [e if i in places else e.sum(0) for i, e in zip(trained, expected, strict=True)]
        assert_close(torch.autograd.grad(loss(vmap(op, dims))(*args), wanted), totals)


@differentiable
def test_vmap_and_grad_reach_the_kernels(name):
    args, dims, _ = stacked(constants(name, rows=300), {0, *TRAINED[name]})
    plain = {"aten::sigmoid", "aten::gather", "aten::split_with_sizes"}
    ours, twins = (
        operations(lambda f=f: vmap(grad(loss(f), TRAINED[name]), dims)(*args))
        for f in (getattr(dk, name), getattr(dk.reference, name))
    )
    assert twins & plain and not ours & plain


@differentiable
def test_second_derivatives(name):
    args, last = constants(name, dtype=torch.float64, rows=2), TRAINED[name][:2][-1]
    ours, twin = (loss(getattr(source, name)) for source in (dk, dk.reference))
    expected = hessian(twin, last)(*args)
    assert_close(hessian(ours, last)(*args), expected)
    assert_close(jacrev(grad(ours, last), last)(*args), expected)

    again = sample(name)
    (found,) = torch.autograd.grad(grad(ours, last)(*again).square().sum(), again[last])
    assert_close(found, grad(lambda *a: grad(twin, last)(*a).square().sum(), last)(*again))


@differentiable
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobian(name, strategy):
    args, at = constants(name), TRAINED[name][0]

    def jacobian(function, **options):
        return torch.autograd.functional.jacobian(
            lambda value: function(*args[:at], value, *args[at + 1 :]), args[at], **options
        )

    expected = jacobian(getattr(dk.reference, name))
    assert_close(jacobian(getattr(dk, name), vectorize=True, strategy=strategy), expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: grad(loss(f)),
        lambda f: lambda x: vmap(f)(x.view(2, 3, -1)),
        lambda f: lambda x: jvp(f, (x,), (x,)),
    ],
    ids=["grad", "vmap", "jvp"],
)
def test_through_the_autograd_function_and_the_compiler(transform):
    x, *parameters = constants("neurotree", rows=6)
    applied, ours, twin = (
        transform(lambda x, f=f: f(x, *parameters))
        for f in (dk.NeuroTreeFunction.apply, dk.neurotree, dk.reference.neurotree)
    )
    torch.compiler.reset()
    assert_close(applied(x), twin(x))
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), twin(x))


@pytest.mark.parametrize("name", ["hard_forest", "soft_forest"])
def test_members_with_an_output_for_each_tree(name):
    forest, x = random_forest(n_trees=4, edges=False), torch.randn(6, 7)
    gates = (forest.threshold, torch.ones(forest.n_nodes)) * (name == "soft_forest")
    leaves, output = torch.randn(3, forest.n_leaves, 1), torch.tensor([0, 1, 1, 0]).int()
    ours, twin = (
        loss(lambda v, f=f: f(x, forest, *gates, v, torch.ones(2), output))
        for f in (getattr(dk, name), getattr(dk.reference, name))
    )
    assert_close(vmap(grad(ours))(leaves), torch.stack([grad(twin)(v) for v in leaves]))
