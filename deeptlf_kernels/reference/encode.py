import torch
from torch import Tensor

from deeptlf_runtime.trees import KIND_MASK, LISTED_RIGHT, NEVER_RIGHT, ZERO_BAND, Kind

from ..forest import Forest


def goes_right(x: Tensor, forest: Forest) -> Tensor:
    """Bool `[B, n_nodes]`: the node rule."""
    wide = x.dtype == torch.float64 and forest.bound64.numel() > 0
    x = x if wide else x.float()
    if forest.missing.numel():
        x = x.masked_fill(x.float() == forest.missing, torch.nan)
    value = x.gather(1, forest.feature.long().expand(x.shape[0], -1))
    right = value > forest.bound64.view(torch.float64) if wide else value >= forest.threshold
    gap = value.isnan()
    if forest.rule.numel():
        kind = forest.rule & KIND_MASK
        gap = gap | (kind == int(Kind.ZERO_MISSING)) & (value.abs() <= ZERO_BAND)
        code = torch.where(kind == int(Kind.FLOOR), value.floor(), value)
        code = torch.where(kind == int(Kind.TRUNC), value.trunc(), code)
        category = forest.category64.view(torch.float64) if wide else forest.category32
        matches = (code[:, forest.category_node] == category).int()
        listed = matches.new_zeros(value.shape).index_add(1, forest.category_node, matches) > 0
        right = torch.where(
            kind >= int(Kind.FLOOR),
            listed == (forest.rule & LISTED_RIGHT).bool(),
            right & ~(forest.rule & NEVER_RIGHT).bool(),
        )
    return right & ~gap | gap & ~forest.default_left


def encode(x: Tensor, forest: Forest) -> Tensor:
    """`deeptlf_kernels.encode` in plain PyTorch, with the same parameters and result.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0, 1], [0.5, 0.5], default_left=[True, True])
    >>> dk.reference.encode(torch.tensor([[0.0, 1.0], [1.0, 1.0]]), forest).tolist()
    [[2], [3]]
    """
    right = goes_right(x, Forest(*forest))
    n_words = (right.shape[1] + 31) // 32
    padded = torch.nn.functional.pad(right, (0, 32 * n_words - right.shape[1]))
    place = 1 << torch.arange(32, dtype=torch.int32, device=x.device)
    return (padded.view(x.shape[0], n_words, 32) * place).sum(2, dtype=torch.int32)


def unpack(words: Tensor, n_nodes: int, dtype: torch.dtype | None = None) -> Tensor:
    """`deeptlf_kernels.unpack` in plain PyTorch, with the same parameters and result.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> dk.reference.unpack(torch.tensor([[0b110]], dtype=torch.int32), 3)
    tensor([[0., 1., 1.]])
    """
    shifts = torch.arange(32, dtype=torch.int32, device=words.device)
    bits = (words[:, :, None] >> shifts) & 1
    return bits.flatten(1)[:, :n_nodes].to(dtype or torch.float32).contiguous()
