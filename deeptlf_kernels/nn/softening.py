"""Where to centre each soft gate and how wide to make it, given a sample of rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..forest import Forest
from ..forest.trees import ZERO_BAND

# From soft to sharp: the share of the rows that lie within a gate's reach, on each side of it.
SHARES = (0.24, 0.16, 0.11, 0.075, 0.05, 0.03, 0.018, 0.01, 0.005, 0.002, 0.0)
# A gate's reach, in widths. It is 98% open there.
_REACH = 4.0


def gate_geometry(
    x: Tensor, forest: Forest, shares: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each share, every node's width, and the offset from its threshold to its centre.

    Boosters put thresholds on the very values that they split, where a sigmoid would send half of
    such a row each way. So a gate is centred between the values on either side. Its width goes by
    rank, which suits any units and any skew, and keeps the gates of a flag or a count sharp.
    """
    device, forest, x = x.device, forest.to("cpu"), x.cpu()
    threshold = forest.threshold.double()
    offset, reach = torch.zeros_like(threshold), threshold.new_ones(len(shares), forest.n_nodes)
    nodes = threshold.isfinite().nonzero()[:, 0]
    nodes = nodes[forest.feature[nodes].argsort()]
    features, counts = forest.feature[nodes].unique_consecutive(return_counts=True)
    for feature, mine in zip(features.tolist(), nodes.split(counts.tolist()), strict=False):
        values = x[:, feature].float()
        values = values[values.isfinite() & ~torch.isin(values, forest.missing)]
        values, cut = values.double().sort().values, threshold[mine]
        n, above = len(values), torch.searchsorted(values, cut)
        # Where the sample says nothing of a cut's surroundings, its own size must do.
        reach[:, mine] = cut.abs().where(cut.abs() > ZERO_BAND, 1) / 100
        if n == 0 or values[0] == values[-1]:
            continue
        inside = (above > 0) & (above < n)
        centre = (values[(above - 1).clamp(min=0)] + values[above.clamp(max=n - 1)]) / 2
        centre = centre.where(inside, cut)
        steps = (torch.tensor(shares)[:, None] * n).long()
        low = centre - values[(above - 1 - steps).clamp(min=0)]
        high = values[(above + steps).clamp(max=n - 1)] - centre
        # Beyond the sample, only the side that has values counts.
        near = torch.where(inside, low.minimum(high), low.maximum(high))
        offset[mine], reach[:, mine] = centre - cut, near.where(near > 0, reach[:, mine])
    for width in (reach / _REACH).clamp(1e-30, 1e30):
        yield width.float().to(device), offset.float().to(device)
