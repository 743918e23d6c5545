"""PyTorch's older ways to capture a module: `torch.fx` and `torch.jit.script`."""

from typing import Any, NoReturn

import torch
from torch.fx import Proxy

from ..torch_private import has_forward_hooks


class Opaque(torch.nn.Module):
    """A module that those do not look into."""

    def _as_leaf(self, x: Proxy, **options: Any) -> Any:
        """Record this call as one node, as `torch.fx` does for the modules of `torch.nn`."""
        tracer: Any = x.tracer
        if has_forward_hooks(self):
            raise RuntimeError(
                f"torch.fx would run this {type(self).__name__}'s hooks twice: remove them, or "
                "use a Tracer whose is_leaf_module names it"
            )
        if self is not tracer.root:
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (x,), options)
        # The graph takes its modules from the root's attributes, and the root is not among them.
        alias = object.__new__(type(self))
        vars(alias).update(vars(self), _leaf=None)
        vars(self)["_leaf"] = alias
        return tracer.create_proxy("call_module", "_leaf", (x,), options)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile a {type(self).__name__}: use torch.export, or "
            "torch.jit.trace"
        )
