"""Holds a `Forest` inside a module."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..forest import Forest
from ..forest.forest import FORMAT_VERSION
from ..forest.trees import Trees


class ForestBuffers(torch.nn.Module):
    """A forest that follows its module between devices, and that no cast can round.

    The `state_dict` and a pickle hold the trees and a format version. Loading either validates
    them and rebuilds the plan.
    """

    def __init__(self, forest: Forest) -> None:
        super().__init__()
        if not isinstance(forest, Forest):
            raise TypeError(
                f"forest must be a Forest, got {type(forest).__name__}: see Forest.from_model"
            )
        self._hold(forest)

    def _hold(self, forest: Forest) -> None:
        self.register_buffer("version", torch.tensor(FORMAT_VERSION, device=forest.feature.device))
        for name, field in forest._asdict().items():
            self.register_buffer(name, field, persistent=name in Trees._fields)

    def get(self) -> Forest:
        buffers: dict[str, Any] = self._buffers
        return Forest(*[buffers[name] for name in Forest._fields])

    def extra_repr(self) -> str:
        return f"n_trees={self.get().n_trees}, n_nodes={self.get().n_nodes}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Learn the device from an empty probe: `fn` itself may cast, or discard contents.
        forest = self.get()
        device = fn(forest.feature.new_empty(0)).device
        if forest.feature.is_meta:
            self._hold(Forest(*(torch.zeros_like(field, device=device) for field in forest)))
        else:
            self._hold(forest.to(device))
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        current = self.get()
        known = current.state()
        unexpected_keys += [prefix + name for name in state if name not in known]
        if not state:
            missing_keys += [prefix + name for name in known]
            return
        try:
            forest = Forest.from_state(state)
        except ValueError as error:
            error_msgs.append(f"{prefix.rstrip('.')}: {error}")
            return
        if forest.n_nodes != current.n_nodes:
            error_msgs.append(
                f"{prefix.rstrip('.')}: the stored forest has {forest.n_nodes} nodes, "
                f"but the module was built for {current.n_nodes}"
            )
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        self._hold(forest.to((state["feature"] if assign else current.feature).device))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.get(),)
