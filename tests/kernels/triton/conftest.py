import copy
import dataclasses

import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """Triton's interpreter multiplies in float32. Make it drop the bits that tensor cores drop."""
    if torch.cuda.is_available():
        yield
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    dot = builder.create_dot

    def truncated(operand):
        operand = copy.copy(operand)
        operand.data = (operand.data.view(np.int32) & -0x2000).view(np.float32)
        return operand

    def tensor_core_dot(a, b, total, precision, *rest):
        if precision.name == "TF32":
            a, b = truncated(a), truncated(b)
        return dot(a, b, total, precision, *rest)

    monkeypatch.setattr(builder, "create_dot", tensor_core_dot)
    # These checks take a fifth of the time, and report nothing outside debug mode.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
    with np.errstate(over="ignore", invalid="ignore"):
        yield
