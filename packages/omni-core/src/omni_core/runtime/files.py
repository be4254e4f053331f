"""Where results go, checked early and written whole. Standard library only."""

import os
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

from omni_core.plugin import InputError, OmniError

FORMATS = {
    "image": (".png", ".jpg", ".jpeg", ".webp"),
    "video": (".mp4",),
    "audio": (".wav",),
    "text": (".txt",),
    "actions": (".json", ".npy"),
}
_MAX_NAME_BYTES = 220  # Leaves room for a seed within the usual 255.


class Destination:
    """A file if its name has an extension. A folder if it has none, ends in a slash or exists."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        spelled = os.fspath(path)
        self.path = Path(spelled).expanduser()
        if not spelled or any(len(os.fsencode(p)) > _MAX_NAME_BYTES for p in self.path.parts):
            raise InputError(f"The output's name must have 1 to {_MAX_NAME_BYTES} bytes.")
        extension = self.path.suffix if self.path.suffix[1:2].isalpha() else ""  # Not "run-1.5".
        is_folder = spelled.endswith(("/", os.sep)) or os.path.isdir(self.path)  # noqa: PTH112
        self.suffix = "" if is_folder else extension
        self.is_picture = self.suffix.lower() in FORMATS["image"]
        self.folder = self.path.parent if self.suffix else self.path

    def check(self, kind: str | None = None) -> None:
        """Raises unless results of this kind, or of any, could be written. Creates nothing."""
        allowed = FORMATS[kind] if kind else sum(FORMATS.values(), ())
        if self.suffix and self.suffix.lower() not in allowed:
            raise InputError(
                f"Cannot write {kind or 'results'} as {self.suffix}. Use {', '.join(allowed)}, or "
                "end the name with a slash for a folder."
            )
        nearest = next(p for p in (self.folder, *self.folder.parents) if os.path.lexists(p))
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path} ({nearest}: {error.strerror}). Choose another output."
            ) from error

    def sample(self, kind: str, seed: int, alone: bool) -> Path:
        if not self.suffix:
            return self.folder / f"{kind}-{seed:04d}{FORMATS[kind][0]}"
        return self.path if alone else self.path.with_stem(f"{self.path.stem}-{seed:04d}")

    def contact_sheet(self) -> Path:
        return self.path if self.suffix else self.folder / "contact-sheet.png"


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """`write` gets a hidden neighbour with the same extension, which then takes the name."""
    partial = path.with_name(f".omni-{secrets.token_hex(8)}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OmniError(
            f"Could not write {path} ({error.strerror or error}). Check the disk and the folder."
        ) from error
