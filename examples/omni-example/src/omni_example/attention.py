"""An attention kernel that knows only full and causal attention."""

import torch

from omni_core.api import Attention, Kernel, Limits


def attend(call: Attention) -> torch.Tensor:
    """Computes attention for inputs of [batch, tokens, heads, head size]."""
    scores = torch.einsum("bqhd,bkhd->bhqk", call.query, call.key) * call.scale
    if call.causal:
        queries, keys = scores.shape[2:]
        every_key = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
        is_future = every_key.triu(keys - queries + 1)  # The last query sees every key.
        scores.masked_fill_(is_future, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), call.value)


ATTENTION = Kernel(
    name="example.attention",
    operator="attention",
    load=lambda: attend,
    # "intervals" accepts causal attention, spans and padding. `segments` has omni cut those into
    # full and causal calls, so `attend` reads only `call.causal`.
    limits=Limits(dtypes={torch.float32}, features={"intervals"}, segments=True, max_head_dim=512),
)
