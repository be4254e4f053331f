"""Calls a Helios pipeline so that its video has exactly the frames that were asked for.

The stock pipeline keeps every decoded chunk on the device, and then cuts the video to 4n + 1
frames. Here each chunk goes to disk as it is decoded, so memory does not grow with the length.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from omni_core.families.helios.block_noise import sample_block_noise
from omni_core.stages.diffusion.frames import FramesOnDisk
from omni_core.stages.diffusion.outputs import picture

CHUNK_FRAMES = 33
DEFAULT_FRAMES = 3 * CHUNK_FRAMES


def call_in_chunks(pipeline: Any, arguments: dict[str, Any]) -> Any:
    """Returns the pipeline's output for one sample, and counts all chunks' steps on one bar."""
    wanted = arguments["num_frames"]
    clip = FramesOnDisk()
    decode = pipeline.vae.decode
    open_bar = pipeline.progress_bar

    def decode_to_disk(latents: Tensor, return_dict: bool) -> tuple[Tensor]:
        (video,) = decode(latents, return_dict=False)
        (frames,) = pipeline.video_processor.postprocess_video(video, arguments["output_type"])
        clip.extend(picture(frame, arguments) for frame in frames[: wanted - len(clip)])
        return (latents.new_empty(1, 3, 0, 0, 0),)  # So the pipeline gathers no frames itself.

    later_steps = (math.ceil(wanted / CHUNK_FRAMES) - 1) * _steps_per_chunk(arguments)
    bars: list[Any] = []

    def shared_bar(total: int) -> Any:
        if not bars:  # The first chunk may take more steps than the others.
            bars.append(open_bar(total=total + later_steps))
        return nullcontext(bars[0])

    block_noise = partial(sample_block_noise, pipeline.scheduler.config.get("gamma"))
    with (
        _replaced(pipeline.vae, "decode", decode_to_disk),
        _replaced(pipeline, "progress_bar", shared_bar),
        _replaced(pipeline, "sample_block_noise", block_noise),  # Only a pyramid calls it.
        _noising_input_from_the_host(pipeline),
    ):
        pipeline(**arguments | {"output_type": "latent"})
    return SimpleNamespace(frames=[clip])


def _steps_per_chunk(arguments: Mapping[str, Any]) -> int:
    levels = arguments.get("pyramid_num_inference_steps_list")
    steps: int = sum(levels) if levels else arguments["num_inference_steps"]
    return steps


class _HostDraws(TorchFunctionMode):
    """Makes `torch.rand` draw where its generator is, and then move the numbers to the device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.rand or kwargs.get("generator") is None:
            return func(*args, **kwargs)
        drawn = func(*args, **kwargs | {"device": kwargs["generator"].device})
        return drawn.to(kwargs.get("device"))


@contextmanager
def _noising_input_from_the_host(pipeline: Any) -> Iterator[None]:
    """Lets the pipeline add noise to an input picture or video on an accelerator.

    It draws that noise's level on the device, where torch refuses the request's generator, which is
    the host's. `_HostDraws` slows every operation, so it is in force only from when the input is
    encoded until the first chunk begins, and no model runs under it.
    """
    with ExitStack() as replacements, ExitStack() as noising:

        def then_begin(encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            latents = encode(*args, **kwargs)
            noising.enter_context(_HostDraws())
            return latents

        def end_then(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            noising.close()
            return prepare(*args, **kwargs)

        for name, wrapper in (
            ("prepare_image_latents", then_begin),
            ("prepare_video_latents", then_begin),
            ("prepare_latents", end_then),
        ):
            wrapped = partial(wrapper, getattr(pipeline, name))
            replacements.enter_context(_replaced(pipeline, name, wrapped))
        yield


@contextmanager
def _replaced(instance: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replaces a method of one instance inside the `with` block."""
    attributes = vars(instance)
    earlier = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if earlier is None:
            del attributes[name]
        else:
            attributes[name] = earlier
