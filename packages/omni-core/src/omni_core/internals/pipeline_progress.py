"""Holds the private name of tqdm that a pipeline's progress bar needs."""

from weakref import WeakSet


def separate_bar_registry(bar_class: type) -> None:
    """Gives a subclass of tqdm its own set of open bars, in place of the one that all share."""
    setattr(bar_class, "_instances", WeakSet())  # noqa: B010
