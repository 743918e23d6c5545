from torch import Tensor

from ..forest import Forest
from .encode import goes_right


def tree_linear(x: Tensor, forest: Forest, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`deeptlf_kernels.tree_linear` in plain PyTorch, with the same parameters and result.

    Examples
    --------
    >>> import torch, deeptlf_kernels as dk
    >>> forest = dk.Forest.from_arrays([0, 1], [0.5, 0.5], default_left=[True, True])
    >>> x, weight = torch.tensor([[0.0, 1.0], [1.0, 1.0]]), torch.tensor([[1.0], [10.0]])
    >>> dk.reference.tree_linear(x, forest, weight).tolist()
    [[10.0], [11.0]]
    """
    bits = goes_right(x, Forest(*forest)).to(weight.dtype)
    return bits @ weight if bias is None else bias.addmm(bits, weight)
