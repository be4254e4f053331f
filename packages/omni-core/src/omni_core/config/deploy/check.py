"""Checks a table against the schema, and words the first fault with its file and line."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from omni_core.config.deploy.schema import Section, UnknownKeyError
from omni_core.config.table import Table
from omni_core.plugin.errors import InputError

_MAX_CHOICES = 30


def check(section: type[Section], table: Table) -> None:
    try:
        section.model_validate(table)
    except UnknownKeyError as error:
        holder, key, inner = error.args
        refusal = unknown_key("key", key, {*inner.names(), *inner.passed})
        raise InputError(f"{holder.places[key]}: {refusal}") from None
    except ValidationError as error:
        raise _worded(table, error) from None


def unknown_key(what: str, key: object, known: Collection[str]) -> InputError:
    near = get_close_matches(str(key).lower()[:100], known, n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    few = len(known) <= _MAX_CHOICES
    choices = f"Choose from: {', '.join(sorted(known))}." if few else "See docs/deploy.md."
    return InputError(f"Unknown {what} {key!r:.100}.{guess} {choices}")


def near_miss(name: str, known: Collection[str], cutoff: float) -> str | None:
    """For an open set of names: the known one of which this is likely a misspelling."""
    if name in known:
        return None
    shuffled = [other for other in known if sorted(other) == sorted(name.lower())]
    return next(iter(shuffled or get_close_matches(name.lower()[:100], known, 1, cutoff)), None)


def _worded(table: Table, error: ValidationError) -> InputError:
    faults = [(*_find(table, fault["loc"]), fault) for fault in error.errors()]
    place, name, fault = faults[0]
    if fault["type"] == "missing":
        return InputError(f"{place}: `{fault['loc'][-1]}` is missing. Add it.")
    # A union gives a fault for each of its forms.
    wanted = dict.fromkeys(_wanted(f) for *where, f in faults if where == [place, name])
    value = fault["input"]
    quote = " Put it in quotes." if "text" in wanted and isinstance(value, int | float) else ""
    if isinstance(value, str) and fault["type"] in ("int_type", "float_type", "bool_type"):
        value = f"the text {value!r:.80}"
    else:
        value = f"{value!r:.80}"
    return InputError(f"{place}: `{name}` must be {' or '.join(wanted)}, not {value}.{quote}")


def _wanted(fault: Any) -> str:
    forms = {
        "model_type": "a mapping",
        "dict_type": "a mapping",
        "list_type": "a list",
        "string_type": "text",
        "string_too_short": "at least one character long",
        "int_type": "a whole number",
        "float_type": "a number",
        "bool_type": "true or false",
        "too_long": f"a list of at most {fault.get('ctx', {}).get('max_length')}",
    }
    return forms.get(fault["type"], str(fault["msg"]).removeprefix("Input should be "))


def _find(table: Table, path: tuple[int | str, ...]) -> tuple[str, object]:
    """The place and name of the last key on the path, which also holds the names of union forms."""
    value: Any = table
    place, name = table.place, path[-1]
    for step in path:
        if isinstance(value, Table) and step in value:
            place, name, value = value.places[step], step, value[step]
        elif isinstance(value, list) and isinstance(step, int):
            value = value[step]
            place = value.place if isinstance(value, Table) else place
    return place, name
