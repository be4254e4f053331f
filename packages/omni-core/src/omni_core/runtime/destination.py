"""Names the files that results go to, and checks before a run that they can be written."""

import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from omni_core.plugin import InputError, OmniError
from omni_core.runtime.files import (
    FileWriter,
    is_stream,
    staging_folder,
    write_named_file,
    write_new_file,
)

FORMATS = {
    "image": (".png", ".jpg", ".jpeg", ".webp"),
    "video": (".mp4",),
    "audio": (".wav", ".mp3", ".flac", ".opus", ".ogg"),
    "text": (".txt",),
    "transcript": (".srt", ".vtt", ".json"),
    "actions": (".json", ".npy"),
    "embeddings": (".json", ".npy"),
}
"""By kind of result, its extensions. The first is the default."""
SUFFIXES = tuple(dict.fromkeys(suffix for suffixes in FORMATS.values() for suffix in suffixes))
_MAX_NAME_BYTES = 220  # Leaves room for a prompt's number and a seed within the usual 255.
# A result's size is not known before it is made. A disk with less room than this counts as full.
_MIN_FREE_BYTES = {"video": 2**20, "image": 2**16, "audio": 2**16}


class Destination:
    """A Destination is the file, folder or stream that a user gave for results.

    It is a folder if it is one already, ends in a slash or has no extension. None of `inputs`, the
    files that the request reads, is ever written to.
    """

    def __init__(
        self, path: str | os.PathLike[str], inputs: Collection[Path] = (), format: str | None = None
    ) -> None:
        """`format`, such as "srt", stands in for the extension of a folder or a stream."""
        spelled = os.fspath(path)
        self.path = Path(os.path.expanduser(spelled))  # noqa: PTH111  Path's own may raise.
        self.inputs = set(inputs)
        name_bytes = [len(os.fsencode(name)) for name in self.path.parts]
        if not spelled or max(name_bytes, default=0) > _MAX_NAME_BYTES:
            raise InputError(f"The output's name must have 1 to {_MAX_NAME_BYTES} bytes.")
        extension = self.path.suffix if self.path.suffix[1:2].isalpha() else ""  # Not "run-1.5".
        is_folder = spelled.endswith(("/", os.sep)) or os.path.isdir(self.path)  # noqa: PTH112
        self.suffix = "" if is_folder else extension
        self._has_extension = bool(self.suffix)
        self.is_stream = not is_folder and is_stream(self.path)
        self.is_folder = not (self.suffix or self.is_stream)
        self.folder = self.path if self.is_folder else self.path.parent
        if format is not None:
            self._take_format(format)

    def asks_for(self, kind: str) -> bool:
        """Returns whether its extension is one of those for this kind of result."""
        return self.suffix.lower() in FORMATS[kind]

    def check_format(self, kinds: Collection[str]) -> None:
        """Raises unless its extension, if it has one, is for one of these kinds of result."""
        if self.suffix and not any(map(self.asks_for, kinds)):
            allowed = [suffix for suffix in SUFFIXES if any(suffix in FORMATS[k] for k in kinds)]
            raise InputError(
                f"Cannot write {' or '.join(kinds)} as {self.suffix}. Use {', '.join(allowed)}, or "
                "end the name with a slash for a folder."
            )

    def check(self, kind: str | None, is_single: bool) -> None:
        """Raises unless results of this kind, or of any, could be written. It creates nothing.

        `is_single` says that there is one sample, which then takes the name that the user gave.
        """
        self.check_name(kind, is_single)
        folder = staging_folder(self.path) if is_single and not self.is_folder else self.folder
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        kind = kind or next(filter(self.asks_for, FORMATS), "")
        try:
            # A real write also meets quotas, which the count of free bytes does not show.
            with tempfile.TemporaryFile(dir=nearest) as probe:
                probe.write(os.urandom(_MIN_FREE_BYTES.get(kind, 1)))
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path} ({nearest}: {error.strerror}). Check the disk and "
                "the folder, or choose another output."
            ) from error

    def check_name(self, kind: str | None, is_single: bool) -> None:
        """Does the part of `check` that writes nothing to the disk."""
        if kind is not None:
            self.check_format([kind])
        elif self.suffix and self.suffix.lower() not in SUFFIXES:
            raise InputError(
                f"Cannot write results as {self.suffix}. Use {', '.join(SUFFIXES)}, or end the "
                "name with a slash for a folder."
            )
        if is_single and not self.is_folder:
            self._check_named_file()
        elif self.is_stream and not self._has_extension:
            raise InputError(f"{self.path} takes only one sample. Ask for one, or give a folder.")

    def write_sample(
        self,
        kind: str,
        write: FileWriter,
        seed: int,
        is_single: bool,
        prompt_number: int | None = None,
    ) -> Path:
        """Saves one sample, and returns its path. `prompt_number` is for one of several prompts."""
        self.check_name(kind, is_single)
        suffix = self.suffix or FORMATS[kind][0]
        if is_single and not self.is_folder:
            return self._write(self.path, suffix, write, is_named=True)
        stem = kind if self.is_folder else self.path.stem
        if prompt_number is not None:
            stem += f"-prompt{prompt_number}"
        return self._write(self.folder / f"{stem}-{seed:04d}{suffix}", suffix, write)

    def write_named_after_input(
        self, kind: str, write: FileWriter, stem: str, seed: int | None
    ) -> Path:
        """Saves a sample in the folder, under its input's name. `seed` is for one of several."""
        self.check_format([kind])
        suffix = self.suffix or FORMATS[kind][0]
        if seed is not None:
            stem += f"-{seed:04d}"
        return self._write(self.folder / f"{stem}{suffix}", suffix, write)

    def write_contact_sheet(self, write: FileWriter) -> Path:
        """Saves the overview of several pictures, and returns its path."""
        name = "contact-sheet" if self.is_folder else f"{self.path.stem}-contact-sheet"
        suffix = self.suffix or ".png"
        return self._write(self.folder / f"{name}{suffix}", suffix, write)

    def _take_format(self, format: str) -> None:
        suffix = f".{format.lower().removeprefix('.')}"
        if suffix not in SUFFIXES:
            names = ", ".join(known.removeprefix(".") for known in SUFFIXES)
            raise InputError(f"There is no format {format!r:.80}. Use one of {names}.")
        if self.suffix and self.suffix.lower() != suffix:
            raise InputError(
                f"The format {format} is not that of {self.path}. Leave it out, or give a folder."
            )
        self.suffix = self.suffix or suffix

    def _write(self, path: Path, suffix: str, write: FileWriter, is_named: bool = False) -> Path:
        try:
            if is_named:
                write_named_file(path, suffix, write)
                return path
            return write_new_file(path, write)
        except OSError as error:
            raise OmniError(
                f"Could not write {path} ({error.strerror or error}). Check the disk and the "
                "folder."
            ) from error

    def _check_named_file(self) -> None:
        try:
            self.path.stat()
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path} ({error.strerror}). Choose another output."
            ) from error
        for file in self.inputs:
            if file.exists() and file.samefile(self.path):
                raise InputError(
                    f"The output {self.path} would replace the input {file}. Choose another output."
                )
        if not os.access(self.path, os.W_OK):
            raise InputError(
                f"Cannot write to {self.path}, which is read-only. Choose another output."
            )
