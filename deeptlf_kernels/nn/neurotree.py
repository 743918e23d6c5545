import torch
from torch import Tensor
from torch.fx import Proxy

from ..ops.checks import MAX_DEPTH
from ..ops.leaf_weights import leaf_weights
from ..ops.neurotree import neurotree
from .rows import as_rows, shaped_like
from .tracing import Opaque

# A new layer's output has this share of its input's spread, as a new `torch.nn.Linear`'s has.
_SPREAD = 3**-0.5
# For the share g that a new gate gives a random row: the mean of g^2 + (1 - g)^2, and the same sum
# for the gate's mean share. Their powers give the variance of a tree with random leaves.
_OF_A_ROW, _OF_THE_MEAN = 0.592, 0.508


class NeuroTree(Opaque):
    """The mean of `n_trees` soft trees, from `[..., in_features]` to `[..., out_features]`.

    A new layer suits inputs of about zero mean and unit variance, and its output varies as much as
    a new `torch.nn.Linear`'s, so layers can be stacked. Train one layer with `Adam(lr=1e-2)`, and
    a stack, or a layer among others, with `Adam(lr=1e-3)`.

    Parameters
    ----------
    in_features, out_features : int
        The sizes of the last dimension.
    n_trees : int
        How many trees are averaged.
    depth : int
        From 1 to 10. A tree has `2**depth` leaves.
    oblivious : bool
        Whether all nodes of a level share one gate.
    device, dtype : optional
        Those of `weight`, `bias` and `leaves`, which are the arguments of `neurotree`.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> x = torch.randn(512, 4)
    >>> y = x[:, :1] * x[:, 1:2]
    >>> layer = dk.NeuroTree(4, 1)
    >>> optimizer = torch.optim.Adam(layer.parameters(), lr=1e-2)
    >>> for _ in range(100):
    ...     optimizer.zero_grad()
    ...     torch.nn.functional.mse_loss(layer(x), y).backward()
    ...     optimizer.step()
    >>> bool(torch.nn.functional.mse_loss(layer(x), y) < 0.1)
    True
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

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new gates and leaves."""
        torch.nn.init.normal_(self.weight, std=self.in_features**-0.5)
        torch.nn.init.uniform_(self.bias, -0.5, 0.5)
        variance = (_OF_A_ROW**self.depth - _OF_THE_MEAN**self.depth) / self.n_trees
        torch.nn.init.normal_(self.leaves, std=_SPREAD * variance**-0.5)
        self.leaves.sub_(self.leaves.mean(1, keepdim=True))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return self._as_leaf(x)
        return shaped_like(neurotree(as_rows(x), self.weight, self.bias, self.leaves), x)

    def leaf_probabilities(self, x: Tensor) -> Tensor:
        """The share of each row that reaches each leaf. Gradients flow through it.

        Parameters
        ----------
        x : Tensor of shape [..., in_features]

        Returns
        -------
        Tensor of shape [..., n_trees, 2**depth]
            Each tree's shares sum to 1, and are in the order of `leaves`.

        Examples
        --------
        >>> import torch, deeptlf_kernels as dk
        >>> dk.NeuroTree(4, 1, n_trees=8, depth=3).leaf_probabilities(torch.randn(100, 4)).shape
        torch.Size([100, 8, 8])
        """
        logits = torch.nn.functional.linear(
            as_rows(x), self.weight.flatten(0, 1), self.bias.flatten()
        )
        gates = logits.sigmoid().unflatten(1, self.bias.shape)
        if self.oblivious:
            gates = gates[:, :, [node.bit_length() - 1 for node in range(1, 2**self.depth)]]
        return shaped_like(leaf_weights(gates), x)

    def feature_weights(self, x: Tensor) -> Tensor:
        """How much the output depends on each feature, around a sample of rows.

        A feature's weight is its standard deviation times the root mean square of the outputs'
        derivatives in it. The gates' own weights would mislead, since most of them cancel.

        Parameters
        ----------
        x : Tensor of shape [..., in_features]
            At least two rows.

        Returns
        -------
        Tensor of shape [in_features]
            Shares that sum to 1, or zeros if the output is constant.

        Examples
        --------
        >>> import torch, deeptlf_kernels as dk
        >>> layer = dk.NeuroTree(2, 1)
        >>> _ = torch.nn.init.zeros_(layer.weight[:, :, 0])
        >>> layer.feature_weights(torch.randn(100, 2)).tolist()
        [0.0, 1.0]
        """
        if len(rows := as_rows(x)) < 2:
            raise ValueError(f"x must have at least 2 rows, got {len(rows)}")
        wide = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.inference_mode(False), torch.enable_grad():
            tensors = rows, self.weight, self.bias, self.leaves
            rows, *parameters = (t.detach().to(wide, copy=True) for t in tensors)
            out = neurotree(rows.requires_grad_(), *parameters)
            squares = rows.new_zeros(self.in_features)
            for total in out.sum(0):
                squares += torch.autograd.grad(total, rows, retain_graph=True)[0].square().mean(0)
        weights = squares.sqrt() * rows.detach().std(0)
        return weights / weights.sum().clamp(min=torch.finfo(wide).tiny)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, n_trees={self.n_trees}, "
            f"depth={self.depth}, oblivious={self.oblivious}"
        )
