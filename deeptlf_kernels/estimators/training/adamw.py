"""The default optimizer: PyTorch's fused AdamW step, without its `Optimizer` class.

The first `Optimizer` of a process imports the compiler, which takes about two seconds that no
`time_limit` can cut short, and its wrappers add 3% to 7% to every later fit.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_private import fused_adamw

_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class PlainAdamW:
    """The same steps as `torch.optim.AdamW(groups, fused=True, **settings)`.

    A parameter must have a gradient in every step, or in none.
    """

    def __init__(self, groups: Sequence[Mapping[str, Any]], **settings: float) -> None:
        self.param_groups = [{**settings, **group} for group in groups]
        parameters = [p for group in groups for p in group["params"]]
        self.steps = parameters[0].new_zeros((), dtype=torch.float32)
        # For each parameter: its two moments, and the count of steps.
        self.state: dict[Tensor, list[Tensor]] = {
            p: [torch.zeros_like(p), torch.zeros_like(p), self.steps] for p in parameters
        }

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        for group in self.param_groups:
            rows = [(p, p.grad, *self.state[p]) for p in group["params"] if p.grad is not None]
            if rows:
                weights, grads, means, squares, steps = map(list, zip(*rows, strict=True))
                given: Any = _DEFAULTS | {"lr": group["lr"], "weight_decay": group["weight_decay"]}
                fused_adamw(weights, grads, means, squares, [], steps, **given)

    def state_dict(self) -> dict[str, Any]:
        return {"state": [tensor for each in self.state.values() for tensor in each]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for own, tensor in zip(self.state_dict()["state"], saved["state"], strict=True):
            own.copy_(tensor)
