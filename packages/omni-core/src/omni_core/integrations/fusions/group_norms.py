"""Keeps a GroupNorm accurate on the channels-last tensors that fused blocks pass along.

For that layout, torch's CPU kernel adds up a whole picture in one float32 sum, so its error grows
with the picture. Measuring a few thousand pixels at a time avoids that, with no change of layout.
"""

import math
from typing import Any

import torch
from torch import Tensor

from omni_core.api import GroupNorm
from omni_core.integrations.patch import Patch
from omni_core.vae import statistics

_PIXELS_IN_A_SUM = 4096


class GroupNormLayer(Patch):
    """Patches a GroupNorm outside any fused block, or inside one that had to run unfused."""

    operator = "group_norm"
    quiet = True

    def forward(self, input: Tensor) -> Any:
        layer = self.module
        if not self._would_drift(input):
            return self.stock(input)
        if torch.is_grad_enabled():  # The moments below carry no gradient.
            return self.stock(input.contiguous())
        norm = GroupNorm(
            groups=layer.num_groups, epsilon=layer.eps, weight=layer.weight, bias=layer.bias
        )
        means, variances = zip(*(_moments(sample, norm.groups) for sample in input), strict=True)
        return statistics.normalized(input, norm, (torch.stack(means), torch.stack(variances)))

    def _would_drift(self, x: Tensor) -> bool:
        return (
            x.is_cpu
            and math.prod(x.shape[2:]) > _PIXELS_IN_A_SUM
            and not x.is_contiguous()
            and statistics.NORMALIZER.get() is None  # A tile is given its moments.
            and self.routing.serves("convolution", x)  # Otherwise the layout is the user's choice.
        )


def _moments(sample: Tensor, groups: int) -> statistics.Moments:
    pixels = sample.flatten(1).T[:, :, None, None]  # As a batch of 1x1 pictures.
    chunks = pixels.split(_PIXELS_IN_A_SUM)
    measured = torch.stack([torch.stack(statistics.channel_moments(chunk)) for chunk in chunks])
    channels = statistics.pooled(measured, [len(chunk) for chunk in chunks])
    return statistics.group_moments(channels, groups)
