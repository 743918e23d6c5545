"""Holds a `Forest` inside a module, out of reach of whatever rewrites parameters and buffers."""

import warnings
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from deeptlf_runtime.engine import Engine
from deeptlf_runtime.trees import Trees

from ..forest import Forest, trees_of
from ..torch_private import (
    in_transform,
    n_writes,
    outside_transforms,
    own_buffers,
    run_while_tracing,
)
from .rows import as_rows

_REQUIRED = ("version", *Trees._fields)
_STORED = (*_REQUIRED, "tree_output")
_OTHER_RANK = "this is not the forest that rank 0 has, or whose buffers were copied here"


class _Held(NamedTuple):
    forest: Forest
    tree_output: Tensor | None

    def to(self, device: torch.device | str) -> "_Held":
        forest, output = self
        return _Held(forest.to(device), None if output is None else output.to(device))

    def state(self) -> dict[str, Tensor]:
        forest, output = self
        return forest.state() | ({} if output is None else {"tree_output": output})


class ForestBuffers(torch.nn.Module):
    """A forest that follows its module between devices, and that only `load_state_dict` changes.

    Its tensors are not registered, so that weight averaging, `to_empty`, casts and DDP never see
    them. The `state_dict` and a pickle hold a copy of the trees and a format version. Loading
    either validates them and rebuilds the plan. The output to which each tree adds, if it has only
    one, counts as part of the trees.

    The one buffer, `mark`, is a checksum of the trees in 32 signs, which averaging and casts leave
    alone. Where PyTorch hands one module the buffers of another (`functional_call`, DDP), it shows
    whether the weights that came with it were meant for this forest.
    """

    mark: Tensor
    _engine: Engine | None

    def __init__(
        self,
        forest: Forest,
        device: torch.device | str | None = None,
        tree_output: Tensor | None = None,
    ) -> None:
        super().__init__()
        require_forest(forest)
        self._hold(forest, tree_output, forest.feature.device if device is None else device)

    def _hold(self, forest: Forest, output: Tensor | None, device: torch.device | str) -> None:
        if output is not None:
            with torch.inference_mode(False):
                output = output.to(forest.feature.device, torch.int32, copy=True)
        self._source = _Held(forest, output)
        self._signs, self._engine = _signs(self._source), None
        self._move(torch.empty(0, device=device))

    def _move(self, like: Tensor) -> None:
        # `_source` keeps its contents while the module is on the meta device.
        if not like.is_meta and self.with_contents() is not None:
            self._source = self._source.to(like.device)
        self._here = self._source.to("meta") if like.is_meta else self._source
        self._elsewhere: dict[torch.device, _Held] = {}
        self.register_buffer("mark", like.new_tensor(self._signs), persistent=False)
        self._mark_id, self._mark_writes = id(self.mark), 0

    def get(self) -> Forest:
        """The forest, on the module's device."""
        return self._on(self.mark.device).forest

    def outputs(self, device: torch.device | None = None) -> Tensor | None:
        """The `tree_output` of the operators, by default on the module's device."""
        if self._here.tree_output is None:
            return None
        return self._on(device or self.mark.device).tree_output

    def forget_outputs(self) -> None:
        """Let every tree add to every output."""
        self._hold(self._source.forest, None, self.mark.device)

    def with_contents(self) -> Forest | None:
        """The forest on some real device, unless it was given on the meta device."""
        return None if self._source.forest.feature.is_meta else self._source.forest

    def rows_and_forest(self, x: Tensor) -> tuple[Tensor, Forest]:
        """A module's input `x[..., F]` as rows, and the forest on the device of those rows."""
        rows = as_rows(x)
        forest, compiling = self._on(rows.device).forest, torch.compiler.is_compiling()
        if rows.shape[1] > forest.n_features:
            if not may_be_wider(forest):
                raise RuntimeError(
                    f"x has {rows.shape[1]} columns, and the forest has {forest.n_features} "
                    "features. They are read by position, so pass only those that it was fitted on"
                )
            _warn_of_surplus()
        if not compiling:
            self._check_mark()
        elif _is_distributed():
            _require_mark(own_buffers(self)["mark"], self._signs, _OTHER_RANK)
        return rows, forest

    def engine(self) -> Engine:
        """The forest for the runtime's kernels, made at first use."""
        self._check_mark()
        if self._engine is None:
            self._engine = Engine(trees_of(self._on(torch.device("cpu")).forest))
        return self._engine

    def _check_mark(self) -> None:
        mark = own_buffers(self)["mark"]
        if id(mark) != self._mark_id:
            _require_mark(mark, self._signs, "the buffers come from a module with another forest")
        elif n_writes(mark) != self._mark_writes:
            _require_mark(mark, self._signs, _OTHER_RANK)
            self._mark_writes = n_writes(mark)

    def _on(self, device: torch.device) -> _Held:
        if self._here.forest.feature.device == device:
            return self._here
        # DataParallel, FSDP and functional_call change a module's device without calling `to`.
        if self.with_contents() is None:
            raise RuntimeError(
                "the module was built from a Forest on the meta device, which has no contents: "
                "load a state_dict, or build it from the real Forest with device='meta'"
            )
        if torch.compiler.is_compiling() or in_transform():
            return self._source.to(device)
        if device not in self._elsewhere:
            with torch.inference_mode(False):
                self._elsewhere[device] = self._source.to(device)
        return self._elsewhere[device]

    def __getattr__(self, name: str) -> Any:
        if name in _STORED and name in (state := self._here.state()):
            return state[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _STORED:
            return super().__setattr__(name, value)
        # `functional_call` assigns each entry of a `state_dict`.
        if torch.compiler.is_compiling():
            return None
        own = self._source.state().get(name, torch.empty(0, device="cpu"))
        new, held = _contents(value), _contents(own)
        if new is None or held is None:
            return None
        if new.shape[new.ndim - held.ndim :] != held.shape or not np.array_equal(
            new, np.broadcast_to(held, new.shape), equal_nan=True
        ):
            raise RuntimeError(
                f"{name} belongs to another forest: only load_state_dict replaces a module's forest"
            )

    def extra_repr(self) -> str:
        return f"n_trees={self._here.forest.n_trees}, n_nodes={self._here.forest.n_nodes}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `fn` may cast, or discard contents, so it only gets to show where things go.
        self._move(fn(self.mark))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Copies, since averaging and distributed checkpoints write into a `state_dict`.
        held = self._here if self.with_contents() is None else self._on(self.mark.device)
        destination.update({prefix + name: t.clone() for name, t in held.state().items()})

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
        unexpected_keys += [prefix + name for name in state if name not in _STORED]
        if not state:
            missing_keys += [prefix + name for name in _REQUIRED]
            return
        if self.mark.is_meta and all(tensor.is_meta for tensor in state.values()):
            return
        try:
            forest = Forest.from_state(state)
            _check_replacement(forest, self._source.forest)
        except ValueError as error:
            error_msgs.append(f"{prefix.rstrip('.')}: {error}")
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        device = (state["feature"] if assign else self.mark).device
        self._hold(forest, state.get("tree_output"), device)

    def __reduce__(self) -> tuple[Any, ...]:
        # No device but meta is named, so that `map_location` decides.
        forest, output = self._source if self.mark.is_meta else self._on(self.mark.device)
        arguments = forest, "meta" if self.mark.is_meta else None, output
        return type(self), arguments, {"training": self.training}


def may_be_wider(forest: Forest) -> bool:
    """Whether it could come from `Forest.from_arrays`, which need not be told the width of x."""
    return forest.n_trees == forest.n_nodes


def require_forest(forest: Any) -> Forest:
    if not isinstance(forest, Forest):
        raise TypeError(
            f"forest must be a Forest, got {type(forest).__name__}: see Forest.from_model"
        )
    return forest


def _check_replacement(new: Forest, held: Forest) -> None:
    if new.n_nodes != held.n_nodes:
        raise ValueError(
            f"the stored forest has {new.n_nodes} nodes, and the module was made for {held.n_nodes}"
        )
    if not held.feature.is_meta and new.feature.equal(held.feature.cpu()):
        within = partial(new.threshold.allclose, held.threshold.cpu(), atol=0, equal_nan=True)
        if within(rtol=1e-6) and not within(rtol=0):
            raise ValueError(
                "the stored thresholds differ from the module's only by rounding, which would "
                "reroute tied rows. Leave a forest's entries out of any average of state_dicts"
            )


def _signs(held: _Held) -> tuple[int, ...]:
    checksum = 0
    if not held.forest.feature.is_meta:
        for field in [*held.state().values()][1:]:
            checksum = zlib.crc32(field.numpy(force=True).tobytes(), checksum)
    return tuple(1 if checksum >> bit & 1 else -1 for bit in range(32))


def _contents(tensor: Tensor) -> np.ndarray | None:
    """The values under any `torch.func` wrappers, if there are any."""
    tensor = torch.func.debug_unwrap(tensor)
    if type(tensor) is not Tensor or tensor.is_meta:
        return None
    with outside_transforms():
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


@run_while_tracing
def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@run_while_tracing
def _require_mark(mark: Tensor, signs: tuple[int, ...], problem: str) -> None:
    if (marks := _contents(mark)) is not None and (marks * signs < 0).any():
        raise RuntimeError(
            f"{problem}. Weights belong to the forest that they were made for, so modules "
            "that exchange or stack them must be built from the same one"
        )


@run_while_tracing
def _warn_of_surplus() -> None:
    warnings.warn(
        "x has more columns than the forest has features. If that is meant, give "
        "Forest.from_arrays its n_features",
        stacklevel=2,
    )
