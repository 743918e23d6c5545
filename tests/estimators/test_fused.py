"""The kernels that train on the CPU, against the networks' own code in float64."""

import copy

import numpy as np
import pytest
import torch

from deeptlf_kernels import DeepTLFRegressor, NeuroTreeRegressor
from deeptlf_kernels.estimators.networks import fused
from deeptlf_kernels.estimators.networks.activations import HIDDEN
from deeptlf_kernels.estimators.networks.features import MEAN_GROUPS

from .common import quick, table

_ops = torch.ops.deeptlf
RELU, SWISH = HIDDEN["relu"].kernel, HIDDEN["swish"].kernel

MODELS = {
    "relu": (DeepTLFRegressor, {"hidden_sizes": (70, 33, 5), "dropout": 0}),
    "swish": (DeepTLFRegressor, {"hidden_sizes": (130,), "dropout": 0, "activation": "swish"}),
    "no hidden layer": (DeepTLFRegressor, {"hidden_sizes": (), "embedding_size": 19}),
    "no bits": (DeepTLFRegressor, {"n_trees": 0, "dropout": 0}),
    "no columns": (DeepTLFRegressor, {"use_columns": False, "dropout": 0}),
    "monotone": (DeepTLFRegressor, {"monotonic_cst": {"size": 1}, "dropout": 0}),
    "tanh": (NeuroTreeRegressor, {"n_trees": 7}),
    "hardtanh": (NeuroTreeRegressor, {"gate_activation": "hardtanh", "oblivious": True}),
    "stacked": (NeuroTreeRegressor, {"gate_activation": "identity", "n_layers": 2}),
}


@pytest.fixture
def cpu(backend):
    if backend != "cpu":
        pytest.skip("a GPU trains the networks' own code")


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    kind, settings = MODELS[request.param]
    X, y = table(700)
    model = quick(kind, max_epochs=1, **settings).fit(X, np.c_[y, -y, y * y])
    return copy.deepcopy(model.module_).float(), model.to_tensor(X)


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=3e-5 * expected.abs().max())


@pytest.mark.parametrize("rows", [1, 77, 700])
@pytest.mark.parametrize("training", [True, False])
def test_outputs_and_gradients_are_the_networks_own(cpu, fitted, rows, training):
    module, x = fitted[0], fitted[1][:rows]
    network = copy.deepcopy(module.members[0]).train(training)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            parameter += torch.randn_like(parameter) * (0.05 if "scale" in name else 0.5)
    features = getattr(network, "network", network).features
    features.label_means.held_out = torch.randn(MEAN_GROUPS, *features.label_means.means.shape)
    twin = copy.deepcopy(network).double()
    dense, codes = module.normalizer(x)
    codes = codes + torch.randint(MEAN_GROUPS, (rows, 1)) * module.normalizer.n_codes

    found, expected = network(x, dense, codes, fused=True), twin(x, dense.double(), codes)
    assert_close(found, expected.detach())
    grad = torch.randn_like(found)
    found.backward(grad), expected.backward(grad.double())
    for own, other in zip(network.parameters(), twin.parameters(), strict=True):
        if own.numel():
            assert (own.grad is None) == (other.grad is None)
        if own.numel() and own.grad is not None:
            assert_close(own.grad, other.grad)


def test_only_the_argument_selects_the_kernels(fitted):
    module, x = fitted
    inputs = (x, *module.normalizer(x))

    def kernels(**arguments):
        with torch.profiler.profile() as profile:
            module.members[0](*inputs, **arguments)
        return {event.name for event in profile.events()}

    assert kernels(fused=True) & {"deeptlf::_dense_cpu", "deeptlf::_gates_cpu"}
    assert not kernels(generator=torch.Generator()) & {"deeptlf::_dense_cpu", "deeptlf::_gates_cpu"}


def test_threads_change_no_sum(cpu, set_threads):
    x, grad = torch.randn(3000, 150, requires_grad=True), torch.randn(3000, 3)
    own = [torch.randn(*shape, requires_grad=True) for shape in [(150, 99), (99,), (3, 99), (3,)]]

    def run(threads):
        set_threads(threads)
        generator = torch.Generator().manual_seed(0)
        out = fused.dense_layers(x, [own[:2], own[2:]], SWISH, [0.3], generator)
        return out, *torch.autograd.grad(out, [x, *own], grad)

    assert all(map(torch.equal, run(1), run(3)))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("gates", "outputs"), [(31, 1), (31, 5), (5, 2)])
def test_kept_gates_give_what_computing_them_again_does(cpu, set_threads, threads, gates, outputs):
    set_threads(threads)
    shapes = [(333, 19), (20, gates, 19), (20, gates), (20, 32, outputs)]
    trees, grad = [torch.randn(shape) for shape in shapes], torch.randn(333, outputs)
    out, kept = _ops._neurotree_keeping_cpu(*trees)
    torch.testing.assert_close(out, _ops._neurotree_cpu(*trees))
    for _ in range(2):  # the first pass must leave them whole
        torch.testing.assert_close(
            _ops._neurotree_backward_cpu(grad, *trees, True, kept),
            _ops._neurotree_backward_cpu(grad, *trees, True),
        )
    with pytest.raises(RuntimeError, match="kept"):
        _ops._neurotree_backward_cpu(grad, *trees, True, kept[1:])


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.99])
def test_dropout_drops_independent_cells_at_its_rate(cpu, rate):
    generator, width = torch.Generator().manual_seed(0), 100
    bias = torch.ones(4000, width, requires_grad=True)
    layers = [(torch.zeros(1, width), bias), (torch.eye(width), torch.zeros(width))]
    first, second = (
        fused.dense_layers(torch.zeros(4000, 1), layers, RELU, [rate], generator) for _ in "ab"
    )
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-5)
    assert torch.equal(torch.autograd.grad(first.sum(), bias)[0], first)
    z, other = (
        ((out == 0).double() - rate) / (rate * (1 - rate)) ** 0.5 for out in (first, second)
    )
    for product in (z, z * other, z * z.roll(1, 0), z * z.roll(1, 1)):
        assert abs(product.mean()) < 4.5 / z.numel() ** 0.5


def test_a_diverged_weight_reaches_the_loss(cpu):
    layers = [(torch.full((1, 4), torch.nan), torch.zeros(4)), (torch.ones(1, 4), torch.zeros(1))]
    for activation in (RELU, SWISH):
        assert fused.dense_layers(torch.ones(2, 1), layers, activation, [0], None).isnan().all()


def test_kernels_refuse_tensors_that_do_not_fit():
    one, codes = torch.ones, torch.zeros(3, 1, dtype=torch.int64)
    for call, cause in [
        (lambda: _ops._dense_cpu(one(3, 2), one(4, 5), False, one(5), 0, 0, 0), "weight"),
        (lambda: _ops._dense_cpu(one(3, 2), one(2, 5), False, one(4), 0, 0, 0), "start"),
        (lambda: _ops._gates_cpu(one(2, 3, 4), one(2, 3), one(2, 2), 0), "norm"),
        (lambda: _ops._features_cpu(one(3, 2), codes, one(0, 4), one(0, 1), [], None), "features"),
        (lambda: _ops._features_cpu(one(3, 2), codes, one(5, 4), one(5, 1), [], one(2)), "scales"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            call()
