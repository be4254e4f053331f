"""The request that `omni conform --family` sends to the seeded LTX-2 checkpoint."""

from omni_core.api import Request


def sample_request() -> Request:
    """Returns a request for a tiny clip."""
    options = {"width": 64, "height": 64, "num_frames": 9, "num_inference_steps": 2}
    return Request(seed=0, prompt="a red cat", options=options)
