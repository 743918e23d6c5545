"""The activations, by the names that the estimators take. A new one is a row here."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    # Its number in csrc/core. Without one, it trains and predicts as plain PyTorch.
    kernel: int | None = None


# Between dense layers.
HIDDEN = {
    "relu": Activation(F.relu, 1),
    "swish": Activation(F.silu, 2),
}
# On the weights of a soft tree's gates.
GATE = {
    "identity": Activation(torch.positive, 0),
    "tanh": Activation(torch.tanh, 1),
    "hardtanh": Activation(F.hardtanh, 2),
}


def kernel_of(function: object, table: Mapping[str, Activation]) -> int | None:
    return next((row.kernel for row in table.values() if row.function == function), None)
