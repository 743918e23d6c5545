"""Links: how a raw prediction becomes a mean or a probability."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


def _sigmoid(margin: Tensor) -> Tensor:
    """`torch.sigmoid` rounds the last few values of a batch in another way."""
    return (margin.neg().exp() + 1).reciprocal()


def _softplus(margin: Tensor) -> Tensor:
    return torch.logaddexp(margin, margin.new_zeros(()))


def _expectiles(margin: Tensor) -> Tensor:
    """XGBoost keeps them in order by making each a positive step above the one before."""
    return torch.cat([margin[..., :1], _softplus(margin[..., 1:]) + 1e-6], -1).cumsum(-1)


# By the name of the link. Each takes and gives `[..., outputs]`.
INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda margin: margin,
    "log": torch.exp,
    "logit": _sigmoid,  # of each output alone, so also one class against all others
    "softmax": lambda margin: margin.softmax(-1),
    "softplus": _softplus,
    "sqrt": lambda margin: margin * margin.abs(),
    "hinge": lambda margin: (margin > 0).to(margin.dtype),
    "sorted": lambda margin: margin.sort(-1).values,
    "expectiles": _expectiles,
    "mean_and_variance": lambda m: torch.cat([m[..., :1], (2 * m[..., 1:]).exp()], -1),
}


class Link(NamedTuple):
    """A model's prediction is `INVERSES[name](scale * margin)`.

    Two more names say that there is no such function: "custom", for a model that records no
    objective or its owner's own, and "unknown", for an `objective` that this release has not met.
    """

    name: str
    scale: float = 1.0
    objective: str = ""

    def inverse(self, margin: Tensor) -> Tensor:
        """The prediction for `margin[..., outputs]`, in the same shape."""
        scaled = margin if self.scale == 1 else margin * self.scale
        if self.name == "custom":
            warnings.warn(
                "the model has a custom objective, or records none, so this is its raw prediction: "
                "apply the objective's link yourself",
                stacklevel=3,
            )
            return scaled
        if self.name not in INVERSES:
            raise ValueError(
                f"the link of the objective {self.objective!r} is not known, so only the model's "
                "raw prediction can be given"
            )
        return INVERSES[self.name](scaled)
