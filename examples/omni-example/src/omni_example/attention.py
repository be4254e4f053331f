"""An attention kernel that knows only full and causal attention."""

import torch

from omni_core.api import Attention, Kernel, Limits


def attend(call: Attention) -> torch.Tensor:
    """Computes attention for inputs of [batch, tokens, heads, head size]."""
    scores = torch.einsum("bqhd,bkhd->bhqk", call.query, call.key) * call.scale
    if call.causal:
        queries, keys = scores.shape[2:]
        is_future = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        scores.masked_fill_(is_future, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), call.value)


ATTENTION = Kernel(
    name="example.attention",
    operator="attention",
    load=lambda: attend,
    # With `segments`, the core cuts spans and padding into full and causal calls.
    limits=Limits(dtypes={torch.float32}, features={"intervals"}, segments=True, max_head_dim=512),
)
