"""Takes `Text` chunks apart and rebuilds them, since there is one for every token.

Pickling a frozen dataclass, unpickling it and `dataclasses.replace` each cost about three times as
much as these functions.
"""

from collections.abc import Callable, Iterable
from dataclasses import fields
from operator import attrgetter
from typing import Any

from omni_core.api import Text

_FIELD_NAMES = tuple(field.name for field in fields(Text))

values_of_text: Callable[[Text], tuple[Any, ...]] = attrgetter(*_FIELD_NAMES)
"""Returns the value of each of a chunk's fields."""


def text_from_values(values: Iterable[Any]) -> Text:
    """Undoes `values_of_text`."""
    text = object.__new__(Text)
    text.__dict__.update(zip(_FIELD_NAMES, values, strict=True))
    return text


def text_with_origin(text: Text, request: int, stage: int) -> Text:
    """Returns a copy of a chunk that says which request and stage it is from."""
    copy = object.__new__(Text)
    copy.__dict__.update(text.__dict__, request=request, stage=stage)
    return copy
