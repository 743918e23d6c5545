"""Writes ONNX nodes as function calls: `op.Add(value, array)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnxscript import ir

Value = ir.Value


class Builder:
    """Arrays become constants, and lists the int64 constants that ONNX takes as shapes and axes."""

    def __init__(self) -> None:
        self.tape = ir.tape.Tape()

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        def node(*inputs: Any, **attributes: Any) -> Value:
            return self.tape.op(op_type, [self._value(item) for item in inputs], attributes)

        return node

    def _value(self, item: Any) -> Value:
        if isinstance(item, Value):
            return item
        array = np.array(item, np.int64 if isinstance(item, list) else None, order="C")
        return self.tape.op("Constant", [], {"value": ir.tensor(array)})

    def cast(self, value: Value, dtype: Any) -> Value:
        return self.Cast(value, to=int(ir.DataType.from_numpy(np.dtype(dtype))))

    def flat(self, value: Value) -> Value:
        return self.Reshape(value, [-1])

    def take(self, table: np.ndarray | Value, index: Value) -> Value:
        """`table[index]` in one dimension, where ONNX Runtime's Gather is many times slower."""
        return self.GatherElements(table, index)
