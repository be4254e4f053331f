"""The flags that `generate`, `serve` and `plan` share, checked before torch is imported."""

from argparse import Namespace
from typing import Any

from omni_core.config.deploy.documents import names_deployment
from omni_core.config.lora import locate
from omni_core.config.parallel import KEYS
from omni_core.config.settings import SPELLINGS, resolve

_STAGE_FLAGS = (
    "stage_overrides",
    "stage_init_timeout",
    "diffusion_attention_backend",
    "max_queued_requests",
    "task_type",
    "ray_address",
    *KEYS.values(),
)


def settings_of(arguments: Namespace) -> dict[str, Any]:
    """Those that were typed, as `resolve_deployment` takes them."""
    typed = {name: value for name, value in vars(arguments).items() if value is not None}
    given = {name: typed[name] for name in SPELLINGS if name in typed}
    # A file may hold the other half of a pair, such as the backend for --cache-config.
    for lora in resolve(given if is_alone(arguments) else {"lora": given.get("lora")}).lora:
        locate(lora)
    return given | {name: typed[name] for name in _STAGE_FLAGS if name in typed}


def is_alone(arguments: Namespace) -> bool:
    """Whether no deploy file or recipe has a say."""
    return arguments.deploy is None and not names_deployment(arguments.model or "")
