"""Calls the private methods of a voice-cloning model's own package."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def estimate_speech_frames(
    model: Any, text: str, reference_text: str | None, reference_frames: int | None, speed: float
) -> int:
    """Returns how many codec frames a voice-cloning model would make to say a text."""
    frames: int = model._estimate_target_tokens(text, reference_text, reference_frames, speed)
    return frames


@contextmanager
def watching_speech_inputs(model: Any, watch: Callable[[int, int], None]) -> Iterator[None]:
    """Calls `watch(tokens, frames)` as a voice-cloning model prepares each stretch of its text.

    `tokens` is the length of its whole input, and `frames` is how many of those it will generate.
    """
    prepare = model._prepare_inference_inputs

    def prepare_and_watch(text: str, frames: int, *others: Any) -> Any:
        inputs = prepare(text, frames, *others)
        watch(inputs["input_ids"].shape[-1], frames)
        return inputs

    vars(model)["_prepare_inference_inputs"] = prepare_and_watch
    try:
        yield
    finally:
        del vars(model)["_prepare_inference_inputs"]


def check_voice_description(modeling_module: Any, description: str | None) -> None:
    """Raises ValueError if a voice-cloning model cannot follow this description of a voice."""
    modeling_module._resolve_instruct(description)
