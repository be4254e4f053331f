"""Reads the table of tensors in one file of weights: safetensors, GGUF or a pickle."""

import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch.nn import ParameterDict

from omni_core.api import InputError
from omni_core.checkpoints.errors import PICKLE_REMEDY
from omni_core.checkpoints.file_names import (
    GGUF_START_BYTES,
    PICKLE_SUFFIXES,
    file_start,
    is_from_llama_cpp,
    open_file,
)
from omni_core.checkpoints.quantized.find import is_gguf, split_parts
from omni_core.checkpoints.quantized.gguf_file import GgufFile, read_gguf
from omni_core.checkpoints.quantized.safetensors_file import read_safetensors
from omni_core.checkpoints.quantized.stored import StoredTensor
from omni_core.checkpoints.repository import Repository
from omni_core.plugin.errors import summarize
from omni_core.weights.memory.pages import scratch_error, scratch_folder

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 2**25
"""This is more than any safetensors header, or any GGUF header with a vocabulary, takes."""


@dataclass(frozen=True)
class WeightsFile:
    """A WeightsFile is the tensors of one file, under the names that it has for them."""

    name: str
    """The file, as the user gave it."""
    path: Path
    """Where it is, or will be once it is downloaded. Until then, all its tensors read as zero."""
    tensors: Mapping[str, StoredTensor]
    metadata: Mapping[str, str] = field(default_factory=dict)
    gguf: GgufFile | None = None
    beside: Mapping[str, Path] = field(default_factory=dict)
    """Those of the files that may describe it, and that lie in its folder, by their role."""

    @property
    def is_downloaded(self) -> bool:
        """Whether its tensors have their values."""
        return self.path.is_file()


def open_weights_file(
    reference: str, revision: str | None, allow_pickle: bool, download: bool
) -> WeightsFile:
    """Finds a file and reads its header. Without `download`, it fetches no more than that.

    A pickle has no header, so it is always downloaded.
    """

    def read(repository: Repository, name: str) -> WeightsFile:
        path = repository.folder / name
        is_pickle = name.lower().endswith(PICKLE_SUFFIXES) and not is_gguf(path)
        if is_pickle and not allow_pickle:
            raise InputError(f"{reference} is a pickle. {PICKLE_REMEDY}")
        beside = _descriptions_beside(repository, name)
        parts = split_parts(name)
        if download or is_pickle:
            repository.download(parts)
        if is_pickle:
            file = WeightsFile(reference, path, _read_pickle(reference, path))
        elif all((repository.folder / part).is_file() for part in parts):
            file = _read_header(reference, path)
        else:
            file = _read_header_on_hub(reference, repository, parts)
        return replace(file, path=path, beside=beside)

    return open_file(reference, revision, read)


def _descriptions_beside(repository: Repository, name: str) -> dict[str, Path]:
    """Finds the YAML file that shares its name, and the config.json of a diffusers model's file."""
    path = Path(name)
    names = {path.with_suffix(suffix).as_posix(): "yaml" for suffix in (".YAML", ".yml", ".yaml")}
    if path.name.partition(".")[0] == "diffusion_pytorch_model":
        names[path.with_name("config.json").as_posix()] = "config"
    return {role: repository.path(each) for each, role in names.items() if repository.has(each)}


def _read_header(reference: str, path: Path) -> WeightsFile:
    if is_gguf(path):
        gguf = read_gguf(path)
        return WeightsFile(reference, path, gguf.tensors, gguf=gguf)
    return WeightsFile(reference, path, *read_safetensors([path]))


def _read_header_on_hub(reference: str, repository: Repository, parts: list[str]) -> WeightsFile:
    """Reads a stand-in that has the file's header and length, and takes no room for the rest."""
    try:
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            paths = [Path(folder, Path(part).name) for part in parts]
            for part, path in zip(parts, paths, strict=True):
                header, size = _header_and_size(repository, part)
                with path.open("wb") as stand_in:
                    stand_in.write(header)
                    stand_in.truncate(size)
            try:
                return _read_header(reference, paths[0])
            except InputError as error:
                problem = str(error).partition(" Delete ")[0].replace(str(paths[0]), reference)
                raise InputError(f"{problem} That is the file on the hub.") from error
    except OSError as error:
        raise scratch_error(error) from error


def _header_and_size(repository: Repository, name: str) -> tuple[bytes, int]:
    start, size = file_start(repository, name, GGUF_START_BYTES)
    if name.lower().endswith(".gguf"):
        needed = _MAX_HEADER_BYTES if is_from_llama_cpp(start) else 0
    else:
        needed = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
    is_cut = len(start) < min(needed, size) and needed <= _MAX_HEADER_BYTES
    return file_start(repository, name, needed) if is_cut else (start, size)


class _Unread:
    """Stands in for whatever else a trainer pickled beside its weights, such as its callbacks."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read_pickle(reference: str, path: Path) -> dict[str, StoredTensor]:
    """Maps the tensors, without importing or running anything that the pickle names."""
    try:
        is_zip = zipfile.is_zipfile(path)  # torch's format before 1.6 cannot be mapped.
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        # Older embeddings keep their tensors in a ParameterDict.
        stand_ins = [(_Unread, name) for name in foreign if not name.endswith(".ParameterDict")]
        with torch.serialization.safe_globals([ParameterDict, *stand_ins]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:
        # torch's own words for this advise its caller to run the pickle's code.
        cause = "" if isinstance(error, UnpicklingError) else f" ({summarize(error)})"
        raise InputError(
            f"{reference} is damaged, or is no pickle of weights{cause}. Download it again, as "
            "safetensors if there is such a file."
        ) from error
    while isinstance(content, Mapping) and "state_dict" in content:
        content = content["state_dict"]
    return {name: StoredTensor.of(tensor.detach()) for name, tensor in _tensors_in(content)}


def _tensors_in(content: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping | ParameterDict) else ():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _tensors_in(value, f"{prefix}{key}.")
