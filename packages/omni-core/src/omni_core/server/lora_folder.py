"""Confines a request's LoRAs to the folder that the operator named."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from omni_core.config.lora import Lora, locate, locate_config, parse_loras
from omni_core.server.errors import ApiError


def loras_in(folder: Path | None, given: object) -> list[dict[str, Any]]:
    """With their real paths. Blocks."""
    items = given if isinstance(given, list) else [] if given is False else [given]
    if items and folder is None:
        message = "This server takes no `lora`. Leave it out, or start the server with --lora-dir."
        raise ApiError(message, code="unsupported_parameter", param="lora")
    loras = parse_loras([_with_path(item) for item in items])
    return [asdict(_found(folder, lora)) for lora in loras if folder]


def _with_path(item: object) -> object:
    if not isinstance(item, dict):
        return item
    own = {key: value for key, value in item.items() if value is not None}
    return {"path": own.get("name"), **own}


def _found(folder: Path, lora: Lora) -> Lora:
    """Every miss has the same answer, so that none tells what lies outside the folder."""
    for name in (lora.path, f"{lora.path}.safetensors"):
        with suppress(OSError, ValueError, RuntimeError):
            # `..` goes first, or whether it can be followed would depend on what is outside.
            path = Path(os.path.normpath(folder / name)).resolve(strict=True)
            if path.is_relative_to(folder):
                own = replace(lora, path=str(path))
                files = filter(None, (locate(own), locate_config(own)))
                if all(file.resolve().is_relative_to(folder) for file in files):
                    return own
    raise ApiError(
        f"The server's --lora-dir has no LoRA {lora.path!r:.300}. Name a file in it, or a folder "
        "in it that holds one LoRA.",
        code="lora_not_found",
        param="lora",
    )
