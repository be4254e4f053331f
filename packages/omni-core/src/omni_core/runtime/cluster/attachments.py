"""Takes the files that a request names on the driver's machine along to another node."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from omni_core.api import InputError, Request


@dataclass(frozen=True)
class _Attachment:
    given: Any
    content: Any


def attached(request: Request, defaults: Mapping[str, Any], is_near: bool) -> Request:
    """An actor on the driver's own node needs only whole paths. `defaults` are the stage's own."""

    def attach(value: object) -> object:
        if not isinstance(value, str | os.PathLike):
            return value
        if not os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
            return value
        if is_near:
            return _like(value, Path(path).absolute())
        try:
            return _Attachment(value, np.frombuffer(Path(path).read_bytes(), np.uint8))
        except OSError as error:
            raise InputError(f"Could not read {path} ({error.strerror}). Check it.") from error

    def is_file(name: str, value: object) -> bool:
        """Any other option's text may only happen to be a file's name."""
        if isinstance(value, str):
            return name.endswith(("_image", "_audio")) and value != defaults.get(name)
        return isinstance(value, os.PathLike) and name != "lora"

    options = {n: attach(v) if is_file(n, v) else v for n, v in request.options.items()}
    return replace(request, input=_each(request.input, attach), options=options)


@contextmanager
def detached(request: Request) -> Iterator[Request]:
    """With each attachment in a file of its name, for as long as the request runs."""
    names: dict[str, str] = {}
    with ExitStack() as held:

        def detach(value: object) -> object:
            if not isinstance(value, _Attachment):
                return value
            folder = held.enter_context(tempfile.TemporaryDirectory(prefix="omni-input-"))
            (path := Path(folder, Path(value.given).name)).write_bytes(value.content)
            names[str(path)] = os.fspath(value.given)
            return _like(value.given, path)

        options = {name: detach(value) for name, value in request.options.items()}
        try:
            yield replace(request, input=_each(request.input, detach), options=options)
        except InputError as error:
            for path, given in names.items():
                error.args = (str(error).replace(path, given),)
            raise


def _like(given: object, path: Path) -> object:
    return str(path) if isinstance(given, str) else path


def _each(value: Any, change: Callable[[object], object]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(change, value))
    if isinstance(value, Mapping):
        return {name: _each(own, change) for name, own in value.items()}
    return change(value)
