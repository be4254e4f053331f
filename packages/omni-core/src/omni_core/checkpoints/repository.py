"""Gives one view of a model's files, whether they are in a folder or on the hub."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from omni_core.checkpoints.errors import MissingFileError
from omni_core.plugin.errors import InputError, summarize

_METADATA_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm")
_NOT_METADATA = (
    ".index.",  # The index of a sharded model is downloaded with the weights that it belongs to.
    "adapter_config.json",  # Given it, transformers would add a merged fine-tune's adapter again.
)


@dataclass(frozen=True)
class Repository:
    """A Repository is one revision of a model.

    Files are named by their paths within it, with forward slashes.
    """

    name: str
    """The id or folder, as the user gave it."""
    folder: Path
    """Where its files are, once they are downloaded."""
    listing: Collection[str] | None = None
    """Every file that the hub has. None means that the folder holds all that can be had."""
    downloader: Callable[[list[str]], None] | None = None
    is_partial: bool = False
    """Whether it is a cached snapshot, which may lack some of the files that the hub has."""

    @classmethod
    def local(cls, folder: Path) -> "Repository":
        """Returns the repository of a folder that holds all of its files."""
        return cls(str(folder), folder)

    def has(self, name: str) -> bool:
        """Returns whether the model has this file. It downloads nothing."""
        if self.listing is None:
            return (self.folder / name).is_file()
        return name in self.listing

    def has_folder(self, subfolder: str) -> bool:
        """Returns whether the model has this folder. It downloads nothing."""
        if self.listing is None:
            return (self.folder / subfolder).is_dir()
        return any(name.startswith(f"{subfolder}/") for name in self.listing)

    def files(self, subfolder: str = "", recursive: bool = False) -> list[str]:
        """Returns the names of a folder's files, in order. It downloads nothing."""
        if self.listing is None:
            paths = (self.folder / subfolder).glob("**/*" if recursive else "*")
            files = [path.relative_to(self.folder) for path in paths if path.is_file()]
            return sorted(file.as_posix() for file in files)
        parent = PurePosixPath(subfolder)
        if recursive:
            return sorted(name for name in self.listing if parent in PurePosixPath(name).parents)
        return sorted(name for name in self.listing if PurePosixPath(name).parent == parent)

    def download(self, names: Iterable[str]) -> None:
        """Downloads those of these files that the repository has and the cache lacks."""
        available = [name for name in sorted(set(names)) if self.has(name)]
        wanted = [name for name in available if not (self.folder / name).is_file()]
        if wanted and self.downloader:
            self.downloader(wanted)

    def download_metadata(self, subfolder: str = "", with_code: bool = False) -> None:
        """Downloads a folder's configuration, tokenizer and templates.

        These must come before the weights. A cached revision that has its weights is then known
        to be whole, so a file that it lacks is absent, and was not lost to a failed download.
        """
        suffixes = (*_METADATA_SUFFIXES, ".py") if with_code else _METADATA_SUFFIXES
        names = self.files(subfolder) + self.files(join(subfolder, "additional_chat_templates"))
        wanted = [name for name in names if name.endswith(suffixes)]
        self.download(name for name in wanted if not any(mark in name for mark in _NOT_METADATA))

    def path(self, name: str) -> Path:
        """Downloads a file that the model needs, and returns where it is."""
        if not self.has(name):
            raise MissingFileError(
                f"{self.name} lacks {name}. Check that it is the right model, and download or "
                "copy it again."
            )
        self.download([name])
        return self.folder / name

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the content of a JSON file, which it downloads if necessary."""
        return read_json(self.path(name))

    def describe(self, subfolder: str) -> str:
        """Returns the name by which a message speaks of one of the model's folders."""
        return f"{self.name.rstrip('/')}/{subfolder}" if subfolder else self.name


def join(subfolder: str, name: str) -> str:
    """Returns a file's name in a repository, given its folder, which may be the root."""
    return f"{subfolder}/{name}" if subfolder else name


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or says that the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return content
        problem = "it holds no object"
    except FileNotFoundError:
        raise MissingFileError(f"{path} is missing. Download or copy it again.") from None
    except (OSError, ValueError, RecursionError) as error:
        problem = summarize(error)
    raise InputError(f"{path} is damaged ({problem}). Download or copy it again.")
