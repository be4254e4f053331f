"""Writes a file so that nothing is lost: neither the new content, nor what was there before."""

import filecmp
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

FileWriter = Callable[[Path], object]
"""Writes some content to a path, in the format that the path's extension names."""

_STDOUT = 1


def write_new_file(path: Path, write: FileWriter) -> Path:
    """Writes under a name that omni chose, and returns the path that the file took.

    If that name holds other content, the file becomes NAME-2, NAME-3 and so on.
    """
    with _staged(path.parent, path.suffix, write) as staged:
        candidate = path
        number = 1
        while not (_claim(candidate, staged) or _has_same_content(candidate, staged)):
            number += 1
            candidate = path.with_stem(f"{path.stem}-{number}")
        return candidate


def write_named_file(path: Path, suffix: str, write: FileWriter) -> None:
    """Writes to a path that the user named, as `cp` would, in the format that `suffix` names.

    A file that is there keeps its mode, owner and links. It is untouched until the new content
    is complete.
    """
    folder = staging_folder(path)
    target = Path(os.path.realpath(path))
    if not path.exists():
        with _staged(folder, suffix, write) as staged:
            staged.replace(target)
        return
    # The file that is replaced may be private, so nobody else may read its successor meanwhile.
    with _staged(folder, suffix, write, mode=0o600) as staged:
        if is_stream(path) or not _rename_over(target, staged):
            _copy_into(path, staged)


def staging_folder(path: Path) -> Path:
    """Returns where the content for a named path is put together: beside it, if possible."""
    folder = Path(os.path.realpath(path)).parent
    if is_stream(path) or (path.exists() and not os.access(folder, os.W_OK)):
        return Path(tempfile.gettempdir())
    return folder


def is_stream(path: Path) -> bool:
    """Returns whether it is a pipe, a device or an open descriptor, which no rename replaces."""
    if not os.path.exists(path) or path.is_dir():  # noqa: PTH110  Path's own may raise.
        return False
    is_descriptor = os.path.realpath(path.parent) == os.path.realpath("/dev/fd")
    return is_descriptor or is_stdout(path) or not path.is_file()


def is_stdout(path: Path) -> bool:
    """Returns whether the path leads to this process's standard output, by any name."""
    try:
        return os.path.samestat(path.stat(), os.fstat(_STDOUT))
    except OSError:
        return False


@contextmanager
def _staged(folder: Path, suffix: str, write: FileWriter, mode: int = 0o666) -> Iterator[Path]:
    """Gives the whole content as a hidden file, and removes that file afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    staged = folder / f".omni-{secrets.token_hex(8)}{suffix}"
    try:
        staged.touch(mode, exist_ok=False)
        write(staged)
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _claim(path: Path, staged: Path) -> bool:
    """Gives the staged file this name, unless it is taken. Of two processes, only one can win."""
    try:
        os.link(staged, path)
    except FileExistsError:
        return False
    except OSError:
        # FAT and many network mounts have no hard links. There an empty file reserves the name.
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        try:
            staged.replace(path)
        except OSError:
            path.unlink()
            raise
    return True


def _has_same_content(path: Path, staged: Path) -> bool:
    try:
        return filecmp.cmp(path, staged, shallow=False)
    except OSError:  # It may be another user's, or a link to nothing.
        return False


def _rename_over(target: Path, staged: Path) -> bool:
    """Replaces the target in one step, or returns False if more than its content would change."""
    status = target.stat()
    if status.st_nlink > 1:
        return False
    with staged.open("rb") as file:
        os.fsync(file.fileno())  # Otherwise a power cut could lose both the old and the new.
    try:
        os.chown(staged, status.st_uid, status.st_gid)
        shutil.copystat(target, staged)
        os.utime(staged)
        staged.replace(target)
    except OSError:  # It belongs to another user, or is mounted by itself, as into a container.
        return False
    return True


def _copy_into(path: Path, staged: Path) -> None:
    # Opening /dev/stdout afresh would empty a file that the shell appends to.
    to_stdout = is_stdout(path)
    if to_stdout:
        sys.stdout.flush()
    with (
        staged.open("rb") as source,
        open(_STDOUT if to_stdout else path, "wb", closefd=not to_stdout) as sink,
    ):
        shutil.copyfileobj(source, sink)
