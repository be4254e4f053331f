"""The request that `omni conform --family` sends to the seeded Pi0.5 checkpoint."""

from omni_core.api import Request
from omni_core.families.pi05.seeded import STATE, TASK, views


def sample_request() -> Request:
    """Returns a request with two cameras' views and the robot's state."""
    options = {"state": STATE, "num_inference_steps": 2}
    return Request(seed=0, prompt=TASK, input=views(), options=options)
