"""Builds the `FamilyCase` for any diffusers pipeline that omni's own diffusion stage runs."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch

from omni_core.bench.family_suite import FamilyCase
from omni_core.runtime.omni import Omni
from omni_core.stages.diffusion import batch_run, calling
from omni_core.stages.diffusion.batching import Batch

PROMPT = "a red cat"


def stock_output(pipeline: Any, prompt: str, seed: int, **options: Any) -> list[Any]:
    """Returns a stock pipeline's pictures or frames for one sample, and then any sound."""
    if "input" in options:
        options["image"] = options.pop("input")
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator("cpu").manual_seed(seed)
    output = pipeline(prompt=prompt, generator=generator, output_type="pil", **options)
    if "video" in output:  # This form of output has no batch.
        sounds = [output.sound] if "sound" in output else []
        return [*output.video, *sounds]
    if "images" in output:
        return list(output.images)
    return [*output.frames[0], *output.get("audio", [])]


def omni_output(omni: Omni, prompt: str, seed: int, **options: Any) -> list[Any]:
    """Returns omni's output for one sample, in the form of `stock_output`."""
    (result,) = omni.generate(prompt, seed=seed, **options)
    pictures = result.video.frames if result.video else result.images
    return [*pictures, *(audio.waveform for audio in result.audios)]


def diffusers_case(
    title: str, save: Callable[[Path], object], options: Mapping[str, Any]
) -> FamilyCase:
    """Returns the case for the pipeline that `save` writes. The options give its size and steps."""

    def load_stock(folder: Path) -> Callable[[], Any]:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
        return lambda: stock_output(pipeline, PROMPT, 0, **options)

    title += f", {options['width']}x{options['height']}"
    if "num_frames" in options:
        title += f", {options['num_frames']} frames"
    return FamilyCase(
        title=f"{title}, {options['num_inference_steps']} steps",
        library="diffusers",
        save=save,
        load_stock=load_stock,
        ask_omni=lambda omni: omni_output(omni, PROMPT, 0, **options),
        stock_calls=lambda omni: [(calling, "call_seeded")],
        omni_callbacks=lambda omni: [(Batch, "send"), (batch_run, "picture")],
    )
