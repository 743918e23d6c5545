"""A module as a self-contained ONNX model: constants folded, and rows taken in blocks."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from onnxscript import ir
from torch import Tensor

from ...ops.onnx.routes import search

OPSET = 18
IR_VERSION = 8
MAX_BYTES = 2**31 - 2**24  # a protobuf message ends at 2 GiB
BLOCK_ROWS = 128
_ARITHMETIC = re.compile("_*r?(add|sub|mul|div|truediv)_*")

# Equal blocks of at most BLOCK_ROWS rows, the last one padded, and never an empty one.
_BLOCKS = """
model ({input}[rows, {columns}] x) => (double[{shape}] {output}) {{
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    most = Constant <value_ints = [{block}]> ()
    any = Constant <value_ints = [-1]> ()
    width = Constant <value_ints = [{width}]> ()
    flat_shape = Constant <value_ints = [{flat_shape}]> ()
    count = Shape <end = 1> (x)
    some = Max(count, one)
    last = Sub(some, one)
    last_block = Div(last, most)
    blocks = Add(last_block, one)
    last_in_block = Div(last, blocks)
    size = Add(last_in_block, one)
    room = Mul(blocks, size)
    spare = Sub(room, count)
    widest = Constant <value_ints = [{widest}]> ()
    given = Shape <start = 1> (x)
    is_widest = Equal(given, widest)
    allowed = Where(is_widest, widest, width)
    allowed_shape = Concat <axis = 0> (count, allowed)
    checked = Reshape(x, allowed_shape)
    read = Slice(checked, zero, width, one)
    pads = Concat <axis = 0> (zero, zero, spare, zero)
    padded = Pad(read, pads)
    block_shape = Concat <axis = 0> (blocks, any, width)
    stacked = Reshape(padded, block_shape)
    results = Scan <num_scan_inputs = 1> (stacked)
    flat = Reshape(results, flat_shape)
    {output} = Slice(flat, zero, count)
}}
"""


def to_model(module: torch.nn.Module, example: Tensor, output: str, widest: int) -> onnx.ModelProto:
    """The module from `x` to `output`, which is float64. `example` has at least two rows.

    `x` has the example's columns, or `widest` of them, of which the further ones are not read.
    """
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            _Traced(module).eval(),
            (example,),
            input_names=["block"],
            dynamic_shapes=({0: torch.export.Dim("block_rows")},),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        row_shape = list(module(example).shape[1:])
    assert program is not None
    model = program.model
    onnxscript.optimizer.optimize(model, input_size_limit=2**62, output_size_limit=2**62)
    passes = ir.passes.common
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateHashedInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.ClearMetadataAndDocStringPass(),  # stack traces, with the user's paths in them
        passes.NameFixPass(),
    )(model)
    weights = [value.const_value for value in model.graph.initializers.values()]
    if (size := sum(tensor.nbytes for tensor in weights if tensor is not None)) > MAX_BYTES:
        raise ValueError(
            f"cannot export to ONNX: the model takes {size:,} bytes, and one ONNX file holds "
            f"{MAX_BYTES:,}. Fit fewer or smaller networks."
        )
    return _in_blocks(ir.serde.serialize_graph(model.graph), example, widest, output, row_shape)


class _Exportable(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _ARITHMETIC.fullmatch(func.__name__) and args[0].dtype == torch.float64:
            # The exporter would round a Python float to float32.
            args = [args[0].new_tensor(a) if isinstance(a, float) else a for a in args]
        if func is torch.searchsorted and not kwargs:
            return searchsorted(*args)
        return func(*args, **(kwargs or {}))


class _Traced(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        with _Exportable():
            return self.module(x)


def searchsorted(edges: Tensor, values: Tensor) -> Tensor:
    """How many of `edges[G, K]` lie below each of `values[G, B]`. ONNX has no such operator."""
    if edges.dim() == 1:
        return searchsorted(edges[None], values.reshape(1, -1)).view_as(values)
    n_lines, length = edges.shape
    if not n_lines:
        return values.long()
    start = torch.arange(n_lines)[:, None] * (length + 1)
    padded = torch.nn.functional.pad(edges, (1, 0)).flatten()
    return search(torch.lt, padded, start, start + length, values, length) - start


def _in_blocks(
    body: onnx.GraphProto, example: Tensor, widest: int, output: str, row_shape: list[int]
) -> onnx.ModelProto:
    """Run `body` a block of rows at a time, so that memory does not grow with the batch."""
    text = _BLOCKS.format(
        input="double" if example.dtype == torch.float64 else "float",
        width=example.shape[1],
        widest=widest,
        columns=widest if widest == example.shape[1] else "columns",
        output=output,
        shape=", ".join(map(str, ["rows", *row_shape])),
        flat_shape=", ".join(map(str, [-1, *row_shape])),
        block=BLOCK_ROWS,
    )
    graph = onnx.parser.parse_graph(text)
    del body.value_info[:]
    body = onnx.compose.add_prefix_graph(body, "block/", inplace=True)
    graph.initializer.extend(body.initializer)
    del body.initializer[:]
    scan = next(node for node in graph.node if node.op_type == "Scan")
    scan.attribute.append(onnx.helper.make_attribute("body", body))
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, and on torchvision being absent."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
