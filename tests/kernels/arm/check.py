"""The kernels built for Arm and run under QEMU, against this machine's. `make arm-check` runs it.

An emulator shows results and instructions, and nothing of speed.
"""

import subprocess

import numpy as np
import pytest
import torch

import deeptlf_kernels as dk
from tests.estimators.serving import models
from tests.forests import KINDS, probing_rows, random_forest
from tests.kernels.cuda.host import DriverError, Host, build, unwritten
from tests.kernels.cuda.test_forged import forge, route
from tests.kernels.ops import samples
from tests.kernels.ops.test_hard_forest import SHAPES
from tools import loops

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture(scope="module")
def arm():
    host = Host("arm")
    yield host
    assert not host.close()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same_routes(arm, x, forest):
    assert torch.equal(arm.encode(x, forest), dk.encode(x, forest))
    assert torch.equal(arm.leaf_index(x, forest), dk.leaf_index(x, forest))
    for width, dtype in ((1, torch.float32), (1, torch.float64), (7, torch.float32)):
        leaves = torch.randn(forest.n_leaves, width, dtype=dtype)
        assert torch.equal(arm.hard_forest(x, forest, leaves), dk.hard_forest(x, forest, leaves))


def assert_near(name, args, dtype, on_arm):
    """`on_arm` takes the arguments and the output's gradient, and gives what `results` does."""
    args = samples.prepared(name, args, "cpu", dtype)
    out = getattr(dk, name)(*args)
    grad = torch.randn_like(out)
    expected = [
        out.detach(),
        *torch.autograd.grad(out, [args[i] for i in samples.TRAINED[name]], grad),
    ]
    found = on_arm(*(a.detach() if torch.is_tensor(a) else a for a in args), grad)
    samples.assert_near(found, expected[: len(found)], samples.TOLERANCE[dtype])


@every_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node(arm, kind, dtype):
    forest = random_forest(kind, 12, 6)
    x = probing_rows(forest, 301, dtype)
    for rows in (1, 19, 301):
        assert_same_routes(arm, x[:rows], forest)


# Each length of table: a search takes 1 to 8 vectors a level, and a set 1, 4 or more.
TABLES = {
    f"{2**depth} leaves": lambda depth=depth: random_forest("numeric", 3, depth, 1, split=1)
    for depth in range(2, 8)
} | {
    f"{n} categories": lambda n=n: random_forest("categorical", 30, 5, 2, n_categories=n)
    for n in (110, 130, 500, 530)
}


@pytest.mark.parametrize("shape", SHAPES | TABLES)
def test_every_shape_of_tree(arm, shape):
    forest = (SHAPES | TABLES)[shape]()
    assert_same_routes(arm, probing_rows(forest, 600), forest)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.float64])
def test_unpack(arm, dtype):
    words = torch.randint(-(2**31), 2**31, (5, 3), dtype=torch.int32)
    assert torch.equal(arm.unpack(words, 71, dtype), dk.unpack(words, 71, dtype))


@every_dtype
@pytest.mark.parametrize("outputs", [1, 2, 3, 21])
def test_both_passes(arm, outputs, dtype):
    """Each number of outputs leaves another part of a vector over."""
    forest = random_forest("categorical", 30, 5, 3, edges=False)
    x = probing_rows(forest, 301).clamp(-99, 99)

    def linear(x, forest, weight, bias, grad):
        return [arm.tree_linear(x, forest, weight, bias), arm.tree_linear_backward(grad, x, forest)]

    def hard(x, forest, leaves, bias, grad):
        return [arm.hard_forest(x, forest, leaves, bias), arm.hard_forest_backward(grad, x, forest)]

    def soft(*args):
        return [arm.soft_forest(*args[:-1]), *arm.soft_forest_backward(args[-1], *args[:-1])]

    leaves, bias = torch.randn(forest.n_leaves, outputs), torch.randn(outputs)
    assert_near("tree_linear", samples.tree_linear_args(x, forest, outputs), dtype, linear)
    assert_near("hard_forest", [x, forest, leaves, bias], dtype, hard)
    assert_near("soft_forest", samples.soft_forest_args(x[:37], forest, outputs), dtype, soft)
    assert_near("leaf_weights", [torch.rand(37, outputs, 15)], dtype, arm.leaf_weights)
    for depth, oblivious in ((4, False), (6, True)):
        args = samples.neurotree_args(70, 4 + outputs, 5, depth, outputs, oblivious)
        assert_near("neurotree", args, dtype, arm.neurotree)


@every_dtype
@pytest.mark.parametrize("game", ["cover", "pairs", "background"])
@pytest.mark.parametrize("kind", ["categorical", "zero_missing"])
def test_shapley_values(arm, kind, game, dtype):
    forest = random_forest(kind, 4, 6)
    args = samples.tree_shap_args(probing_rows(forest, 150), forest, game, dtype=dtype)
    samples.assert_near([arm.tree_shap(*args)], [dk.tree_shap(*args)], samples.TOLERANCE[dtype])


@pytest.mark.filterwarnings("ignore:the columns")
@pytest.mark.parametrize("name", ["swish", "hybrid", "stacked"])
def test_a_prepared_estimator(arm, name):
    module, table, builder = models.lowered(name, torch.float32)
    x = models.rows(table, 43)
    models.assert_matches(arm.program(torch.from_numpy(x), builder), module, x, torch.float32)


def test_forged_forests_stay_within_their_arrays(arm):
    rng, sound = np.random.default_rng(0), random_forest("categorical", 9, 5, n_categories=300)
    rows = probing_rows(sound, 300)
    assert_same_routes(arm, rows, sound)
    for _ in range(40):
        forest = forge(sound, rng)
        x = rows[:, torch.arange(forest.n_features) % 7]
        arm.tree_linear(x, forest, torch.ones(forest.n_nodes, 3))
        route(arm, x, forest, torch.ones(len(x), 3), rng)


def test_an_overrun_is_reported(arm):
    out, words = unwritten(1, 31, dtype=torch.int32), torch.ones(1, 1, dtype=torch.int32)
    with pytest.raises(DriverError, match="Segmentation fault"):
        arm.call("unpack", {"out": out}, {"words": words}, n_nodes=32, element_size=4, one=1)


# The work; its file and function; an instruction that it needs, and how many of them it takes; and
# the most instructions that it may take in all.
LOOPS = [
    ("a node, on 128 rows", "hard_forest", "Folds::fold<8>", "bit", 8, 48),
    ("a level of a symmetric tree, on 128 rows", "hard_forest", "Folds::fold<8>", "^sub\tv", 8, 36),
    ("a tree's float32 leaves, added for 16 rows", "hard_forest", "add_by_bytes", "tbl", 4, 26),
    ("a node of encode, on 32 rows", "encode", "encode_rows<8, false>", "bit", 8, 32),
]


@pytest.mark.parametrize(("work", "file", "function", "marker", "marks", "most"), LOOPS)
def test_the_instructions_of_an_inner_loop(work, file, function, marker, marks, most):
    command = ["aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", f"{file}.o"]
    code = subprocess.check_output(command, cwd=build("arm").parent, text=True)
    (text,) = (text for text in code.split("\n\n") if function in text.split("\n")[0])
    (count,) = (
        len(loop) * marks / found
        for loop in loops.innermost(text, loops.ARM)
        if (found := loops.count(loop, marker))
    )
    print(f"\nArm: {work}: {count:g} instructions (at most {most})")
    assert count <= most
