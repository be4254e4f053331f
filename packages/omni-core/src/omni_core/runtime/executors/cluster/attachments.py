"""Takes the files that a request names on the driver's machine along to another node."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from omni_core.api import InputError, Request
from omni_core.config.deploy.resolved import StageConfig
from omni_core.mesh.serialization import CarriedFile
from omni_core.options.media_arguments import is_sound_argument, is_video_argument


@dataclass(frozen=True)
class _Attachment:
    path: Any
    """As the caller wrote it. A string stays a string, and is carried on to any other ranks."""
    content: Any


def with_files_attached(request: Request, stage: StageConfig, is_on_this_node: bool) -> Request:
    """Returns the request with the content of each file that it names, in place of the path.

    A lone actor on the driver's own node can read the files itself, so it gets absolute paths.
    """
    defaults = stage.values.get("default_sampling_params") or {}
    has_one_rank = stage.parallel.size == 1

    def attach(value: object) -> object:
        if not isinstance(value, str | os.PathLike):
            return value
        path = os.path.expanduser(value)  # noqa: PTH111
        if not os.path.isfile(path):  # noqa: PTH113
            return value
        if is_on_this_node and has_one_rank:
            absolute = Path(path).absolute()
            return str(absolute) if isinstance(value, str) else absolute
        try:
            content = np.frombuffer(Path(path).read_bytes(), np.uint8)
        except OSError as error:
            raise InputError(f"Could not read {path} ({error.strerror}). Check it.") from error
        return _Attachment(value if has_one_rank else os.fspath(value), content)

    def attach_option(name: str, value: object) -> object:
        if isinstance(value, str):
            # Any other option's text may only happen to be a file's name.
            return attach(value) if _takes_media(name) and value != defaults.get(name) else value
        return value if name == "lora" else attach(value)

    options = {
        name: _map_leaves(value, partial(attach_option, name))
        for name, value in request.options.items()
    }
    return replace(request, input=_map_leaves(request.input, attach), options=options)


def _takes_media(name: str) -> bool:
    if name in ("references", "mask") or name.endswith(("_image", "_images", "_audio")):
        return True
    return is_video_argument(name, ()) or is_sound_argument(name)


@contextmanager
def with_attachments_saved(request: Request) -> Iterator[Request]:
    """Gives the request with each attachment in a temporary file that has its original name."""
    original_paths: dict[str, str] = {}
    with ExitStack() as cleanup:

        def save(value: object) -> object:
            if not isinstance(value, _Attachment):
                return value
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="omni-input-"))
            path = Path(folder, Path(value.path).name)
            path.write_bytes(value.content)
            original_paths[str(path)] = os.fspath(value.path)
            return CarriedFile(path) if isinstance(value.path, str) else path

        options = _map_leaves(request.options, save)
        try:
            yield replace(request, input=_map_leaves(request.input, save), options=options)
        except InputError as error:
            # The caller knows the files only by the paths that they gave.
            for temporary, original in original_paths.items():
                error.args = (str(error).replace(temporary, original),)
            raise


def _map_leaves(value: Any, change: Callable[[object], object]) -> Any:
    """Returns a copy of nested lists, tuples and mappings, with `change` applied to the rest."""
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(item, change) for item in value)
    if isinstance(value, Mapping):
        return {name: _map_leaves(item, change) for name, item in value.items()}
    return change(value)
