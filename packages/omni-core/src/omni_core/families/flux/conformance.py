"""The tiny Flux transformer that `omni conform` runs on each backend."""

from typing import Any

import torch

from omni_core.testing.models import ConformanceModel, Place

_TEXT_TOKENS = 5
_IMAGE_TOKENS = 16


def _transformer() -> ConformanceModel:
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    )
    image = torch.randn(1, _IMAGE_TOKENS, 8)
    text = torch.randn(1, _TEXT_TOKENS, 16)
    pooled_text = torch.randn(1, 16)
    timestep = torch.tensor([0.5])
    positions = torch.randint(8, (_TEXT_TOKENS + _IMAGE_TOKENS, 3)).float()

    def denoise(transformer: Any, place: Place) -> Any:
        text_ids, image_ids = place(positions).split([_TEXT_TOKENS, _IMAGE_TOKENS])
        inputs = map(place, (image, text, pooled_text, timestep))
        return transformer(*inputs, img_ids=image_ids, txt_ids=text_ids).sample

    return ConformanceModel(model=model, run=denoise, operators={"attention", "rope"})


CONFORMANCE_MODELS = {"flux": _transformer}
