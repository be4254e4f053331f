"""Tells the user when a VAE ran in approximate tiles that they did not ask for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from omni_core.api import Notice

_COLLECTED: ContextVar[list[Notice] | None] = ContextVar("tiling_notices", default=None)


@contextmanager
def tiling_notices() -> Iterator[list[Notice]]:
    """Gives a list that collects the notices of the VAE calls inside the `with` block."""
    notices: list[Notice] = []
    token = _COLLECTED.set(notices)
    try:
        yield notices
    finally:
        _COLLECTED.reset(token)


def report_approximate_tiles(vae: object, *, is_modified: bool, for_ranks: bool) -> None:
    """Says that a VAE's result is approximate, why, and how to get the exact one.

    A stage sends the message with its result. A pipeline that was given to `optimize` has no result
    of ours to carry it, so its user gets a Python warning.
    """
    name = type(vae).__name__
    subject = f"this {name} is hooked or modified, and so" if is_modified else name
    if for_ranks:
        purpose, remedy = "for ranks to share it", "Leave `vae_patch_parallel_size` out"
    else:
        purpose, remedy = "to fit in memory", "Give it more memory, or ask for a smaller size,"
    message = (
        f"The VAE ran in tiles {purpose}, and {subject} has only approximate tiles: the result "
        f"differs from the untiled one. {remedy} to get the exact result."
    )
    notices = _COLLECTED.get()
    if notices is None:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return
    notice = Notice(code="approximate_tiles", message=message)
    if notice not in notices:
        notices.append(notice)
