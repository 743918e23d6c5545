"""Where a network's tensors come from. Neither source touches PyTorch's global generator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor
from torch.nn import Parameter

from ...forest import Forest

# Fills a tensor in place.
Draw = Callable[[Tensor, torch.Generator], Tensor]


def zeros(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return tensor.zero_()


def uniform(low: float, high: float) -> Draw:
    return lambda tensor, generator: tensor.uniform_(low, high, generator=generator)


def normal(std: float) -> Draw:
    return lambda tensor, generator: tensor.normal_(std=std, generator=generator)


def by_fan_in(inputs: int) -> Draw:
    """As `torch.nn.Linear` starts."""
    bound = max(inputs, 1) ** -0.5
    return uniform(-bound, bound)


class Drawn:
    """First weights, from a seed."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def under(self, name: str) -> Self:
        return self

    def parameter(self, name: str, shape: tuple[int, ...], draw: Draw) -> Parameter:
        return Parameter(draw(torch.empty(shape, dtype=torch.float32), self.generator))


class Stored:
    """A `state_dict`, whose tensors are each checked as they are taken, before anything is run.

    A network made of them alone is no larger than its file, whatever the file describes.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.left, self.prefix = dict(tensors), ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.left

    def under(self, name: str) -> Stored:
        part = Stored({})
        part.left, part.prefix = self.left, f"{self.prefix}{name}."
        return part

    def parameter(self, name: str, shape: tuple[int, ...], draw: Draw) -> Parameter:
        return Parameter(self.reals(name, *shape))

    def reals(self, name: str, *shape: int | None) -> Tensor:
        """A size of None may be any."""
        return self._take(name, shape, (torch.float32, torch.float64))

    def integers(self, name: str, size: int | None = None) -> Tensor:
        return self._take(name, (size,), (torch.int64,))

    def forest(self, name: str) -> Forest:
        prefix = self.under(name).prefix
        own = [key for key in self.left if key.startswith(prefix)]
        return Forest.from_state({key.removeprefix(prefix): self.left.pop(key) for key in own})

    def _take(
        self, name: str, shape: tuple[int | None, ...], dtypes: tuple[torch.dtype, ...]
    ) -> Tensor:
        tensor = self.left.pop(name := self.prefix + name)
        fits = (wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True))
        if tensor.dtype not in dtypes or tensor.dim() != len(shape) or not all(fits):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(
                f"{name} should be {dtypes[0]} [{expected}], but is {tensor.dtype} "
                f"{list(tensor.shape)}"
            )
        return tensor


Weights = Drawn | Stored


class Dense(torch.nn.Module):
    """`torch.nn.Linear`, which can take its first weights from no generator but the global one."""

    def __init__(self, inputs: int, outputs: int, weights: Weights) -> None:
        super().__init__()
        self.weight = weights.parameter("weight", (outputs, inputs), by_fan_in(inputs))
        self.bias = weights.parameter("bias", (outputs,), by_fan_in(inputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)
