"""Supplies Flux's transformer, with all of its blocks and tiny widths, to the host time suite."""

from typing import Any

import torch

from omni_core.bench.host_time import HostTimeWorkload

_WIDTH = 8
_TOKENS = 4


def _build() -> tuple[Any, dict[str, Any]]:
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=_WIDTH,
        num_layers=19,
        num_single_layers=38,
        num_attention_heads=2,
        attention_head_dim=_WIDTH,
        joint_attention_dim=_WIDTH,
        pooled_projection_dim=_WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 2, 2),
    )
    return model, {
        "hidden_states": torch.randn(1, _TOKENS, _WIDTH),
        "encoder_hidden_states": torch.randn(1, _TOKENS, _WIDTH),
        "pooled_projections": torch.randn(1, _WIDTH),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(2), torch.arange(2)).float(),
        "txt_ids": torch.zeros(_TOKENS, 3),
        "return_dict": False,
    }


WORKLOAD = HostTimeWorkload("A step of Flux, 57 blocks", _build)
