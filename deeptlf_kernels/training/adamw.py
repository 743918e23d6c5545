"""The default optimizer: PyTorch's fused AdamW step, without its `Optimizer` class.

The first `Optimizer` of a process imports the compiler, which takes seconds that no `time_limit`
can cut short.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class PlainAdamW:
    """The same steps as `torch.optim.AdamW(groups, fused=True, **settings)`."""

    def __init__(self, groups: Sequence[Mapping[str, Any]], **settings: float) -> None:
        self.param_groups = [{**settings, **group} for group in groups]
        # For each parameter: its two moments, and its count of steps.
        self.state: dict[Tensor, list[Tensor]] = {
            p: [torch.zeros_like(p), torch.zeros_like(p), p.new_zeros((), dtype=torch.float32)]
            for group in groups
            for p in group["params"]
        }

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            rows = [(p, p.grad, *self.state[p]) for p in group["params"] if p.grad is not None]
            if rows:
                weights, grads, means, squares, steps = map(list, zip(*rows, strict=True))
                given: Any = _DEFAULTS | {"lr": group["lr"], "weight_decay": group["weight_decay"]}
                adamw(weights, grads, means, squares, [], steps, fused=True, **given)

    def state_dict(self) -> dict[str, Any]:
        return {"state": [tensor for each in self.state.values() for tensor in each]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for own, tensor in zip(self.state_dict()["state"], saved["state"], strict=True):
            own.copy_(tensor)
