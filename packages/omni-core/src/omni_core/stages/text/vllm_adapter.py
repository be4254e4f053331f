"""Describes a LoRA that has been written out for vLLM."""

from dataclasses import dataclass
from typing import NamedTuple


class LoraFolder(NamedTuple):
    """A LoraFolder holds the arguments of vLLM's `LoRARequest`."""

    name: str
    """vLLM's prefix cache keeps LoRAs apart by it."""
    number: int
    path: str


@dataclass(frozen=True, eq=False)
class VllmAdapter:
    """A VllmAdapter is a stack of LoRAs, ready for vLLM. Its folder lasts as long as it does."""

    folder: LoraFolder
    nbytes: int
