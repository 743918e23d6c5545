"""Lets `torch.onnx.export` write the operators as standard ONNX.

The exporter captures a program and then decomposes it. In that second step, and only under that
exporter, each operator gives way to its form in forms.py.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...torch_private import FunctionalTensorMode
from ..register import LIBRARY
from .forms import FORMS


def _decompose(name: str) -> Callable[..., Any]:
    def dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode:
            return FORMS[name](*args, **kwargs)

    return dispatch


def register_forms() -> None:
    for name in FORMS:
        torch.library.register_torch_dispatch(
            f"deeptlf::{name}", FunctionalTensorMode, _decompose(name), lib=LIBRARY
        )
