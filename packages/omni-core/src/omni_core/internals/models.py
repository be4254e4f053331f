"""Holds the private names of model libraries that the built-in families' stages need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def load_submodel(model_class: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls transformers' `from_pretrained`, building and loading only the child called `name`.

    The child's own class cannot do that, since only the whole model knows how the checkpoint's
    names become its weights. Any `from_pretrained` of the whole model's own is bypassed.
    """

    class Submodel(model_class):  # type: ignore[misc]
        __module__ = model_class.__module__  # transformers converts no names for others' classes.

        def post_init(self) -> None:
            for other in self._modules.keys() - {name}:
                delattr(self, other)
            super().post_init()
            self._keys_to_ignore_on_load_unexpected = {rf"^(?!{name}\.)"}

    return super(model_class, Submodel).from_pretrained(*args, **kwargs)


def run_offload_hook(module: Any) -> None:
    """Brings a module that accelerate has offloaded to its device, as its `forward` would."""
    hook = getattr(module, "_hf_hook", None)
    if hook:
        hook.pre_forward(module)


class PipelineProperties:
    """Gives a pipeline the private properties that diffusers reads, from two public names."""

    compute_device: Any
    """The device that it runs on. The stock property walks every module at each use."""

    def step_cache_timestep(self) -> float:
        """Returns the current timestep as step caches expect it, falling from 1000 to 0."""
        raise NotImplementedError

    @property
    def _execution_device(self) -> Any:
        return self.compute_device

    @property
    def _current_timestep(self) -> float:
        return self.step_cache_timestep()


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
