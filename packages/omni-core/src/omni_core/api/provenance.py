"""The record of how a sample was made."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Provenance says how a sample was made. It is written into the sample's file.

    People share those files, so no field may hold a local path, and only `prompts` a user's words.
    """

    model: str
    """The model's id, or the name of its file or folder."""
    seed: int
    steps: int | None = None
    """The number of steps to ask for to get this sample again, if it was made in steps."""
    sampler: str | None = None
    """AUTOMATIC1111's name for it, such as "DPM++ 2M", or else the scheduler's class."""
    schedule: str | None = None
    """How the noise levels were spaced, such as "Karras", unless it was in the usual way."""
    options: Mapping[str, float] = field(default_factory=dict)
    """Other numbers that shaped it, by the option's name, such as `guidance_scale`."""
    loras: tuple[tuple[str, float], ...] = ()
    """The name and the scale of each LoRA."""
    components: Mapping[str, str] = field(default_factory=dict)
    """By component, such as "vae", the name of what replaced or was added to the model's own."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name, such as "prompt" or "negative_prompt". A file gets these only on request."""
