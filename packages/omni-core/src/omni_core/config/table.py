"""A mapping that knows where each of its keys was written."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omni_core.plugin.errors import InputError

MAX_DEPTH = 32


class Table(dict[Any, Any]):
    def __init__(self, place: str = "") -> None:
        self.place = place
        self.places: dict[Any, str] = {}

    @classmethod
    def of(cls, values: Mapping[Any, Any], place: str) -> "Table":
        table = cls(place)
        for key, value in values.items():
            table.put(key, value, place)
        return table

    def put(self, key: object, value: object, place: str) -> None:
        self[key], self.places[key] = value, place

    def only(self, keys: Collection[Any]) -> "Table":
        table = Table(self.place)
        for key in self:
            if key in keys:
                table.put(key, self[key], self.places[key])
        return table

    def merged(self, over: "Table", deep: Collection[Any] | None = None) -> "Table":
        """Mappings under the keys in `deep` (all, if None) merge. Other values are replaced."""
        table = self.only(self)
        for key, value in over.items():
            both = isinstance(value, Table) and isinstance(table.get(key), Table)
            merges = both and (deep is None or key in deep)
            table.put(key, table[key].merged(value) if merges else value, over.places[key])
        return table

    def blame(self, error: Exception) -> str | None:
        """The place of the innermost key that the error quotes."""
        cause = str(error).partition(" Did you mean")[0]
        for value in self.values():
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, Table) and (place := inner.blame(error)):
                    return place
        quoted = (key for key in self if repr(key) in cause or f"`{key}`" in cause)
        return next((self.places[key] for key in quoted), None)


def placed(value: Any, place: str, depth: int = 0) -> Any:
    """A Python value, as if it had been read from a file."""
    if depth > MAX_DEPTH:
        raise InputError(f"{place}: It nests more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        return Table.of({k: placed(v, place, depth + 1) for k, v in value.items()}, place)
    if isinstance(value, list | tuple):
        return [placed(item, place, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def plain(value: Any) -> Any:
    if isinstance(value, Table):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


@contextmanager
def at(place: str) -> Iterator[None]:
    """Says where the input that is refused inside it was written."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
