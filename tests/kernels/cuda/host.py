"""Builds driver.cpp for a target and calls its kernels on CPU tensors."""

import fcntl
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from deeptlf_kernels import Forest

HERE = Path(__file__).parent
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
PLAN = ["groups", "cuts", "slots", "tests", "sets", "entry_start", "entries", "tree_start", "links"]
# A small GPU, so that little data fills it. `max_blocks` cuts a grid short, as a huge input would.
DEVICE = {"multiprocessors": 2, "shared_bytes": 227 * 1024, "max_blocks": 3, "reversed": 0}


class DriverError(Exception):
    """The driver stopped. The message is what it, or a sanitizer, printed."""


def build(target, product="driver", *variables):
    folder = HERE.parents[2] / "build" / "host" / target
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = ["make", "-sj2", "-f", HERE / "Makefile", f"TARGET={target}", product, *variables]
        subprocess.run(command, cwd=folder, check=True)
    return folder / product


def unwritten(*shape, dtype):
    """Every bit set: NaN in a float."""
    return torch.full(shape, -1, dtype=getattr(torch, f"int{8 * dtype.itemsize}")).view(dtype)


class Host:
    """`target` is cuda-address, cuda-thread, an instruction set of this machine, or arm."""

    def __init__(self, target):
        self.command, self.process = ["qemu-aarch64"] * (target == "arm") + [build(target)], None
        self.reset()

    def reset(self):
        self.device, self.launches, self.blocks = dict(DEVICE), [], []

    def close(self):
        """Stop the driver, and return what it printed."""
        if self.process is None:
            return ""
        self.process.communicate()
        self.process = None
        with self.errors:
            self.errors.seek(0)
            return self.errors.read()

    def call(self, kernel, results, matrices=(), arrays=(), **numbers):
        """Run a kernel, which fills the tensors of `results`."""
        numbers, arrays = self.device | numbers, dict(arrays)
        for name, t in dict(matrices).items():
            sizes = ("rows", "columns", "row_stride", "column_stride", "dtype")
            values = (*t.shape, *t.stride(), DTYPES.index(t.dtype) if t.is_floating_point() else 0)
            numbers |= {f"{name}.{size}": value for size, value in zip(sizes, values, strict=True)}
            span = 1 + sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
            arrays[name] = t.as_strided((span if t.numel() else 0,), (1,))
        request = [f"number {name} {value:d}\n".encode() for name, value in numbers.items()]
        for verb, tensors in (("array", arrays), ("result", results)):
            for name, t in tensors.items():
                if t is not None and t.numel():
                    request += [f"{verb} {name} {t.nbytes}\n".encode(), _bytes(t).tobytes()]

        if self.process is None:
            self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
            options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
            self.process = subprocess.Popen(self.command, env=os.environ | options, **pipes)
        self.process.stdin.write(b"".join([*request, f"run {kernel} 0\n".encode()]))
        self.process.stdin.flush()
        while (line := self.process.stdout.readline()) != b"\n":
            if not line:
                raise DriverError(self.close())
            self.launches.append(line.decode().split("cuda::", 1)[1].split("(")[0])
            self.blocks.append(int(line.split()[-1]))
        for t in results.values():
            if t is not None and t.numel():
                assert self.process.stdout.readinto(_bytes(t)) == t.nbytes

    def on_forest(self, kernel, forest, results, matrices, arrays=(), **numbers):
        own_arrays, own_numbers = _fields(forest)
        self.call(kernel, results, matrices, own_arrays | dict(arrays), **own_numbers, **numbers)

    def encode(self, x, forest):
        out = unwritten(len(x), (forest.n_nodes + 31) // 32, dtype=torch.int32)
        self.on_forest("encode", forest, {"out": out}, {"x": x})
        return out

    def unpack(self, words, n_nodes, dtype):
        out = unwritten(len(words), n_nodes, dtype=dtype)
        one = int.from_bytes(_bytes(torch.ones(1, dtype=dtype)), "little")
        numbers = {"n_nodes": n_nodes, "element_size": dtype.itemsize, "one": one}
        self.call("unpack", {"out": out}, {"words": words}, **numbers)
        return out

    def tree_linear(self, x, forest, weight, bias=None, table=None):
        out = unwritten(len(x), weight.shape[1], dtype=weight.dtype)
        arrays = {"weight": weight if table is None else None, "bias": bias, "table": table}
        self.on_forest("tree_linear", forest, {"out": out}, {"x": x}, arrays, **_columns(out))
        return out

    def tree_linear_backward(self, grad, x, forest):
        out = unwritten(forest.n_nodes, grad.shape[1], dtype=grad.dtype)
        matrices = {"x": x, "grad": grad}
        self.on_forest("tree_linear_backward", forest, {"out": out}, matrices, **_columns(out))
        return out

    def soft_forest(self, x, forest, threshold, sharpness, leaves, tree_output=None, outputs=0):
        out = unwritten(len(x), outputs or leaves.shape[1], dtype=leaves.dtype)
        arrays = {"threshold": threshold, "sharpness": sharpness, "leaves": leaves}
        arrays["tree_output"] = tree_output
        self.on_forest("soft_forest", forest, {"out": out}, {"x": x}, arrays, **_columns(out))
        return out

    def soft_forest_backward(
        self, grad, x, forest, threshold, sharpness, leaves, need_x=True, tree_output=None
    ):
        arrays = {"threshold": threshold, "sharpness": sharpness, "leaves": leaves}
        results = {"out": unwritten(*x.shape, dtype=grad.dtype) if need_x else None}
        results |= {
            f"grad_{name}": unwritten(*t.shape, dtype=t.dtype) for name, t in arrays.items()
        }
        matrices, arrays["tree_output"] = {"x": x, "grad": grad}, tree_output
        self.on_forest("soft_forest_backward", forest, results, matrices, arrays, **_columns(grad))
        return list(results.values())

    def leaf_index(self, x, forest):
        out = unwritten(len(x), forest.n_trees, dtype=torch.int32)
        self.on_forest("leaf_index", forest, {"out": out}, {"x": x})
        return out

    def hard_forest(self, x, forest, leaves, bias=None, tree_output=None, threshold=None):
        out = unwritten(len(x), len(leaves[0] if bias is None else bias), dtype=leaves.dtype)
        arrays = {
            "leaves": leaves,
            "bias": bias,
            "tree_output": tree_output,
            "threshold": threshold,
        }
        self.on_forest("hard_forest", forest, {"out": out}, {"x": x}, arrays, **_columns(out))
        return out

    def hard_forest_backward(self, grad, x, forest, tree_output=None, threshold=None):
        width = grad.shape[1] if tree_output is None else 1
        results = {"out": unwritten(forest.n_leaves, width, dtype=grad.dtype)}
        arrays = {"grad": grad, "tree_output": tree_output, "threshold": threshold}
        self.on_forest("hard_forest_backward", forest, results, {"x": x}, arrays, **_columns(grad))
        return results["out"]

    def tree_shap(self, x, forest, leaves, cover, background, bias, tree_output, player, pairs):
        out = unwritten(len(x), len(bias), *[x.shape[1] + 1] * (1 + pairs), dtype=leaves.dtype)
        arrays = {"leaves": leaves, "cover": cover, "bias": bias}
        arrays |= {"tree_output": tree_output, "player": player}
        matrices = {"x": x} if background is None else {"x": x, "background": background}
        numbers = _columns(out) | {"pairs": pairs}
        self.on_forest("tree_shap", forest, {"out": out}, matrices, arrays, **numbers)
        return out

    def leaf_weights(self, nodes, grad):
        """Both passes, on Arm alone. So is the next."""
        out, grad_nodes = (unwritten(*t.shape, dtype=t.dtype) for t in (grad, nodes))
        matrices = {"x": nodes.flatten(0, 1), "grad": grad.flatten(0, 1)}
        depth = nodes.shape[2].bit_length()
        self.call("leaf_weights", {"out": out}, matrices, depth=depth)
        self.call("leaf_weights_backward", {"out": grad_nodes}, matrices, depth=depth)
        return [out, grad_nodes]

    def neurotree(self, x, weight, bias, leaves, grad):
        out, *grads = (unwritten(*t.shape, dtype=t.dtype) for t in (grad, x, weight, bias, leaves))
        inputs = {"x": x, "grad": grad}, {"weight": weight, "bias": bias, "leaves": leaves}
        numbers = {"trees": len(bias), "gates": bias.shape[1], **_columns(out)}
        numbers["depth"] = leaves.shape[1].bit_length() - 1
        self.call("neurotree", {"out": out}, *inputs, **numbers)
        names = ("out", "grad_weight", "grad_bias", "grad_leaves")
        self.call("neurotree_backward", dict(zip(names, grads, strict=True)), *inputs, **numbers)
        return [out, *grads]

    def program(self, x, builder):
        """The steps of an `inference.builder.Builder`, on the CPU alone."""
        arrays, numbers = {}, {"n_steps": len(builder.steps), "outputs": builder.n_outputs}
        for k, step in enumerate(builder.steps):
            own_arrays, own_numbers = {}, {}
            for name, value in step._asdict().items():
                if isinstance(value, np.ndarray):
                    own_arrays[name] = torch.from_numpy(np.frombuffer(value.tobytes(), "u1").copy())
                elif isinstance(value, int):
                    own_numbers[name] = int(value)
                elif name in ("source", "out"):
                    own_numbers |= _prefixed(name, value._asdict())
                elif value:
                    plan, sizes = _fields(Forest._make(map(torch.from_numpy, value)))
                    own_arrays, own_numbers = own_arrays | plan, own_numbers | sizes
            arrays |= _prefixed(k, own_arrays)
            numbers |= _prefixed(k, own_numbers)
        out = unwritten(len(x), builder.n_outputs, dtype=torch.float64)
        dtype = DTYPES.index(builder.dtype)
        self.call("program", {"out": out}, {"x": x}, arrays, dtype=dtype, **numbers)
        return out


def _prefixed(prefix, values):
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _fields(forest):
    return {name: getattr(forest, name) for name in (*PLAN, "missing")}, {
        "n_nodes": forest.n_nodes,
        "n_features": forest.n_features,
        "keeps_float64": len(forest.bound64) > 0,
        "max_nodes": min(forest.extent.shape[0], forest.n_nodes),
        "max_depth": min(forest.extent.shape[1], forest.n_nodes),
    }


def _bytes(tensor):
    return tensor.flatten().view(torch.uint8).numpy()


def _columns(matrix):
    return {"outputs": matrix.shape[1], "dtype": DTYPES.index(matrix.dtype)}
