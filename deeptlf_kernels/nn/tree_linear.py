from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..forest import Forest
from ..ops.tree_linear import build_table, tree_linear
from .forest_buffers import ForestBuffers


class TreeLinear(torch.nn.Module):
    """A linear layer on the bits of `forest`, taking the raw rows `x[B, F]`.

    `weight` is `[n_nodes, out_features]`, the transpose of `torch.nn.Linear`'s, and starts as that
    one does. The forest moves with the module and is part of its `state_dict`.
    """

    def __init__(
        self,
        forest: Forest,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if out_features < 1:
            raise ValueError(f"out_features must be at least 1, got {out_features}")
        self.forest = ForestBuffers(forest)
        self.out_features = out_features
        device = device or forest.feature.device
        self.forest.to(device)
        weight = torch.empty(forest.n_nodes, out_features, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.bias = torch.nn.Parameter(weight.new_empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(len(self.weight), 1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return tree_linear(x, self.forest.get(), self.weight, self.bias)

    def freeze(self) -> torch.nn.Module:
        """An inference module on a copy of the current weights, with its tables prebuilt."""
        return FrozenTreeLinear(self.forest.get(), self.weight, self.bias).eval()

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}, bias={self.bias is not None}"


class FrozenTreeLinear(torch.nn.Module):
    """Has the `state_dict` of a `TreeLinear`, and rebuilds its table when loaded, cast or moved."""

    weight: Tensor
    bias: Tensor | None
    table: Tensor

    def __init__(self, forest: Forest, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.forest = ForestBuffers(forest)
        self.register_buffer("weight", weight.detach().clone())
        self.register_buffer("bias", None if bias is None else bias.detach().clone())
        self.register_load_state_dict_post_hook(FrozenTreeLinear._build)
        self._build()

    def _build(self, *_: Any) -> None:
        table = build_table(self.forest.get(), self.weight)
        self.register_buffer("table", table, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._build()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.forest.get(), self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        op = torch.ops.deeptlf._tree_linear_frozen.default
        return op(x, self.forest.get(), self.weight, self.bias, self.table)
