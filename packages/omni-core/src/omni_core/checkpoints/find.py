"""Finds a model by its folder or id. Every kind of stage gets its files through `open_model`."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from omni_core.checkpoints import cache
from omni_core.checkpoints.errors import HubError, MissingFileError, NoAccessError
from omni_core.checkpoints.repository import Repository
from omni_core.plugin.errors import InputError

log = logging.getLogger("omni_core")

T = TypeVar("T")

CACHED_WAIT_SECONDS = 2.0
"""How long the hub may take to answer before a model that is in the cache starts from there."""
UNCACHED_WAIT_SECONDS = 30.0
_SILENCE_SECONDS = 60.0
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_DEFAULTS_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    *_PROCESSOR_FILES,
    "processor.json",
    "train_config.json",
)
"""Where one of these is missing, the model loads with other defaults."""

# A start opens its model several times, and should wait for a silent hub only once.
_silent_until = -math.inf


def open_model(model: str, revision: str | None, read: Callable[[Repository], T]) -> T:
    """Returns what `read` makes of the model's files. It downloads those that it needs.

    If the hub fails, `read` is given each cached snapshot in turn, and must raise
    `MissingFileError` for one that lacks what it needs.
    """
    if folder := local_folder(model):
        refuse_revision(model, revision)
        return read(Repository(model, folder))
    if not is_model_id(model):
        if os.path.isfile(os.path.expanduser(model)):  # noqa: PTH111, PTH113
            raise InputError(
                f"{model!r} is a file. Give the folder of a whole model, or an id. A model that "
                "is one file is a GGUF language model, or a diffusion model whose name ends in "
                ".safetensors, .gguf or .ckpt."
            )
        raise InputError(
            f"{model!r} is neither a folder nor a Hugging Face id such as google/ddpm-cifar10-32."
        )
    return _open_by_id(model, revision, read)


def file_bytes(repository: Repository, names: Sequence[str]) -> int:
    """Returns the size of these files. The hub is asked only if some are not on this disk."""
    paths = [repository.folder / name for name in names]
    if repository.listing is None or all(path.is_file() for path in paths):
        return sum(path.stat().st_size for path in paths)
    from omni_core.checkpoints import hub

    sizes = hub.file_sizes(repository)
    return sum(sizes[name] for name in names)


def local_folder(model: str) -> Path | None:
    """Returns the folder that `model` names, or None if it names none."""
    # Path's own methods raise for an unknown user, and for a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    return Path(path) if os.path.isdir(path) else None  # noqa: PTH112


def is_model_id(model: str) -> bool:
    """Returns whether `model` has the form of a Hugging Face id, and names no local file."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(model)
    except ValueError:
        return False
    return not os.path.isfile(model)  # noqa: PTH113


def refuse_revision(path: str, revision: str | None) -> None:
    """Refuses a `revision` for a model on this disk, which has only one state.

    The folder's own name is accepted, since a snapshot of the cache is named after its commit.
    """
    if revision not in (None, cache.MAIN, Path(path).name):
        raise InputError(
            f"{path!r} is on this disk, so it has no revision {revision!r}. Remove `revision`, or "
            "give the model's Hugging Face id."
        )


def _open_by_id(model: str, revision: str | None, read: Callable[[Repository], T]) -> T:
    """Reads the hub's latest state of a revision, or failing that, the best one in the cache."""
    from omni_core.checkpoints import hub

    snapshots = cache.cached_snapshots(model, revision)
    on_hub = None
    try:
        on_hub = _ask_briefly(model, revision) if snapshots else _ask_patiently(model, revision)
        return _read_from_hub(on_hub, revision, read)
    except (HubError, NoAccessError) as error:
        hub_failure = error

    latest_commit = on_hub.folder.name if on_hub else cache.cached_commit(model, revision)
    if on_hub and revision:  # The hub said what the revision means, so no other commit will do.
        snapshots = [on_hub.folder]
    for snapshot in snapshots:
        if on_hub and snapshot == on_hub.folder and _lacks_defaults(on_hub):
            continue
        try:
            result = read(Repository(model, snapshot, is_partial=True))
        except MissingFileError:
            continue
        if snapshot.name != latest_commit:
            log.warning(
                "The latest %s is not downloaded, so revision %.7s is used.", model, snapshot.name
            )
        return result

    # The hub was given little time because of a cache that has now proved too small.
    if snapshots and isinstance(hub_failure, hub.HubTimeoutError):
        return _read_from_hub(_ask_patiently(model, revision), revision, read)
    raise hub_failure


def _lacks_defaults(on_hub: Repository) -> bool:
    """Returns whether the cache lacks a file that a loader would silently do without."""
    return any(
        _sets_defaults(on_hub, name) and not (on_hub.folder / name).is_file()
        for name in on_hub.listing or ()
    )


def _sets_defaults(on_hub: Repository, name: str) -> bool:
    """Returns whether a file would be read for its defaults.

    One that goes unread does not count, since a cache that another library filled lacks those.
    """
    path = on_hub.folder / name
    if on_hub.has("model_index.json") and ("/" not in name or path.stem == "generation_config"):
        return False
    if path.name in _PROCESSOR_FILES:  # A model that is run for text alone has no processor.
        return (path.parent / "preprocessor_config.json").is_file()
    return name.endswith(_DEFAULTS_FILES) and path.parent.is_dir()


def _read_from_hub(on_hub: Repository, revision: str | None, read: Callable[[Repository], T]) -> T:
    result = read(on_hub)
    cache.remember_commit(on_hub.name, revision, commit=on_hub.folder.name)
    return result


def _ask_briefly(model: str, revision: str | None) -> Repository:
    from omni_core.checkpoints import hub

    global _silent_until
    if time.monotonic() < _silent_until:
        raise hub.HubTimeoutError("The hub was silent a moment ago.")
    try:
        return hub.list_repository(model, revision, CACHED_WAIT_SECONDS)
    except hub.HubTimeoutError:
        _silent_until = time.monotonic() + _SILENCE_SECONDS
        raise


def _ask_patiently(model: str, revision: str | None) -> Repository:
    from omni_core.checkpoints import hub

    return hub.list_repository(model, revision, UNCACHED_WAIT_SECONDS)
