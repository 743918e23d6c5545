"""Any optimizer class behind one `step`, with one meaning of weight decay."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .adamw import PlainAdamW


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
        named = [(name, p) for name, p in parameters if p.numel() and p.requires_grad]
        self.parameters = [p for _, p in named]
        self.decayed = [p for name, p in named if not name.endswith(("bias", "scale"))]
        self.decay = learning_rate * weight_decay
        options = {"lr": learning_rate, **options}
        self.fused = kind is torch.optim.AdamW and options.keys() <= {"lr", "betas", "eps"}
        if self.fused:
            # The fused kernel does the decay in the same pass over memory.
            rest = [p for p in self.parameters if all(p is not q for q in self.decayed)]
            groups = [{"params": self.decayed, "weight_decay": weight_decay}, {"params": rest}]
            make: Any = PlainAdamW if len(options) == 1 else partial(kind, fused=True)
            self.optimizers: list[Any] = [make(groups, weight_decay=0.0, **options)]
        elif kind is torch.optim.Muon:
            # Muon takes matrices only, and is meant to leave the rest to AdamW.
            matrices = [p for p in self.parameters if p.dim() == 2]
            rest = [p for p in self.parameters if p.dim() != 2]
            self.optimizers = [
                kind(matrices, **options),
                torch.optim.AdamW(rest, lr=learning_rate, weight_decay=0.0),
            ]
        elif kind is torch.optim.LBFGS:
            # Its full steps overshoot as soon as the next batch belies the curvature of the last.
            options.setdefault("line_search_fn", "strong_wolfe")
            self.optimizers = [kind(self.parameters, **options)]
        else:
            self.optimizers = [kind(self.parameters, **options)]

        self.rate_factor, self.rates = 1.0, [group.get("lr") for group in self._groups()]

    def set_rate_factor(self, rate_factor: float) -> None:
        """Take this share of the learning rate, and of the decay, from now on."""
        self.rate_factor = rate_factor
        for group, rate in zip(self._groups(), self.rates, strict=True):
            if rate is not None:  # an optimizer may find its own
                group["lr"] = rate_factor * rate

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, backward: Callable[[], Tensor | None]) -> None:
        """`backward` makes the gradients and returns the objective. L-BFGS calls it repeatedly."""
        first, *others = self.optimizers

        def closure() -> Any:
            for parameter in self.parameters:
                parameter.grad = None
            value = backward()
            if isinstance(first, torch.optim.SparseAdam):
                for parameter in self.parameters:
                    parameter.grad = None if parameter.grad is None else parameter.grad.to_sparse()
            return value

        if self.fused:
            closure()
            first.step()
            return
        first.step(closure)
        for optimizer in others:
            optimizer.step()
        if self.decay:
            with torch.no_grad():
                for parameter in self.decayed:
                    parameter.mul_(1 - self.rate_factor * self.decay)
