"""Finds a file of weights by its path, as `repo/file.gguf`, or as `repo:Q4_K_M`.

It does not import torch.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import (
    file_bytes,
    is_model_id,
    local_folder,
    open_model,
    refuse_revision,
)
from omni_core.checkpoints.repository import Repository
from omni_core.plugin.errors import InputError

T = TypeVar("T")

GGUF_MAGIC = b"GGUF"
_SUFFIXES = (".gguf", ".safetensors")
_TAGGED = re.compile(r"(?P<model>.+):(?P<tag>[\w.-]+)")
_SPLIT = re.compile(r"(?P<stem>.*)-(?P<part>\d{5})-of-(?P<parts>\d{5})\.gguf")
_MAX_CHOICES_SHOWN = 12


def names_gguf(model: str) -> bool:
    """Returns whether a model is given as a GGUF file. It asks no hub."""
    if local_folder(model):
        return False
    if path := _local_file(model):
        return is_gguf(path)
    return model.lower().endswith(".gguf") or _split_tag(model) is not None


def is_gguf(path: Path) -> bool:
    """Returns whether a file is named as GGUF, or starts as one does, as Ollama's blobs do."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(GGUF_MAGIC)) == GGUF_MAGIC:
            return True
    return path.suffix.lower() == ".gguf"


def find_file(reference: str, revision: str | None = None, download: bool = True) -> Path:
    """Returns where a file of weights is, after downloading it and nothing else.

    Of a split GGUF model, it downloads every part and returns the first. Without `download`, it
    only checks that the hub has them, so the path may not exist.
    """
    return _open_file(reference, revision, partial(_get, download=download))


def size_of_file(reference: str, revision: str | None = None) -> int:
    """Returns the bytes of a file of weights, with all its parts, and downloads nothing."""

    def measure(repository: Repository, name: str) -> int:
        _get(repository, name, download=False)
        return file_bytes(repository, split_parts(name))

    return _open_file(reference, revision, measure)


def _open_file(reference: str, revision: str | None, read: Callable[[Repository, str], T]) -> T:
    """Returns what `read` makes of a file's repository, and of its name there."""
    if path := _local_file(reference):
        refuse_revision(reference, revision)
        return read(Repository.local(path.parent), path.name)
    if tagged := _split_tag(reference):
        model, tag = tagged
        return open_model(model, revision, lambda files: read(files, _choose(files, tag)))
    owner, _, rest = reference.partition("/")
    repository, _, name = rest.partition("/")
    model = f"{owner}/{repository}"
    is_on_hub = name.lower().endswith(_SUFFIXES) and is_model_id(model) and not local_folder(model)
    if not is_on_hub or ".." in PurePosixPath(name).parts:
        raise MissingFileError(
            f"There is no file {reference!r}. Give a file's path, or one on Hugging Face as "
            "owner/repository/file.gguf or owner/repository:Q4_K_M."
        )
    return open_model(model, revision, lambda files: read(files, name))


def split_parts(name: str) -> list[str]:
    """Returns the names of all the parts of a split GGUF model, given any. Others have one."""
    split = _SPLIT.fullmatch(name)
    if not split or not 1 <= int(split["part"]) <= int(split["parts"]):
        return [name]
    numbers = range(1, int(split["parts"]) + 1)
    return [f"{split['stem']}-{part:05}-of-{split['parts']}.gguf" for part in numbers]


def refuse_unchosen_gguf(repository: Repository) -> None:
    """Refuses a model that is only GGUF files, since the user must say which of them to load."""
    if any(".safetensors" in name or name.endswith(".bin") for name in repository.files()):
        return
    # A folder on this disk may be anything, so it is not searched.
    if choices := _gguf_models(repository, recursive=repository.listing is not None):
        raise InputError(
            f"{repository.name} holds GGUF files. Name one, as in "
            f"{repository.describe(choices[0])}, or its type, as in {repository.name}:Q4_K_M. "
            f"{_listing(choices)}"
        )


def _local_file(reference: str) -> Path | None:
    # Path's own methods raise for an unknown user, and for a name that is too long.
    path = os.path.expanduser(reference)  # noqa: PTH111
    return Path(path) if os.path.isfile(path) else None  # noqa: PTH113


def _split_tag(reference: str) -> tuple[str, str] | None:
    tagged = _TAGGED.fullmatch(reference)
    if not tagged:
        return None
    model = tagged["model"]
    is_repository = local_folder(model) or ("/" in model and is_model_id(model))
    return (model, tagged["tag"]) if is_repository else None


def _gguf_models(repository: Repository, recursive: bool = True) -> list[str]:
    """Returns a file for each GGUF model. An mmproj file is a vision tower, and no model."""
    names = (name for name in repository.files("", recursive) if name.lower().endswith(".gguf"))
    return sorted({split_parts(name)[0] for name in names if "mmproj" not in name.lower()})


def _choose(repository: Repository, tag: str) -> str:
    """Returns the one file whose name ends in this type, so that Q4_K does not mean Q4_K_M."""
    choices = _gguf_models(repository)
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    matches = [name for name in choices if ending.search(name)]
    if len(matches) > 1:
        raise InputError(
            f"{repository.name} has several {tag} files. Name one, as in "
            f"{repository.describe(matches[0])}. {_listing(matches)}"
        )
    if not matches:
        raise MissingFileError(f"{repository.name} has no {tag} GGUF file. {_listing(choices)}")
    return matches[0]


def _get(repository: Repository, name: str, download: bool) -> Path:
    parts = split_parts(name)
    missing = [part for part in parts if not repository.has(part)]
    if missing and len(missing) < len(parts):
        raise MissingFileError(
            f"{repository.name} lacks {missing[0]}, which is one of the model's {len(parts)} "
            "parts. Download or copy it."
        )
    if missing:
        choices = (
            _listing(_gguf_models(repository)) if name.endswith(".gguf") else "Check its name."
        )
        raise MissingFileError(f"{repository.name} has no file {name}. {choices}")
    if download:
        repository.download(parts)
    return repository.folder / parts[0]


def _listing(names: list[str]) -> str:
    if not names:
        return "It has no GGUF files, so check that it is the right model."
    hidden = len(names) - _MAX_CHOICES_SHOWN
    more = f", and {hidden} more" if hidden > 0 else ""
    return f"Choose from: {', '.join(names[:_MAX_CHOICES_SHOWN])}{more}."
