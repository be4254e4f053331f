"""Finds the files that a request reads, so that no result is saved over one of them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from omni_core.config.deploy.resolved import Deployment
from omni_core.config.lora import locate, parse_loras
from omni_core.plugin import InputError

_MAX_DEPTH = 8  # A picture among a chat's messages is six levels down.


def input_files(*values: object) -> frozenset[Path]:
    """Returns the real path of each existing file that these inputs and options name anywhere.

    Any option may name a file, since a pipeline's arguments are its own, so every text is tried.
    """
    paths = (os.path.expanduser(name) for name in _names(values, _MAX_DEPTH))  # noqa: PTH111
    return frozenset(Path(path).resolve() for path in paths if os.path.isfile(path))  # noqa: PTH113


def deployment_files(deployment: Deployment) -> frozenset[Path]:
    """Returns the files that its stages' settings name, such as a LoRA or a reference voice."""
    loras = ({"lora": stage.settings.lora} for stage in deployment.stages)
    return input_files(*(stage.values for stage in deployment.stages), *loras)


def _names(value: object, depth: int) -> Iterator[str]:
    """Yields every text in a nested value that could be the name of a file."""
    if isinstance(value, str | os.PathLike):
        name = os.fsdecode(value)
        if "\0" not in name:
            yield name
    elif isinstance(value, Mapping):
        yield from _names(list(value.values()), depth)
        if value.get("lora"):  # A LoRA may be named by its folder.
            with suppress(InputError):
                yield from (str(locate(lora)) for lora in parse_loras(value["lora"]))
    elif isinstance(value, list | tuple):
        if depth > 0:
            for item in value:
                yield from _names(item, depth - 1)
    else:  # A picture that Pillow opened, or an open file.
        name = getattr(value, "filename", None) or getattr(value, "name", None) or ""
        if isinstance(name, str | os.PathLike):
            yield os.fsdecode(name)
