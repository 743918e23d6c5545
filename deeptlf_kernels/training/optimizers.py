"""Any optimizer class behind one `step`, with one meaning of weight decay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Stepper:
    """Steps `kind(parameters, lr=learning_rate, **options)`.

    `weight_decay` is decoupled from the gradient whatever the class, as in AdamW. An optimizer's
    own `weight_decay`, which may be an L2 penalty, is one of its `options`.
    """

    def __init__(
        self,
        parameters: Iterable[tuple[str, Tensor]],
        kind: Callable[..., Optimizer],
        learning_rate: float,
        weight_decay: float,
        options: Mapping[str, Any],
    ) -> None:
        named = [(name, p) for name, p in parameters if p.numel()]
        self.parameters = [p for _, p in named]
        self.decayed = [p for name, p in named if not name.endswith(("bias", "scale"))]
        self.shrink = 1 - learning_rate * weight_decay
        options = {"lr": learning_rate, **options}
        if kind is torch.optim.AdamW and options.keys() <= {"lr", "betas", "eps"}:
            # The fused kernel does the decay in the same pass over memory.
            rest = [p for p in self.parameters if all(p is not q for q in self.decayed)]
            groups = [{"params": self.decayed, "weight_decay": weight_decay}, {"params": rest}]
            self.optimizers = [kind(groups, weight_decay=0.0, fused=True, **options)]
            self.shrink = 1.0
        elif kind is torch.optim.Muon:
            # Muon takes matrices only, and is meant to leave the rest to AdamW.
            matrices = [p for p in self.parameters if p.dim() == 2]
            rest = [p for p in self.parameters if p.dim() != 2]
            self.optimizers = [
                kind(matrices, **options),
                torch.optim.AdamW(rest, lr=learning_rate, weight_decay=0.0),
            ]
        else:
            self.optimizers = [kind(self.parameters, **options)]

    def step(self, objective: Callable[[], Tensor]) -> None:
        """Descend `objective`, which L-BFGS calls more than once."""
        first, *others = self.optimizers

        def closure() -> Any:
            for parameter in self.parameters:
                parameter.grad = None
            value = objective()
            value.backward()
            if isinstance(first, torch.optim.SparseAdam):
                for parameter in self.parameters:
                    parameter.grad = None if parameter.grad is None else parameter.grad.to_sparse()
            return value.detach()

        if self.shrink != 1:
            with torch.no_grad():
                torch._foreach_mul_(self.decayed, self.shrink)
        first.step(closure)
        for optimizer in others:
            optimizer.step()
