"""The record of how a sample was made."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Provenance says how a sample was made. It is written into the sample's file."""

    model: str
    """The model's id, or the name of its file or folder. It is never a path."""
    seed: int
