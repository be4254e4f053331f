"""What `omni conform` runs of MiniMax-H3: a tiny VAE, and a request for the seeded checkpoint."""

from typing import Any

import torch

from omni_core.api import Request
from omni_core.testing.models import ConformanceModel, Place


def sample_request() -> Request:
    """Returns a request for the shortest clip."""
    options = {"width": 64, "height": 32, "num_frames": 22, "num_inference_steps": 2}
    return Request(seed=0, prompt="a fox", options=options)


def _video_decoder() -> ConformanceModel:
    from diffusers import AutoencoderKLMiniMaxH3

    model = AutoencoderKLMiniMaxH3(
        block_out_channels=(4,) * 6,
        layers_per_block=1,
        norm_num_groups=2,
        decoder_num_layers=1,
        decoder_num_attention_heads=2,
    )
    for name, weight in model.named_parameters():
        if name.endswith(("scale1", "scale2")):  # They start at zero, which would hide the block.
            weight.normal_(std=2.0)
    clips = torch.randn(3, 1, 24, 7, 1, 2)

    def decode(vae: Any, place: Place) -> torch.Tensor:
        return torch.cat([vae.decode(place(clip)).sample for clip in clips])

    operators = {"attention", "rms_norm", "rope", "swiglu", "scaled_residual"}
    return ConformanceModel(model=model, run=decode, operators=operators, autocast=True)


CONFORMANCE_MODELS = {"h3-vae": _video_decoder}
