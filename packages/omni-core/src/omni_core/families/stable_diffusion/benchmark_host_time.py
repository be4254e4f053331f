"""Supplies SDXL's UNet, with all of its blocks and tiny widths, to the host time suite."""

from typing import Any

import torch

from omni_core.bench.host_time import HostTimeWorkload

_WIDTH = 8


def _build() -> tuple[Any, dict[str, Any]]:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(_WIDTH, _WIDTH, 2 * _WIDTH),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(1, 1, 2),  # Despite its name, this is the number of heads.
        norm_num_groups=2,
        use_linear_projection=True,
        cross_attention_dim=_WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=_WIDTH,
        projection_class_embeddings_input_dim=7 * _WIDTH,
    )
    return model, {
        "sample": torch.randn(1, 4, 8, 8),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(1, 4, _WIDTH),
        "added_cond_kwargs": {"text_embeds": torch.randn(1, _WIDTH), "time_ids": torch.rand(1, 6)},
        "return_dict": False,
    }


WORKLOAD = HostTimeWorkload("A step of SDXL, 70 transformer blocks", _build)
