"""Finds a checkpoint's folder, and downloads it if it is named by id."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from omni_core.api import InputError, OmniError
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize
from omni_core.stages.kinds import is_within_reach

log = logging.getLogger("omni_core")

INDEX = "model_index.json"
PICKLE_REMEDY = (
    "Pickled weights can run code when they are loaded. If you trust them, pass --allow-pickle "
    "(allow_pickle=True)."
)
CODE_REMEDY = "If you trust it, pass --trust-remote-code (trust_remote_code=True)."


def locate(model: str) -> Path:
    """Of an id, only the index is fetched."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path
    if path.is_file():
        raise InputError(f"{model!r} is a file. Give the folder that holds {INDEX}, or an id.")
    try:
        validate_repo_id(model)
    except ValueError:
        raise InputError(
            f"{model!r} is neither a folder nor a Hugging Face id such as google/ddpm-cifar10-32."
        ) from None
    is_offline = not is_within_reach(model)
    try:
        return Path(hf_hub_download(model, INDEX, local_files_only=is_offline)).parent
    except Exception as error:
        raise _download_error(model, error) from error


def download(model: str, settings: Settings, pipeline_class: Any) -> Path:
    from diffusers import DiffusionPipeline

    fetch = (pipeline_class or DiffusionPipeline).download
    options = {
        "use_safetensors": None if settings.allow_pickle else True,
        "trust_remote_code": settings.trust_remote_code,
    }
    try:
        return _with_weights(model, Path(fetch(model, **options)))
    except Exception as error:
        try:  # diffusers tries the cache after some network errors, but not after a time-out.
            cached = fetch(model, local_files_only=True, **options)
            return _with_weights(model, Path(cached))
        except Exception:
            raise _download_error(model, error) from error


def _with_weights(model: str, snapshot: Path) -> Path:
    """The cache's latest revision may be only an index, as after `omni plan` or a cut download."""

    def has_weights(folder: Path) -> bool:
        return any(file.suffix in (".safetensors", ".bin") for file in folder.rglob("*"))

    if has_weights(snapshot):
        return snapshot
    if not (earlier := list(filter(has_weights, snapshot.parent.iterdir()))):
        raise FileNotFoundError("it has no weights")
    folder = max(earlier, key=lambda own: own.stat().st_mtime)
    log.warning("The latest %s is not downloaded, so revision %.7s is used.", model, folder.name)
    return folder


def fetch_config(model: str, component: str) -> None:
    """Some checkpoints keep their one model beside the index."""
    for name in (f"{component}/config.json", "config.json"):
        with suppress(hub_errors.EntryNotFoundError):
            hf_hub_download(model, name)
            return


def _download_error(model: str, error: Exception) -> OmniError:
    if "trust_remote_code" in str(error):
        return InputError(f"{model!r} runs code of its own. {CODE_REMEDY}")
    if "necessary `safetensors` weights" in str(error):
        return InputError(f"{model!r} lacks safetensors weights. {PICKLE_REMEDY}")
    try:  # diffusers words most failures alike, so ask the hub what is wrong.
        files = {file.rfilename for file in model_info(model, timeout=10).siblings or ()}
    except Exception as cause:
        answered = isinstance(cause, hub_errors.HfHubHTTPError)
        if answered and cause.response.status_code in (401, 403, 404):  # type: ignore[attr-defined]
            return InputError(
                f"{model!r} is not a folder, and Hugging Face has no such model open to you. "
                "Check the spelling; for a private or gated model, run `hf auth login`."
            )
        return OmniError(
            f"{model!r} is not fully downloaded, and Hugging Face cannot be reached "
            f"({summarize(cause)}). Check the network and HF_HUB_OFFLINE, or give a local folder."
        )
    if INDEX not in files:
        return InputError(f"{model!r} has no {INDEX}. Give the id of a whole diffusers pipeline.")
    return OmniError(
        f"Could not download {model!r} ({summarize(error)}). Check the disk, the network and your "
        "access to the model, and try again."
    )
