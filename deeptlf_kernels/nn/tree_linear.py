from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Proxy

from ..forest import Forest
from ..ops.tree_linear import build_table, tree_linear
from ..torch_private import n_writes, own_buffers
from .forest_buffers import ForestBuffers
from .forest_module import ForestModule, initial_device
from .rows import shaped_like


class TreeLinear(ForestModule):
    """A linear layer on the bits of a forest, from the raw `x[..., F]` to `[..., out_features]`.

    `weight` is `[n_nodes, out_features]`, the transpose of `torch.nn.Linear`'s, and starts as that
    one does. No gradient flows to `x`.

    Parameters
    ----------
    forest : Forest
        It moves with the module and is part of its `state_dict`.
    out_features : int
        The size of the last dimension.
    bias : bool
        Whether the layer has one.
    device, dtype : optional
        Those of the parameters. By default, the forest's device and PyTorch's default dtype.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0, 1], [0.5, 0.5], default_left=[True, True])
    >>> dk.TreeLinear(forest, 16)(torch.randn(100, 2)).shape
    torch.Size([100, 16])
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
        device = initial_device(device, forest.feature)
        self.forest.to(device)
        weight = torch.empty(forest.n_nodes, out_features, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.bias = torch.nn.Parameter(weight.new_empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new weights."""
        bound = max(len(self.weight), 1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return self._as_leaf(x)
        rows, forest = self.forest.rows_and_forest(x)
        return shaped_like(tree_linear(rows, forest, self.weight, self.bias), x)

    def freeze(self) -> torch.nn.Module:
        """An inference module on a copy of the current weights, which is much faster on few rows.

        It has the `state_dict` of this layer, and builds its tables once and not at each call.

        Examples
        --------
        >>> import torch, deeptlf_kernels as dk
        >>> layer = dk.TreeLinear(dk.Forest.from_arrays([0], [0.5], default_left=[True]), 16)
        >>> torch.allclose(layer.freeze()(torch.ones(1)), layer(torch.ones(1)))
        True
        """
        return FrozenTreeLinear(self.forest.get(), self.weight, self.bias).eval()

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}, bias={self.bias is not None}"


class FrozenTreeLinear(ForestModule):
    """Has the `state_dict` of a `TreeLinear`, and rebuilds its table when loaded, cast or moved."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, forest: Forest, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.forest = ForestBuffers(forest)
        # A tensor made in inference mode would not count the writes to it.
        with torch.inference_mode(False):
            self.register_buffer("weight", weight.detach().clone())
            self.register_buffer("bias", None if bias is None else bias.detach().clone())
        self.register_load_state_dict_post_hook(FrozenTreeLinear._build)
        self._build()

    def _build(self, *_: Any) -> None:
        with torch.inference_mode(False):
            forest = self.forest.with_contents()
            if self.weight.is_meta or forest is None:
                table = self.weight.new_empty(0)
            else:
                table = build_table(forest, self.weight)
        # The child's buffers are never cast or pickled. And DDP sends this one after the forest's
        # mark, which arrives whole even if another rank's forest makes a table of another size.
        self.forest.register_buffer("table", table, persistent=False)
        self._built = id(self.weight), id(table), n_writes(self.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._build()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._build()

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return self._as_leaf(x)
        rows, forest = self.forest.rows_and_forest(x)
        if not torch.compiler.is_compiling() and not self._table_is_current():
            return shaped_like(tree_linear(rows, forest, self.weight, self.bias), x)
        op = torch.ops.deeptlf._tree_linear_frozen.default
        return shaped_like(op(rows, forest, self.weight, self.bias, self._table), x)

    @property
    def _table(self) -> Tensor:
        return own_buffers(self.forest)["table"]

    def _table_is_current(self) -> bool:
        """Rebuilds it after a write to `weight`. False while `weight` alone is swapped out."""
        weight_id, table_id, version = self._built
        weight, table = self.weight, self._table
        if id(weight) != weight_id or id(table) != table_id:
            return id(table) != table_id
        if n_writes(weight) != version:
            self._build()
        return True

    def extra_repr(self) -> str:
        return f"out_features={self.weight.shape[1]}, bias={self.bias is not None}"
