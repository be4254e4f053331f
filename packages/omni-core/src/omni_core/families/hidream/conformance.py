"""What `omni conform` runs of HiDream-I1: a tiny transformer, and a request for the checkpoint."""

from typing import Any

import torch

from omni_core.api import Request
from omni_core.testing.models import ConformanceModel, Place

_TEXT_TOKENS = 5


def sample_request() -> Request:
    """Returns a request for a picture of the model's own size, since it makes no smaller one."""
    options = {"num_inference_steps": 2, "guidance_scale": 0}
    return Request(seed=0, prompt="a red cat", options=options)


def _transformer() -> ConformanceModel:
    from omni_core.families.hidream.seeded import transformer

    # Every expert is active, or rounding could send a token to another than in float32.
    model = transformer(
        2, patch_size=2, attention_head_dim=64, axes_dims_rope=(32, 16, 16), num_routed_experts=2
    )
    width, pooled_width = model.config.caption_channels[0], model.config.text_emb_dim
    inputs = (
        torch.randn(1, 16, 8, 8),
        torch.tensor([500.0]),
        torch.randn(1, _TEXT_TOKENS, width),  # From T5.
        torch.randn(2, 1, _TEXT_TOKENS, width),  # From each of Llama's layers.
        torch.randn(1, pooled_width),
    )

    def denoise(denoiser: Any, place: Place) -> Any:
        return denoiser(*map(place, inputs)).sample

    return ConformanceModel(model=model.eval(), run=denoise, operators={"attention"})


CONFORMANCE_MODELS = {"hidream": _transformer}
