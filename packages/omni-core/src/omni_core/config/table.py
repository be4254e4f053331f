"""Defines a mapping that knows where each of its keys was written."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omni_core.config.sources import CORE, Source
from omni_core.plugin.errors import InputError

MAX_DEPTH = 32


class SettingError(InputError):
    """A SettingError is about one key, so that a deploy file's error can point at its line."""

    def __init__(self, message: object, key: object = None) -> None:
        super().__init__(str(message))
        self.key = key


class Table(dict[Any, Any]):
    """A Table is a mapping with a source for itself, and one for each of its keys."""

    def __init__(self, source: Source = CORE) -> None:
        self.source = source
        self.sources: dict[Any, Source] = {}

    @classmethod
    def of(cls, values: Mapping[Any, Any], source: Source) -> "Table":
        """Returns a table whose keys all have one source."""
        table = cls(source)
        for key, value in values.items():
            table.put(key, value, source)
        return table

    def put(self, key: object, value: object, source: Source) -> None:
        """Sets a key's value and its source."""
        self[key] = value
        self.sources[key] = source

    def discard(self, key: object) -> None:
        """Removes a key and its source, if it is there."""
        self.pop(key, None)
        self.sources.pop(key, None)

    def only(self, keys: Collection[Any]) -> "Table":
        """Returns a copy that has just these keys, in this table's order."""
        table = Table(self.source)
        for key, value in self.items():
            if key in keys:
                table.put(key, value, self.sources[key])
        return table

    def without(self, keys: Collection[Any]) -> "Table":
        """Returns a copy that lacks these keys."""
        return self.only({key for key in self if key not in keys})

    def merged(self, upper: "Table", deep: Collection[Any] | None = None) -> "Table":
        """Returns a copy of this table with another on top.

        Args:
            deep: The keys whose mappings merge with those below. None means all keys. Any other
                value of `upper` replaces the one below.
        """
        table = self.only(self)
        for key, value in upper.items():
            both_are_tables = isinstance(value, Table) and isinstance(table.get(key), Table)
            if both_are_tables and (deep is None or key in deep):
                value = table[key].merged(value)
            table.put(key, value, upper.sources[key])
        return table

    def innermost_source(self, key: object) -> Source | None:
        """Returns the source of a key, looking first in the tables that this one holds."""
        for value in self.values():
            for item in value if isinstance(value, list) else [value]:
                source = item.innermost_source(key) if isinstance(item, Table) else None
                if source is not None:
                    return source
        return self.sources.get(key)


def with_source(value: Any, source: Source, depth: int = 0) -> Any:
    """Returns a Python value as if it had been read from a file: with tables, lists and text."""
    if depth > MAX_DEPTH:
        raise source.refusal(f"A setting nests more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        items = {key: with_source(item, source, depth + 1) for key, item in value.items()}
        return Table.of(items, source)
    if isinstance(value, list | tuple):
        return [with_source(item, source, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def plain(value: Any) -> Any:
    """Returns a value with its tables as plain dicts."""
    if isinstance(value, Table):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value


@contextmanager
def located(source: Source, within: Table | None = None) -> Iterator[None]:
    """Makes an `InputError` from the block say where the wrong value was written.

    That is `source`, unless the error is a `SettingError` whose key is in `within`.
    """
    try:
        yield
    except InputError as error:
        if isinstance(error, SettingError) and within is not None:
            source = within.innermost_source(error.key) or source
        raise source.refusal(error) from None
