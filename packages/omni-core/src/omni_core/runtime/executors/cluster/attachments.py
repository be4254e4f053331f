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

_PREFIX = "omni-input-"


@dataclass(frozen=True)
class _Attachment:
    given: Any
    content: Any


def attached(request: Request, stage: StageConfig, is_near: bool) -> Request:
    """A lone actor on the driver's own node needs only whole paths."""
    defaults, is_alone = stage.values.get("default_sampling_params") or {}, stage.parallel.size == 1

    def attach(value: object) -> object:
        if not isinstance(value, str | os.PathLike):
            return value
        if not os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
            return value
        if is_near and is_alone:
            whole = Path(path).absolute()
            return str(whole) if isinstance(value, str) else whole
        try:
            content = np.frombuffer(Path(path).read_bytes(), np.uint8)
        except OSError as error:
            raise InputError(f"Could not read {path} ({error.strerror}). Check it.") from error
        return _Attachment(value if is_alone else os.fspath(value), content)

    def if_file(name: str, value: object) -> object:
        """Any other option's text may only happen to be a file's name."""
        if isinstance(value, str):
            is_media = name == "references" or name.endswith(("_image", "_audio"))
            return attach(value) if is_media and value != defaults.get(name) else value
        return value if name == "lora" else attach(value)

    options = {name: _each(own, partial(if_file, name)) for name, own in request.options.items()}
    return replace(request, input=_each(request.input, attach), options=options)


@contextmanager
def detached(request: Request) -> Iterator[Request]:
    """With each attachment in a file of its name, for as long as the request runs."""
    names: dict[str, str] = {}
    with ExitStack() as held:

        def detach(value: object) -> object:
            if not isinstance(value, _Attachment):
                return value
            folder = held.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX))
            (path := Path(folder, Path(value.given).name)).write_bytes(value.content)
            names[str(path)] = os.fspath(value.given)
            return CarriedFile(path) if isinstance(value.given, str) else path

        options = _each(request.options, detach)
        try:
            yield replace(request, input=_each(request.input, detach), options=options)
        except InputError as error:
            for path, given in names.items():
                error.args = (str(error).replace(path, given),)
            raise


def _each(value: Any, change: Callable[[object], object]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_each(own, change) for own in value)
    if isinstance(value, Mapping):
        return {name: _each(own, change) for name, own in value.items()}
    return change(value)
