"""Qwen3-Omni and Qwen2.5-Omni: a long spoken answer, beside transformers' `generate`."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from omni_core.api import Cores
from omni_core.bench.families.cases import Case, Functions
from omni_core.families.qwen_omni import code2wav, scripts, token2wav
from omni_core.families.qwen_omni import seeded as checkpoints
from omni_core.integrations.decoding.fused_decoder import FusedDecoder
from omni_core.runtime.omni import Omni
from omni_core.stages.text.sampler import Sampler

_QUESTION = "Tell me a long story."
_TOKENS = 64


def _stock(frames: int, folder: Path) -> Callable[[], Any]:
    from transformers import AutoProcessor

    processors: Any = AutoProcessor
    model, processor = checkpoints.load_stock(folder), processors.from_pretrained(folder)
    limits = {"thinker_max_new_tokens": _TOKENS, "talker_max_new_tokens": frames}

    def request() -> Any:
        torch.manual_seed(0)
        inputs = checkpoints.stock_inputs(processor, [{"role": "user", "content": _QUESTION}])
        tokens, waveform = checkpoints.stock_generate(
            model, inputs, talker_do_sample=False, **limits
        )
        return processor.decode(tokens, skip_special_tokens=True), waveform

    return request


def _open(frames: int, folder: Path, platform: str) -> Omni:
    # Seeded weights never stop, so each answer would bring the warning that it was cut.
    logging.getLogger("omni_core").addFilter(lambda record: record.module != "talker")
    talker = {"default_sampling_params": {"temperature": 0, "max_tokens": frames}}
    return Omni(folder, platform=platform, dtype="float32", stage_overrides={"1": talker})


def _ask(omni: Omni) -> Any:
    result = omni.generate(_QUESTION, max_tokens=_TOKENS, seed=0)[0]
    output = result.text, result.audios[0].waveform[0]
    return {"output": output, "first_audio_s": result.timings["first_audio"]}


def _model_work(omni: Omni) -> Functions:
    """What stands for the stock layers, and for the choice of each token. Scheduling, caches'
    bookkeeping, text, and every hand-off between threads and stages count as overhead."""
    yield from ((own, "__call__") for own in (FusedDecoder, Sampler, token2wav._Stream))
    yield code2wav._Span, "more"
    for script in (scripts.Qwen3Script, scripts.Qwen25Script):
        yield from ((script, name) for name in ("text", "prompt", "frame"))


def _case(name: str, save: Callable[[Path, int], Path], size: int, frames: int) -> Case:
    return Case(
        title=f"{name}, {_TOKENS} tokens spoken in {frames} frames",
        library="transformers",
        save=lambda folder: save(folder, size),
        stock=partial(_stock, frames),
        open=partial(_open, frames),
        ask=_ask,
        inside=_model_work,
        outside=lambda omni: [(Cores, "_give"), (Cores, "_take")],
        rounds=3,
    )


CASES = (
    _case("Qwen3-Omni", checkpoints.save_qwen3_omni, size=8, frames=128),
    _case("Qwen2.5-Omni", checkpoints.save_qwen2_5_omni, size=10, frames=192),
)
