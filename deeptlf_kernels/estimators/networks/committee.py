"""Several networks as one module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ...torch_private import has_forward_hooks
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
    "shift": DeepTLFArchitecture,
}


def architecture_from_json(data: Mapping[str, Any]) -> Architecture:
    return FAMILIES[arguments.choice("a member's family", data["family"], FAMILIES)](**data)


def load_member(
    architecture: Architecture, stored: Stored, normalizer: Normalizer, n_outputs: int
) -> Module:
    if "step_scale" not in stored:
        return architecture.load(stored, normalizer, n_outputs)
    network = architecture.load(stored.under("network"), normalizer, n_outputs + BENDS)
    return Monotone(network, Steps.read(stored, n_outputs), stored)


class Committee(Module):
    """The weighted sum of several networks' outputs, from `x` alone."""

    weights: Tensor

    def __init__(self, normalizer: Normalizer, members: Iterable[Module], weights: Tensor) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.members = torch.nn.ModuleList(members)
        self.register_buffer("weights", weights)

    @classmethod
    def load(
        cls, stored: Stored, architectures: Sequence[Architecture], n_outputs: int
    ) -> Committee:
        """From all that is left of `stored`."""
        normalizer = Normalizer.load(stored.under("normalizer"))
        members = [
            load_member(architecture, stored.under(f"members.{k}"), normalizer, n_outputs)
            for k, architecture in enumerate(architectures)
        ]
        weights = stored.reals("weights", len(architectures))
        if stored.left:
            raise ValueError(f"nothing reads its tensor {min(stored.left)}")
        return cls(normalizer, members, weights)

    @classmethod
    def copy_of(
        cls, module: Module, architectures: Sequence[Architecture], n_outputs: int
    ) -> Committee:
        """What a model file would keep of `module`, on the CPU."""
        tensors = {name: t.to("cpu", copy=True) for name, t in module.state_dict().items()}
        return cls.load(Stored(tensors), architectures, n_outputs)

    @classmethod
    def twin_of(
        cls,
        module: Module,
        architectures: Sequence[Architecture],
        n_outputs: int,
        rescale: Rescale | None = None,
    ) -> Committee | None:
        """The copy, if it predicts the same when `rescale` follows it."""
        try:
            twin = cls.copy_of(module, architectures, n_outputs)
        except (KeyError, ValueError):
            return None
        whole = twin if rescale is None else MarginModule(twin, rescale)
        return twin if _outline(whole) == _outline(module) else None

    def place(self, device: torch.device) -> Self:
        """On a CPU, it is the float64 measure of its program, and stands in for it."""
        return self.to(device, torch.float64 if device.type == "cpu" else torch.float32).eval()

    def forward(self, x: Tensor) -> Tensor:
        dense, codes = self.normalizer(x)
        outputs = torch.stack([member(x, dense, codes) for member in self.members], dim=2)
        return (outputs * self.weights).sum(2)


class Rescale(Module):
    """`shift + factor * output`. They are no buffers, so that a cast never rounds them for good."""

    def __init__(self, shift: np.ndarray, factor: np.ndarray) -> None:
        super().__init__()
        self.shift, self.factor = shift.tolist(), factor.tolist()

    def forward(self, output: Tensor) -> Tensor:
        return output * output.new_tensor(self.factor) + output.new_tensor(self.shift)


class MarginModule(Committee):
    """An estimator's `module_`: the networks of `committee`, with outputs on the link scale."""

    def __init__(self, committee: Committee, rescale: Rescale) -> None:
        super().__init__(committee.normalizer, committee.members, committee.weights)
        self.rescale = rescale
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.rescale(super().forward(x))


def _outline(module: Module) -> list[Any]:
    """All that a module's predictions depend on, besides its `state_dict`."""
    settings = ("forward", "activation", "shift", "factor")
    return [
        (name, type(part), has_forward_hooks(part), *map(vars(part).get, settings))
        for name, part in module.named_modules(remove_duplicate=False)
    ]


def training_state(module: Module) -> list[Any]:
    """What further training depends on too."""
    modes = [(part.training, vars(part).get("dropout")) for part in module.modules()]
    return modes + [(weight.dtype, weight.requires_grad) for weight in module.parameters()]
