"""One kernel, which knows only full and causal attention. The core gives it spans and padding."""

from collections.abc import Sequence

import torch

from omni_core.api import Attention, Kernel, Limits, Platform


def attention(call: Attention) -> torch.Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", call.query, call.key) * call.scale
    if call.causal:
        queries, keys = scores.shape[2:]
        future = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        scores.masked_fill_(future, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), call.value)


class ExamplePlatform(Platform):
    device_type = "cpu"

    def kernels(self) -> Sequence[Kernel]:
        limits = Limits(
            dtypes={torch.float32}, features={"intervals"}, max_head_dim=256, segments=True
        )
        name = "example.attention"
        return [Kernel(name=name, operator="attention", load=lambda: attention, limits=limits)]
