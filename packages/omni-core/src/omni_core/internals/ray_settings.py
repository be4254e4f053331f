"""Reaches the settings of Ray that have no public name. Ray must have been imported."""

import sys
from typing import Any


def loopback_options() -> dict[str, Any]:
    """Returns the arguments that make `ray.init` start a cluster on the loopback address."""
    return {"_node_ip_address": "127.0.0.1"}


def allows_other_machines() -> bool:
    """Returns whether Ray will listen beyond this machine. It decides that as it is imported."""
    return bool(_constants().ENABLE_RAY_CLUSTER)


def disable_uv_upload() -> None:
    """Stops Ray from uploading the whole current folder to the cluster under `uv run`.

    Ray reads its variable for this as it is imported, which the user's program may have done.
    """
    _constants().RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


def _constants() -> Any:
    return sys.modules["ray"]._private.ray_constants
