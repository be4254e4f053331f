"""Reads which of a pipeline's components the user replaces or adds. It needs no model."""

import os
from collections.abc import Mapping

from omni_core.config.table import SettingError
from omni_core.config.values import Frozen

MAX_SOURCES = 16

ComponentSources = Mapping[str, str | tuple[str, ...]]
"""By component, its folder, id or file. A tuple has two or more, as for several ControlNets."""


def parse_components(value: object, below: ComponentSources) -> ComponentSources:
    """Returns the components of a lower layer, with those that `value` names on top.

    `value` is a mapping, or NAME=SOURCE texts as the flag gives them. A source that is null or
    false takes back the lower layer's, and a `value` of false takes back all of them.
    """
    if value is False:
        return Frozen()
    components = dict(below)
    named = value if isinstance(value, Mapping) else _from_assignments(value)
    for name, sources in named.items():
        if not isinstance(name, str) or not name.isidentifier():
            problem = f"{name!r:.100} is not a component's name, such as `vae` or `controlnet`."
            raise SettingError(problem, name)
        if sources is None or sources is False:
            components.pop(name, None)
        else:
            components[name] = _sources(name, sources)
    return Frozen(components)


def compact_components(components: ComponentSources) -> dict[str, str | list[str]]:
    """Returns the components as a deploy file would give them."""
    return {
        name: sources if isinstance(sources, str) else list(sources)
        for name, sources in components.items()
    }


def _from_assignments(value: object) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(item, str) or "=" not in item:
            raise SettingError(
                "A component is given as NAME=SOURCE, such as vae=stabilityai/sd-vae-ft-mse, or "
                f"in a mapping from names to sources, not as {item!r:.200}.",
                "components",
            )
        name, _, source = item.partition("=")
        sources.setdefault(name.strip(), []).append(source)
    return sources


def _sources(name: str, value: object) -> str | tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not 1 <= len(items) <= MAX_SOURCES:
        problem = f"The component `{name}` has {len(items)} sources. Give 1 to {MAX_SOURCES}."
        raise SettingError(problem, name)
    sources = []
    for item in items:
        source = os.fspath(item) if isinstance(item, os.PathLike) else item
        if not isinstance(source, str) or not source:
            raise SettingError(
                f"The component `{name}` must be a folder, a Hugging Face id or a file, not "
                f"{item!r:.80}.",
                name,
            )
        sources.append(source)
    return sources[0] if len(sources) == 1 else tuple(sources)
