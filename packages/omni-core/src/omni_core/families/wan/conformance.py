"""What `omni conform` runs of Wan: a tiny video VAE, and a request for the seeded checkpoint."""

from typing import Any

from omni_core.api import Request
from omni_core.testing.models import ConformanceVae


def sample_request() -> Request:
    """Returns a request for a tiny clip."""
    options = {"width": 32, "height": 16, "num_frames": 5, "num_inference_steps": 2}
    return Request(seed=0, prompt="a red cat", options=options)


def _video_vae() -> Any:
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(base_dim=8, num_res_blocks=1)


CONFORMANCE_MODELS = {
    # A single frame takes another path through the causal convolutions than a clip does.
    "wan-vae": ConformanceVae(
        build=_video_vae,
        latent_shapes=[(16, 3, 2, 3), (16, 1, 3, 2)],
        pixel_shapes=[(3, 9, 16, 24), (3, 1, 24, 16)],
    )
}
