import torch
from torch import Tensor

from ..ops.checks import MAX_DEPTH
from ..ops.neurotree import neurotree
from .rows import as_rows, shaped_like


class NeuroTree(torch.nn.Module):
    """The mean of `n_trees` soft trees, from `[..., in_features]` to `[..., out_features]`.

    The gates start out suited to inputs of about zero mean and unit variance. In an `oblivious`
    tree all nodes of a level share one gate.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        n_trees: int = 64,
        depth: int = 4,
        oblivious: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"in_features": in_features, "out_features": out_features, "n_trees": n_trees}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1, got {size}")
        if not 1 <= depth <= MAX_DEPTH:
            raise ValueError(f"depth must be 1 to {MAX_DEPTH}, got {depth}")
        self.in_features, self.out_features = in_features, out_features
        self.n_trees, self.depth, self.oblivious = n_trees, depth, oblivious

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(n_trees, *shape, device=device, dtype=dtype))

        n_gates = depth if oblivious else 2**depth - 1
        self.weight = parameter(n_gates, in_features)
        self.bias = parameter(n_gates)
        self.leaves = parameter(2**depth, out_features)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.weight, std=self.in_features**-0.5)
        torch.nn.init.uniform_(self.bias, -0.5, 0.5)
        torch.nn.init.normal_(self.leaves, std=0.1)

    def forward(self, x: Tensor) -> Tensor:
        return shaped_like(neurotree(as_rows(x), self.weight, self.bias, self.leaves), x)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, n_trees={self.n_trees}, "
            f"depth={self.depth}, oblivious={self.oblivious}"
        )
