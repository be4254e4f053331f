"""Recognises MiniMax-H3's two layouts, and downloads only the folders that a stage loads."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from omni_core.plugin.errors import InputError, OmniError, summarize

PARTITIONS = {"transformer": "FL2VA", "transformer_ref": "Ref2VA"}
"""A native snapshot has a whole pipeline for each denoiser."""
NATIVE_KEY = "_minimax_h3"
INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
STUDENT = "fastvideo_inference.json"
"""Marks FastVideo's whole checkpoints, which are otherwise laid out as the base model is."""

_INDEXES = (INDEX, MODULAR_INDEX, *(f"{name}/{INDEX}" for name in PARTITIONS.values()))
_DESCRIPTIONS = ["*model_index.json", "*config.json", "*metadata.json", STUDENT]


def is_h3(model: str) -> bool | None:
    """The first index decides, so another family costs only its own. None if there is none."""
    from omni_core.stages.kinds import is_within_reach, model_file

    for fetch in (False, True):
        if fetch and not is_within_reach(model):
            break
        for path in filter(None, (model_file(model, name, fetch) for name in _INDEXES)):
            with suppress(InputError):
                index = read_json(path)
                return index.get("_class_name") in ("MiniMaxH3ModularPipeline", "MiniMaxH3Pipeline")
            return None
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
        problem = "it holds no object"
    except (OSError, ValueError, RecursionError) as error:
        problem = summarize(error)
    raise InputError(f"{path} is missing or damaged ({problem}). Download or copy it again.")


def partitions(folder: Path) -> dict[str, Path]:
    """By denoiser. Empty for diffusers' layout. The folder may itself be a partition."""
    found = {name: folder / own for name, own in PARTITIONS.items() if (folder / own).is_dir()}
    if not found and (folder / INDEX).is_file():
        stated = read_json(folder / INDEX).get(NATIVE_KEY)
        own = stated.get("partition") if isinstance(stated, dict) else None
        found = {name: folder for name, title in PARTITIONS.items() if title.lower() == own}
    return found


def fetch(model: str, folders: Iterable[Path] = ()) -> Path:
    """The model's folder, with every configuration, and all but the code of these folders."""
    if (local := Path(model).expanduser()).is_dir():
        return local
    from huggingface_hub import snapshot_download

    wanted = [*_DESCRIPTIONS, *(f"{folder.as_posix()}/*" for folder in folders)]
    try:
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*.py"]))
    except Exception as error:
        raise OmniError(
            f"Could not download {model!r} ({summarize(error)}). Check the disk, the network and "
            "your access to the model, or give a local folder."
        ) from error
