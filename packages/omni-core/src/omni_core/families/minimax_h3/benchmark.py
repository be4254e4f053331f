"""Times MiniMax-H3 and FastH3 on omni beside diffusers, on seeded weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from omni_core.bench.family_suite import FamilyCase, Functions, family_suite, first_stage
from omni_core.families.minimax_h3 import seeded
from omni_core.internals.bench_peers import CLIP_DECODING_METHODS
from omni_core.runtime.omni import Omni
from omni_core.stages.diffusion.batching import Batch

_PROMPT = "A red fox runs through fresh snow at dawn."
_ADAPTER = "fasth3/adapter_model.safetensors"


def _save(folder: Path) -> None:
    seeded.save(folder, width=384, layers=4, references=False)
    seeded.save_adapter(folder / _ADAPTER, seeded.adapter_tensors(folder))


def _stock_calls(omni: Omni) -> Functions:
    """Returns the pipeline's blocks, and the video decoder, which is called a clip at a time."""
    pipeline = first_stage(omni).pipeline
    return [(pipeline, "_run"), *((pipeline.vae, name) for name in CLIP_DECODING_METHODS)]


def _case(title: str, steps: int, uses_adapter: bool) -> FamilyCase:
    options = {"width": 128, "height": 96, "num_frames": 107, "num_inference_steps": steps}

    def load_stock(folder: Path) -> Callable[[], Any]:
        pipeline = seeded.load_stock(folder, folder / _ADAPTER if uses_adapter else None)

        def request() -> Any:
            state = pipeline(prompt=_PROMPT, generator=torch.Generator().manual_seed(0), **options)
            return state.videos[0], state.audio[0]

        return request

    def open_omni(folder: Path, platform: str) -> Omni:
        lora = folder / _ADAPTER if uses_adapter else None
        return Omni(folder, platform=platform, dtype="float32", lora=lora)

    def ask_omni(omni: Omni) -> Any:
        result: Any = omni.generate(_PROMPT, seed=0, **options)[0]
        return list(result.video.frames), result.audio.waveform

    return FamilyCase(
        title=f"{title}, {steps} steps, 128x96, 107 frames with sound",
        library="diffusers",
        save=_save,
        load_stock=load_stock,
        open_omni=open_omni,
        ask_omni=ask_omni,
        stock_calls=_stock_calls,
        omni_callbacks=lambda omni: [(Batch, "send")],
        rounds=3,
    )


CASES = (
    _case("MiniMax-H3", steps=8, uses_adapter=False),
    _case("FastH3", steps=4, uses_adapter=True),
)
SUITE = family_suite(f"{__name__}:CASES")
