"""Confines a request's LoRAs to the folder that the operator named."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from omni_core.config.lora import Lora, locate, locate_config, parse_loras
from omni_core.server.errors import ApiError


def loras_in(folder: Path | None, requested: object) -> list[dict[str, Any]]:
    """Returns the LoRAs that a request names, with their real paths. It reads the disk."""
    if requested is False or requested == []:
        return []
    if folder is None:
        message = "This server takes no `lora`. Leave it out, or start the server with --lora-dir."
        raise ApiError(message, code="unsupported_parameter", param="lora")
    items = requested if isinstance(requested, list) else [requested]
    loras = parse_loras([_with_path(item) for item in items])
    return [asdict(_find_in(folder, lora)) for lora in loras]


def _with_path(item: object) -> object:
    """Lets a LoRA's `name` stand for a `path` that is left out."""
    if not isinstance(item, dict):
        return item
    fields = {key: value for key, value in item.items() if value is not None}
    return {"path": fields.get("name"), **fields}


def _find_in(folder: Path, lora: Lora) -> Lora:
    """Returns the LoRA with its real path, which must be in the folder.

    Every failure gets the same error, so that a client cannot learn which files exist outside it.
    """
    for name in (lora.path, f"{lora.path}.safetensors"):
        with suppress(OSError, ValueError, RuntimeError):
            # `..` is removed as text, since following it would reveal which folders exist.
            path = Path(os.path.normpath(folder / name)).resolve(strict=True)
            if path.is_relative_to(folder):
                resolved = replace(lora, path=str(path), name=lora.name or lora.path)
                files = [file for file in (locate(resolved), locate_config(resolved)) if file]
                if all(file.resolve().is_relative_to(folder) for file in files):
                    return resolved
    raise ApiError(
        f"The server's --lora-dir has no LoRA {lora.path!r:.300}. Name a file in it, or a folder "
        "in it that holds one LoRA.",
        code="lora_not_found",
        param="lora",
    )
