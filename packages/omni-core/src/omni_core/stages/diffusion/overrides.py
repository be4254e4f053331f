"""Replaces a method of one object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overriding(target: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute inside the `with` block, and then brings back any that its user had set."""
    attributes = vars(target)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(earlier)
