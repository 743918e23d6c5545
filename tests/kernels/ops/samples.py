"""One list of sample calls, and the comparison of any call with its twin in float64."""

import torch

import deeptlf_kernels as dk
from tests.forests import probing_rows, random_forest

# On each side of every vector, tile and block of rows.
ROWS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 511, 513, 1025]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# The arguments that take gradients.
TRAINED = {
    "encode": (),
    "unpack": (),
    "tree_linear": (2, 3),
    "leaf_weights": (0,),
    "neurotree": (0, 1, 2, 3),
    "soft_forest": (0, 2, 3, 4),
    "leaf_index": (),
    "hard_forest": (2, 3),
    "tree_shap": (),
}
DIFFERENTIABLE = [name for name, trained in TRAINED.items() if trained]


def neurotree_args(rows=5, features=3, trees=2, depth=2, outputs=2, oblivious=False):
    gates = depth if oblivious else 2**depth - 1
    weight = torch.randn(trees, gates, features) / features**0.5
    leaves = torch.randn(trees, 2**depth, outputs)
    return [torch.randn(rows, features), weight, torch.randn(trees, gates), leaves]


def soft_forest_args(x, forest, outputs=2):
    sharpness = 0.5 + 2 * torch.rand(forest.n_nodes)
    return [x, forest, forest.threshold.clone(), sharpness, torch.randn(forest.n_leaves, outputs)]


def tree_linear_args(x, forest, outputs=2):
    return [x, forest, torch.randn(forest.n_nodes, outputs), torch.randn(outputs)]


def tree_shap_args(x, forest, game="cover", outputs=2, dtype=torch.float64):
    """A third of the leaves have no cover, and so some nodes have none."""
    leaves, bias = torch.randn(forest.n_leaves, outputs).to(dtype), torch.randn(outputs).to(dtype)
    cover, background = (torch.rand(forest.n_leaves) - 0.3).clamp(min=0).to(dtype), None
    if game == "background":
        cover, background = None, probing_rows(forest, 7, x.dtype, seed=1)
    return [x, forest, leaves, cover, background, bias, None, None, game == "pairs"]


def sample(name, device="cpu", dtype=torch.float32, rows=5):
    forest = random_forest(n_trees=3, depth=3, n_features=4, edges=False)
    x = torch.randn(rows, 4)
    args = {
        "encode": [x, forest],
        "unpack": [torch.randint(-(2**31), 2**31, (rows, 2), dtype=torch.int32), 45],
        "tree_linear": tree_linear_args(x, forest),
        "leaf_weights": [torch.rand(rows, 2, 7)],
        "neurotree": neurotree_args(rows),
        "soft_forest": soft_forest_args(x, forest),
        "leaf_index": [x, forest],
        "hard_forest": [x, forest, torch.randn(forest.n_leaves, 2), torch.randn(2)],
        "tree_shap": tree_shap_args(x, forest),
    }[name]
    return prepared(name, args, device, dtype)


def prepared(name, args, device, dtype=None):
    """Copies on the device, with floats cast and the trained ones requiring gradients."""

    def convert(index, arg):
        if not isinstance(arg, torch.Tensor):
            return arg.to(device) if isinstance(arg, dk.Forest) else arg
        arg = arg.detach().to(device, dtype if arg.is_floating_point() else None)
        return arg.requires_grad_(index in TRAINED[name])

    return [convert(index, arg) for index, arg in enumerate(args)]


def results(name, args, function=None):
    """The output, and the gradients for an output gradient that every float type holds exactly."""
    out = (function or getattr(dk, name))(*args)
    trained = [args[index] for index in TRAINED[name] if args[index] is not None]
    if not trained:
        return [out]
    grad = (torch.arange(out.numel(), device=out.device) * 37 % 17 - 6).view(out.shape) / 8
    return [out.detach(), *torch.autograd.grad(out, trained, grad.to(out.dtype))]


def assert_near(actual, expected, tolerance):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        scale = float(theirs.double().abs().max()) if theirs.numel() else 0
        slack = tolerance * max(scale, 1) if theirs.is_floating_point() else 0
        torch.testing.assert_close(
            ours.cpu().to(theirs.dtype),
            theirs.cpu(),
            rtol=0,
            atol=slack,
            msg=lambda text, index=index: f"result {index}: {text}",
        )


def assert_matches_twin(name, args, device, dtype=None, function=None):
    args = prepared(name, args, device, dtype)
    actual = results(name, args, function)
    expected = results(
        name, prepared(name, args, "cpu", torch.float64), getattr(dk.reference, name)
    )
    assert_near(actual, expected, max(TOLERANCE.get(result.dtype, 0) for result in actual))
    return actual
