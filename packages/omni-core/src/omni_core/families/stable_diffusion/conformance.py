"""The request that `omni conform --family` sends to the seeded Stable Diffusion checkpoint."""

from omni_core.api import Request


def sample_request() -> Request:
    """Returns a request for a tiny picture."""
    options = {"width": 32, "height": 32, "num_inference_steps": 2}
    return Request(seed=0, prompt="a red cat", options=options)
