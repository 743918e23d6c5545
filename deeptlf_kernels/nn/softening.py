"""Where to centre each soft gate and how wide to make it, given a sample of rows.

Boosters put thresholds on the very values that they split, where a sigmoid would send half of such
a row each way. So a gate is centred between the values on either side. Its width goes by rank,
which suits any units and any skew, and keeps the gates of a flag or a count sharp.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from deeptlf_runtime.trees import ZERO_BAND

from ..forest import Forest

# From soft to sharp: the share of the rows that lie within a gate's reach, on each side of it.
_SHARES = (0.24, 0.16, 0.11, 0.075, 0.05, 0.03, 0.018, 0.01, 0.005, 0.002, 0.0)
# A gate's reach, in widths. It is 98% open there.
_REACH = 4.0


def gate_geometry(x: Tensor, forest: Forest) -> Iterator[tuple[Tensor, Tensor]]:
    """For each share, every node's width, and the offset from its threshold to its centre.

    These gates are to be trained, so none is wholly hard.
    """
    device, forest, x = x.device, forest.to("cpu"), x.cpu()
    threshold = forest.threshold.double()
    centre = threshold.clone()
    inside = torch.zeros_like(centre, dtype=torch.bool)  # whether there are values on both sides
    # On each side, to the value that lies a share of the rows away; 0 if nothing is known.
    distance = centre.new_zeros(2, len(_SHARES), forest.n_nodes)
    nodes = centre.isfinite().nonzero()[:, 0]
    nodes = nodes[forest.feature[nodes].argsort()]
    features, counts = forest.feature[nodes].unique_consecutive(return_counts=True)
    for feature, own in zip(features.tolist(), nodes.split(counts.tolist()), strict=False):
        values = x[:, feature].float()
        values = values[values.isfinite() & ~torch.isin(values, forest.missing)]
        values = values.double().sort().values
        if (n := len(values)) == 0 or values[0] == values[-1]:
            continue
        below = torch.searchsorted(values, centre[own])
        inside[own] = (below > 0) & (below < n)
        midpoint = (values[(below - 1).clamp(min=0)] + values[below.clamp(max=n - 1)]) / 2
        centre[own] = midpoint.where(inside[own], centre[own])

        steps = (torch.tensor(_SHARES)[:, None] * n).long()
        ends = values[torch.stack([below - 1 - steps, below + steps]).clamp(0, n - 1)]
        distance[:, :, own] = torch.stack([centre[own] - ends[0], ends[1] - centre[own]])

    # Beyond the sample, only the side that has values counts.
    reach = torch.where(inside, distance.amin(0), distance.amax(0))
    # Where the sample says nothing of a cut's surroundings, its own size must do.
    guess = threshold.abs().where(threshold.abs() > ZERO_BAND, 1) / 100
    reach = reach.where(reach > 0, guess.where(threshold.isfinite(), 1))
    offset = (centre - threshold).where(inside, 0)
    for width in (reach / _REACH).clamp(1e-30, 1e30):
        yield width.float().to(device), offset.float().to(device)
