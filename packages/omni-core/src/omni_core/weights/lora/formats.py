"""The record by which a model family tells the LoRA reader about its own files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from omni_core.plugin.families import family_table


@dataclass(frozen=True, kw_only=True)
class LoraFormat:
    """A LoraFormat is one value of a family's `lora_converters` table. Each field is optional."""

    renames: Sequence[tuple[str, str]] = ()
    """What diffusers' own converters lose or cannot read. Each pair is a regular expression for a
    layer's whole name in the file, and a template for its name in the model, both with underscores
    for dots. A template lists several names, with spaces between, if they share a fused layer's
    rows. A rename counts only if the model has all of its targets."""
    optional_layers: Mapping[str, str] = field(default_factory=dict)
    """Layers that only some of the family's models have, which a LoRA goes without on the others.
    Each key is a regular expression as in `renames`, and its value says what those layers are."""
    loaders: Mapping[str, str] = field(default_factory=dict)
    """By the class name of a bare model, the mixin in `diffusers.loaders` that converts its files.
    It is needed only where that cannot be guessed from the name."""
    refusal: Callable[[Mapping[str, str]], str | None] | None = None
    """Given a file's safetensors metadata, returns why it cannot be used as a LoRA, or None."""


def lora_formats() -> Iterable[LoraFormat]:
    """Returns the formats of all the installed families."""
    return family_table("lora_converters").values()
