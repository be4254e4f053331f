"""Times a long spoken answer of Qwen3-Omni and Qwen2.5-Omni, beside transformers' `generate`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from omni_core.api import Cores
from omni_core.bench.family_suite import FamilyCase, Functions, family_suite
from omni_core.families.qwen_omni import code2wav, scripts, seeded, token2wav
from omni_core.integrations.decoding.fused_decoder import FusedDecoder
from omni_core.runtime.omni import Omni
from omni_core.stages.text.sampler import Sampler

_QUESTION = "Tell me a long story."
_TOKENS = 64


def _load_stock(frames: int, folder: Path) -> Callable[[], Any]:
    from transformers import AutoProcessor

    processors: Any = AutoProcessor
    model = seeded.load_stock(folder)
    processor = processors.from_pretrained(folder)
    limits = {"thinker_max_new_tokens": _TOKENS, "talker_max_new_tokens": frames}

    def request() -> Any:
        torch.manual_seed(0)
        inputs = seeded.stock_inputs(processor, [{"role": "user", "content": _QUESTION}])
        tokens, waveform = seeded.stock_generate(model, inputs, talker_do_sample=False, **limits)
        return processor.decode(tokens, skip_special_tokens=True), waveform

    return request


def _open_omni(frames: int, folder: Path, platform: str) -> Omni:
    talker = {"default_sampling_params": {"temperature": 0, "max_tokens": frames}}
    return Omni(folder, platform=platform, dtype="float32", stage_overrides={"1": talker})


def _ask_omni(omni: Omni) -> Any:
    result = omni.generate(_QUESTION, max_tokens=_TOKENS, seed=0)[0]
    output = result.text, result.audios[0].waveform[0]
    return {"output": output, "first_audio_s": result.timings["first_audio"]}


def _stock_calls(omni: Omni) -> Functions:
    """Yields omni's counterparts of the stock layers and of the stock sampling.

    Scheduling, the caches' bookkeeping, text, and every hand-off between threads and stages count
    as overhead.
    """
    yield FusedDecoder, "__call__"
    yield Sampler, "__call__"
    yield token2wav.Token2WavStream, "__call__"
    yield code2wav.Code2WavSpan, "decode"
    for script in (scripts.Qwen3Script, scripts.Qwen25Script):
        for name in ("text", "prompt", "frames"):
            yield script, name


def _case(name: str, save: Callable[[Path, int], Path], size: int, frames: int) -> FamilyCase:
    return FamilyCase(
        title=f"{name}, {_TOKENS} tokens spoken in {frames} frames",
        library="transformers",
        save=lambda folder: save(folder, size),
        load_stock=partial(_load_stock, frames),
        open_omni=partial(_open_omni, frames),
        ask_omni=_ask_omni,
        stock_calls=_stock_calls,
        omni_callbacks=lambda omni: [(Cores, "_give"), (Cores, "_take")],
        rounds=3,
    )


CASES = (
    _case("Qwen3-Omni", seeded.save_qwen3_omni, size=8, frames=128),
    _case("Qwen2.5-Omni", seeded.save_qwen2_5_omni, size=10, frames=192),
)
SUITE = family_suite(f"{__name__}:CASES")
