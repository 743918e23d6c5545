from torch import Tensor

from ..forest import Forest
from .encode import goes_right


def tree_linear(x: Tensor, forest: Forest, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bits = goes_right(x, Forest(*forest)).to(weight.dtype)
    return bits @ weight if bias is None else bias.addmm(bits, weight)
