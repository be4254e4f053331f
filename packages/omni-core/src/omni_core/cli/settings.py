"""Reads the flags that `generate`, `serve` and `plan` share, before torch is imported."""

from argparse import Namespace
from typing import Any

from omni_core.cli.flags import KEY_FLAGS, family_dest
from omni_core.config.deploy.documents import names_deployment
from omni_core.config.keys import family_keys
from omni_core.config.lora import locate
from omni_core.config.settings import SPELLINGS, resolve

_OTHER_SETTINGS = ("stage_overrides", "max_queued_requests", "ray_address")


def settings_of(arguments: Namespace) -> dict[str, Any]:
    """Returns the settings that were typed, as `resolve_deployment` takes them."""
    typed = {name: value for name, value in vars(arguments).items() if value is not None}
    settings = {name: typed[name] for name in SPELLINGS if name in typed}
    # A file may hold the other half of a pair, such as the backend for --cache-config.
    checkable = settings if runs_on_flags_alone(arguments) else {"lora": settings.get("lora")}
    # Only the deployment's resolver knows the entries that families add to `cache_config`.
    for lora in resolve(checkable | {"cache_config": None}).lora:
        locate(lora)
    for name in (*_OTHER_SETTINGS, *KEY_FLAGS):
        if name in typed:
            settings[name] = typed[name]
    for key in family_keys():
        if family_dest(key) in typed:
            settings[key] = typed[family_dest(key)]
    return settings


def runs_on_flags_alone(arguments: Namespace) -> bool:
    """Returns whether the models run on the flags alone, with no deploy file or recipe."""
    models = arguments.model if isinstance(arguments.model, list) else [arguments.model or ""]
    return arguments.deploy is None and not any(map(names_deployment, models))
