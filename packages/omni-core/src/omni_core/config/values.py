"""Reads the forms in which people write a value: JSON text, switches, and sizes in bytes."""

import json
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NoReturn

from omni_core.plugin.errors import InputError, unknown

_MAX_JSON = 100_000
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Frozen(dict[Any, Any]):
    """A read-only mapping that, unlike `MappingProxyType`, can be pickled for a worker."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("Resolved settings cannot be changed.")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (dict(self),)


def table(name: str, value: object, keys: Iterable[str] | None, example: str) -> Mapping[str, Any]:
    """A mapping, or JSON text for one, that has only these keys. None allows any."""
    if isinstance(value, str):
        if len(value) > _MAX_JSON:
            raise InputError(f"`{name}` has {len(value)} characters. Write it like {example}.")
        try:
            value = json.loads(value, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise InputError(f"`{name}` is not JSON ({error}). Write it like {example}.") from None
    if not isinstance(value, Mapping):
        raise InputError(f"`{name}` must be like {example}, not {value!r:.200}.")
    for key in value:
        if keys is not None and key not in keys:
            raise unknown(f"key in `{name}`:", key, keys)
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = value
    return found


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"`{name}` must be true or false, not {value!r}.")
    return value


def byte_count(name: str, value: object) -> int:
    """GB is 10^9 bytes. GiB and G are 2^30, as for Docker."""
    count = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else 0
    pattern = r"(\d{1,18}(?:\.\d{1,18})?)\s*(?:([kmgt])(i?b?)|b?)"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.strip().lower())):
        count = int(
            float(match[1]) * (1000 if match[3] == "b" else 1024) ** _POWERS[match[2] or ""]
        )
    if count < 1:
        raise InputError(f"`{name}` must be a size such as 8GiB, 500MB or 4096, not {value!r}.")
    return count


def in_bytes(count: int, exactly: bool = False) -> str:
    rounded = f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
    return f"{count:,} bytes ({rounded})" if exactly else rounded
