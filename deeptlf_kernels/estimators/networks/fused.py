"""The networks' layers as a fit on the CPU runs them: one kernel each, forward and backward.

A step of a few hundred rows otherwise spends more on its hundred small operators than on their
arithmetic. A fit asks for these with `fused=True`. The networks' own code is their twin.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...forest import Forest
from ...ops import backend

_ops = torch.ops.deeptlf

# More would leave the cache, and then take as long to read back as to compute again.
_MOST_KEPT_GATES = 2**22


def serves(rows: Tensor) -> bool:
    """Whether there are kernels for these. They cannot be traced, and give the rows no gradient."""
    return rows.is_cpu and rows.dtype == torch.float32 and not backend.TRITON_ON_CPU


def dense_layers(
    x: Tensor,
    layers: Sequence[tuple[Tensor, Tensor]],
    activation: int,
    dropouts: Sequence[float],
    generator: torch.Generator | None,
) -> Tensor:
    """`layers` are weights and biases, with `activation` and one of `dropouts` between each two.

    `activation` is a kernel's number. The first weight is `[inputs, outputs]` and may have a bias
    for each row. The others are as `torch.nn.Linear` has them.
    """
    seeds = [0] * len(dropouts)
    if any(dropouts):
        seeds = torch.randint(2**32, [len(dropouts)], generator=generator).tolist()
    after = [(activation, *pair) for pair in zip(dropouts, seeds, strict=True)]
    return _DenseLayers.apply([*after, (0, 0.0, 0)], x, *(t for layer in layers for t in layer))


class _DenseLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, after: list[tuple[int, float, int]], x: Tensor, *own: Tensor) -> Tensor:
        kept: list[Tensor] = []
        for k, (weight, bias) in enumerate(zip(own[::2], own[1::2], strict=True)):
            out, slope = _ops._dense_cpu.default(x, weight, k > 0, bias, *after[k])
            kept += x, weight, slope
            x = out
        ctx.save_for_backward(*kept)
        ctx.by_row = own[1].dim() == 2
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, need_x, grads = ctx.saved_tensors, ctx.needs_input_grad[1], list[Tensor]()
        for k in reversed(range(len(kept) // 3)):
            x, weight, slope = kept[3 * k : 3 * k + 3]
            grad, *grads[:0] = _ops._dense_backward_cpu.default(
                grad, x, weight, k > 0, slope, k > 0 or not ctx.by_row, k > 0 or need_x
            )
        return None, grad if need_x else None, *grads


class BitLayer(torch.autograd.Function):
    """`((bits - means) * scales) @ weight + bias`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forest: Forest, *own: Tensor) -> Tensor:
        means, scales, weight, bias = own
        ctx.save_for_backward(x, means, scales)
        ctx.forest = forest
        weight = weight * scales[:, None]
        return _ops._tree_linear_table.default(x, forest, weight, bias - means @ weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, means, scales = ctx.saved_tensors
        weight, bias = _ops._tree_linear_table_backward.default(grad, x, ctx.forest), grad.sum(0)
        weight.addcmul_(means[:, None], bias, value=-1).mul_(scales[:, None])
        return None, None, None, None, weight, bias


class Scaling(NamedTuple):
    """Output j is multiplied by `values[j]`, whose logarithm is `gain * scale[sources[j]]` + c."""

    values: Tensor
    sources: Tensor
    gain: float


class FeatureLayer(torch.autograd.Function):
    """`scaling` and `scale` may be None, and `waves` empty."""

    @staticmethod
    def forward(
        ctx: Any,
        dense: Tensor,
        codes: Tensor,
        means: Tensor,
        scaling: Scaling | None,
        scale: Tensor | None,
        embedding: Tensor,
        *waves: Tensor,
    ) -> Tensor:
        tables = (dense.contiguous(), codes.contiguous(), embedding, means)
        out = _ops._features_cpu.default(*tables, waves, scaling and scaling.values)
        ctx.save_for_backward(out, scale, *tables, *waves)
        ctx.scaling = scaling
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, scale, dense, codes, embedding, means, *waves = ctx.saved_tensors
        scaling = ctx.scaling
        embedding, logs, *curves = _ops._features_backward_cpu.default(
            grad, out, dense, codes, embedding, means, waves, scaling and scaling.values
        )
        if scaling:
            scale = torch.zeros_like(scale).index_add_(0, scaling.sources, logs, alpha=scaling.gain)
        own = [scale, embedding if codes.shape[1] else None, *([None, *curves] if waves else [])]
        return None, None, None, None, *own


def soft_trees(
    x: Tensor, weight: Tensor, bias: Tensor, norm: Tensor, leaves: Tensor, squash: int
) -> Tensor:
    """`neurotree`, with each gate's weights squashed, squared and brought to its L1 `norm`."""
    keep = torch.is_grad_enabled() and len(x) * bias.numel() <= _MOST_KEPT_GATES
    return _SoftTrees.apply(squash, keep, x, weight, bias, norm, leaves)


class _SoftTrees(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, squash: int, keep: bool, *inputs: Tensor) -> Tensor:
        x, weight, bias, norm, leaves = inputs
        trees = (x, *_ops._gates_cpu.default(weight, bias, norm, squash), leaves)
        if keep:
            out, kept = _ops._neurotree_keeping_cpu.default(*trees)
        else:
            out, kept = _ops._neurotree_cpu.default(*trees), None
        ctx.save_for_backward(weight, bias, norm, *trees, kept)
        ctx.squash = squash
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*saved, kept), need_x = ctx.saved_tensors, ctx.needs_input_grad[2]
        x, weight, bias, leaves = _ops._neurotree_backward_cpu.default(
            grad, *saved[3:], need_x, kept
        )
        norm = _ops._gates_backward_cpu.default(weight, bias, *saved[:3], ctx.squash)
        return None, None, x if need_x else None, weight, bias, norm, leaves
