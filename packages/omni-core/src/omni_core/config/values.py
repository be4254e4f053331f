"""Reads the forms in which people write a value: JSON text, switches, and sizes in bytes."""

import json
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NoReturn

from omni_core.config.table import SettingError
from omni_core.plugin.errors import unknown

_MAX_JSON_LENGTH = 100_000
_SIZE = re.compile(r"(?P<number>\d{1,18}(?:\.\d{1,18})?)\s*(?:(?P<prefix>[kmgt])(?P<unit>i?b?)|b?)")
_POWER_OF_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Frozen(dict[Any, Any]):
    """Frozen is a read-only mapping that, unlike `MappingProxyType`, can be pickled."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("Resolved settings cannot be changed.")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (dict(self),)


def read_mapping(
    name: str, value: object, keys: Iterable[str] | None, example: str
) -> Mapping[str, Any]:
    """Returns the mapping that a setting holds, itself or as JSON text.

    Args:
        keys: The only keys that it may have. None allows any.
        example: A right value, for the error message.
    """
    if isinstance(value, str):
        value = _parse_json(name, value, example)
    if not isinstance(value, Mapping):
        raise SettingError(f"`{name}` must be like {example}, not {value!r:.200}.", name)
    for key in value:
        if keys is not None and key not in keys:
            raise SettingError(unknown(f"key in `{name}`:", key, keys), key)
    return value


def _parse_json(name: str, text: str, example: str) -> object:
    remedy = f"Write it like {example}."
    if len(text) > _MAX_JSON_LENGTH:
        raise SettingError(f"`{name}` has {len(text)} characters. {remedy}", name)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"`{name}` is not JSON ({error}). {remedy}", name) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is given twice")
        mapping[key] = value
    return mapping


def read_switch(name: str, value: object) -> bool:
    """Returns a setting's value if it is true or false, and refuses anything else."""
    if not isinstance(value, bool):
        raise SettingError(f"`{name}` must be true or false, not {value!r}.", name)
    return value


def agreed(values: Mapping[str, Any], *spellings: str) -> Any:
    """Returns the value that these spellings of one setting give, or None. They must agree."""
    names = [name for name in spellings if name in values]
    for name in names[1:]:
        if values[name] != values[names[0]]:
            raise SettingError(f"`{names[0]}` and `{name}` disagree. Give only one of them.", name)
    return values[names[0]] if names else None


def byte_count(name: str, value: object) -> int:
    """Returns a size in bytes. GB is 10^9 bytes, while GiB and G are 2^30, as for Docker.

    pydantic's `ByteSize` is no substitute, since it reads G as 10^9.
    """
    count = 0
    if isinstance(value, Integral) and not isinstance(value, bool):
        count = int(value)
    elif isinstance(value, str):
        size = _SIZE.fullmatch(value.strip().lower())
        if size:
            base = 1000 if size["unit"] == "b" else 1024
            count = int(float(size["number"]) * base ** _POWER_OF_PREFIX[size["prefix"]])
    if count < 1:
        problem = f"`{name}` must be a size such as 8GiB, 500MB or 4096, not {value!r}."
        raise SettingError(problem, name)
    return count


def format_bytes(count: int, exactly: bool = False) -> str:
    """Returns a number of bytes for people to read, such as "1.5 GiB"."""
    rounded = f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
    return f"{count:,} bytes ({rounded})" if exactly else rounded


def device_indices(value: object) -> list[int]:
    """Returns the indices that `devices` gives as 0, "0, 1" or [0, 1]."""
    words = [str(item) for item in value] if isinstance(value, list) else str(value).split(",")
    if not words or not all(re.fullmatch(r"\s*[0-9]{1,5}\s*", word) for word in words):
        problem = f'`devices` must be indices such as 0 or "0,1", not {value!r:.80}.'
        raise SettingError(problem, "devices")
    return [int(word) for word in words]


def environment_variables(variables: Mapping[str, object]) -> dict[str, str]:
    """Returns the variables of `env` as text, and refuses those that no process could be given."""
    texts = {}
    for name, value in variables.items():
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise SettingError(f"{name!r} cannot be set as an environment variable.", name)
        texts[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return texts
