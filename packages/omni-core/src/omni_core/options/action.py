"""The options of a model that plans a robot's actions."""

from typing import Any

from omni_core.options.http import HttpRule
from omni_core.options.model import option
from omni_core.options.request import DenoisingOptions

MAX_CAMERAS = 8
"""The most pictures in a request, unless the model names its cameras."""


class ActionOptions(DenoisingOptions):
    """ActionOptions give a policy what its cameras and its instruction do not."""

    subject = "actions"

    # Only the model knows how many numbers it reads, so its stage checks them.
    state: Any = option(
        "The state of the robot's joints and gripper",
        HttpRule(forms=frozenset({"structure"})),
        values_text="a list, an array or a tensor of numbers",
    )
