"""Defines the errors that are written for the user. Each names the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class OmniError(RuntimeError):
    """An OmniError says that the work failed. The command line exits with 1."""


class InputError(OmniError, ValueError):
    """An InputError refuses a request as it was given. The command line exits with 2."""


class ContextLengthError(InputError):
    """The prompt does not fit in the model's context, so a caller may retry with less of it."""


def unknown(noun: str, name: object, known: Iterable[str]) -> InputError:
    """Returns the error for a name that is not among the known ones, with the nearest of those."""
    choices = sorted(known)
    near = get_close_matches(str(name).lower(), choices, n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return InputError(f"Unknown {noun} {name!r}.{guess} Choose from: {', '.join(choices)}.")


def summarize(error: BaseException) -> str:
    """Returns one line about any exception."""
    text = " ".join(str(error).split())
    if isinstance(error, OmniError):
        return text
    return f"{type(error).__name__}: {text[:500]}" if text else type(error).__name__
