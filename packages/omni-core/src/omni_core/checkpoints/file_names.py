"""Tells which names stand for one file of weights, and finds that file. It imports no torch."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import is_model_id, local_folder, open_model, refuse_revision
from omni_core.checkpoints.quantized.find import GGUF_MAGIC, find_file, names_gguf, split_parts
from omni_core.checkpoints.repository import Repository
from omni_core.plugin.errors import InputError

T = TypeVar("T")

PICKLE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", *PICKLE_SUFFIXES)
GGUF_START_BYTES = 2**20
"""This much holds the whole header of a GGUF file that has no vocabulary."""

_HUB_URL = re.compile(
    r"(https?://)?(www\.)?(huggingface|hf)\.co/(?P<model>[^/]+/[^/]+)/(blob|resolve)/"
    r"(?P<revision>refs/pr/\d+|[^/]+)/(?P<name>[^?#]+)([?#].*)?"
)
_LLAMA_CPP_NAMES = (b".block_count", b"tokenizer.ggml.", b"blk.0.", b"_embd.")
_MAX_FILES_SHOWN = 12


def names_file(reference: str) -> bool:
    """Returns whether a model or a component is given as one file of weights. It asks no hub."""
    if local_folder(reference):
        return False
    if names_gguf(reference) or _HUB_URL.fullmatch(reference):
        return True
    # An id may end as a file's name does, as in "owner/model.ckpt".
    owner, slash, _ = reference.partition("/")
    is_id = slash and is_model_id(reference) and not local_folder(owner)
    return reference.lower().endswith(WEIGHT_SUFFIXES) and not is_id


def open_file(reference: str, revision: str | None, read: Callable[[Repository, str], T]) -> T:
    """Returns what `read` makes of a file's repository and its name there. It downloads nothing.

    The file is a path, "owner/repository/file", "owner/repository:Q4_K_M" or its page on the hub.
    """
    # Path's own methods raise for an unknown user, and for a name that is too long.
    path = os.path.expanduser(reference)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        refuse_revision(reference, revision)
        return _read_listed(Repository.local(Path(path).parent), Path(path).name, read)
    if url := _HUB_URL.fullmatch(reference):
        model, name = url["model"], unquote(url["name"])
        linked_revision = unquote(url["revision"])
        revision = revision or (None if linked_revision == "main" else linked_revision)
    elif not reference.lower().endswith(WEIGHT_SUFFIXES):
        return _open_by_type(reference, revision, read)
    else:
        model, name = split_id(reference)
    if not name or not is_model_id(model) or local_folder(model) or ".." in name.split("/"):
        raise MissingFileError(
            f"There is no file {reference!r}. Give a file's path, or one on Hugging Face as "
            "owner/repository/file or by its address. Download a file of any other site first."
        )
    return open_model(model, revision, lambda repository: _read_listed(repository, name, read))


def split_id(reference: str) -> tuple[str, str]:
    """Splits "owner/repository/path" into the id and the path, which may be empty."""
    owner, _, rest = reference.partition("/")
    repository, _, path = rest.partition("/")
    return f"{owner}/{repository}", path


def file_start(repository: Repository, name: str, count: int) -> tuple[bytes, int]:
    """Returns a file's first bytes and its size. Of a file on the hub, only those are fetched."""
    path = repository.folder / name
    if not path.is_file():
        from omni_core.checkpoints import hub

        return hub.file_start(repository, name, count)
    try:
        with path.open("rb") as file:
            return file.read(count), path.stat().st_size
    except OSError as error:
        raise InputError(f"Could not read {path} ({error.strerror}). Check it.") from error


def is_from_llama_cpp(gguf_start: bytes) -> bool:
    """Returns whether a GGUF header has llama.cpp's keys or names, which no denoiser's has."""
    return any(name in gguf_start for name in _LLAMA_CPP_NAMES)


def is_diffusion_gguf(reference: str, revision: str | None) -> bool:
    """Returns whether a GGUF file is a diffusion model's, going by the start of its header."""

    def read(repository: Repository, name: str) -> bool:
        start, _ = file_start(repository, name, GGUF_START_BYTES)
        return start.startswith(GGUF_MAGIC) and not is_from_llama_cpp(start)

    return open_file(reference, revision, read)


def refuse_unchosen_file(repository: Repository, subfolder: str = "") -> None:
    """Refuses a repository of single files, since the user must say which of them to load."""
    if files := _weights_in(repository, subfolder):
        raise MissingFileError(
            f"{repository.describe(subfolder)} has no model_index.json or config.json, only single "
            f"files. Name one, as in {repository.describe(files[0])}. {_choices(files)}"
        )


def _open_by_type(reference: str, revision: str | None, read: Callable[[Repository, str], T]) -> T:
    """Opens "owner/repository:Q4_K_M"."""

    def read_chosen(repository: Repository) -> T:
        path = find_file(reference, revision, download=False)
        if not path.is_relative_to(repository.folder):
            raise MissingFileError(f"There is no file {reference!r} in this revision.")
        return _read_listed(repository, path.relative_to(repository.folder).as_posix(), read)

    return open_model(reference.rpartition(":")[0], revision, read_chosen)


def _read_listed(repository: Repository, name: str, read: Callable[[Repository, str], T]) -> T:
    """Reads a file, or the first part of a split one, after checking that all of it is there."""
    parts = split_parts(name)
    for part in parts:
        if not repository.has(part):
            raise MissingFileError(
                f"{repository.name} has no file {part}. {_choices(_weights_in(repository, ''))}"
            )
    return read(repository, parts[0])


def _weights_in(repository: Repository, subfolder: str) -> list[str]:
    # A folder on this disk may be anything, so it is not searched.
    names = repository.files(subfolder, recursive=repository.listing is not None)
    return [name for name in names if name.lower().endswith(WEIGHT_SUFFIXES)]


def _choices(names: list[str]) -> str:
    if not names:
        return "Check its name."
    hidden = len(names) - _MAX_FILES_SHOWN
    more = f", and {hidden} more" if hidden > 0 else ""
    return f"Choose from: {', '.join(names[:_MAX_FILES_SHOWN])}{more}."
