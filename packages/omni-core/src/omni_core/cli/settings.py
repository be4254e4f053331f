"""The flags that `generate` and `plan` share, checked before torch is imported."""

from argparse import Namespace
from typing import Any

from omni_core.config.lora import locate
from omni_core.config.settings import SPELLINGS, resolve


def settings_of(arguments: Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(arguments).items() if name in SPELLINGS}
    for lora in resolve(given).lora:
        locate(lora)
    return given
