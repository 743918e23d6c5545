"""Several networks as one module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import arguments
from .booster import BoosterArchitecture
from .columns import Normalizer
from .deeptlf import DeepTLFArchitecture
from .monotone import BENDS, Monotone, Steps
from .neurotree import NeuroTreeArchitecture
from .weights import Stored

Architecture = BoosterArchitecture | DeepTLFArchitecture | NeuroTreeArchitecture
FAMILIES: dict[str, type[Architecture]] = {
    "booster": BoosterArchitecture,
    "deeptlf": DeepTLFArchitecture,
    "mlp": DeepTLFArchitecture,
    "neurotree": NeuroTreeArchitecture,
}


def architecture_from_json(data: Mapping[str, Any]) -> Architecture:
    """Only the Hybrid's members name their family."""
    family = data.get("family", "deeptlf" if "hidden_sizes" in data else "neurotree")
    return FAMILIES[arguments.choice("a member's family", family, FAMILIES)](**data)


def load_member(
    architecture: Architecture, stored: Stored, normalizer: Normalizer, n_outputs: int
) -> torch.nn.Module:
    if "step_scale" not in stored:
        return architecture.load(stored, normalizer, n_outputs)
    network = architecture.load(stored.under("network"), normalizer, n_outputs + BENDS)
    return Monotone(network, Steps.read(stored, n_outputs), stored)


class Committee(torch.nn.Module):
    """The weighted sum of several networks' outputs, from `x` alone."""

    weights: Tensor

    def __init__(
        self, normalizer: Normalizer, members: Iterable[torch.nn.Module], weights: Tensor
    ) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.members = torch.nn.ModuleList(members)
        self.register_buffer("weights", weights)

    @classmethod
    def load(
        cls, stored: Stored, architectures: Sequence[Architecture], n_outputs: int
    ) -> Committee:
        normalizer = Normalizer.load(stored.under("normalizer"))
        members = (
            load_member(architecture, stored.under(f"members.{k}"), normalizer, n_outputs)
            for k, architecture in enumerate(architectures)
        )
        return cls(normalizer, members, stored.reals("weights", len(architectures)))

    def forward(self, x: Tensor) -> Tensor:
        dense, codes = self.normalizer(x)
        outputs = torch.stack([member(x, dense, codes) for member in self.members], dim=2)
        return (outputs * self.weights).sum(2)
