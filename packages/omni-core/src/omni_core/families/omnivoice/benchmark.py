"""Times OmniVoice on omni beside its makers' package, on seeded weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from omni_core.api import Cores
from omni_core.bench.family_suite import FamilyCase, Functions, family_suite, first_stage
from omni_core.families.omnivoice import model as omnivoice_model
from omni_core.families.omnivoice import seeded
from omni_core.internals.bench_peers import SPEECH_EMBEDDING_METHOD
from omni_core.runtime.omni import Omni

_TEXT = "The ferry leaves at nine, so do not be late."
_TRANSCRIPT = "It was a fine day." * 2
_STEPS = 16


def _recording() -> tuple[Any, int]:
    return seeded.hum(seconds=3), 24000


def _load_stock(folder: Path) -> Callable[[], Any]:
    model = seeded.load_stock(folder)
    voice = model.create_voice_clone_prompt(_recording(), _TRANSCRIPT)  # Only once, as omni does.

    def request() -> Any:
        torch.manual_seed(0)
        return model.generate(_TEXT, voice_clone_prompt=voice, num_step=_STEPS)[0]

    return request


def _ask_omni(omni: Omni) -> Any:
    options: Any = {"ref_text": _TRANSCRIPT, "num_inference_steps": _STEPS}
    return omni.generate(_TEXT, input=_recording(), seed=0, **options)[0].audios[0].waveform[0]


def _stock_calls(omni: Omni) -> Functions:
    model = first_stage(omni).components["model"]
    return [
        (model, "generate"),
        (model, SPEECH_EMBEDDING_METHOD),
        (model.llm, "forward"),
        (model.audio_heads, "forward"),
    ]


CASES = (
    FamilyCase(
        title=f"OmniVoice, 4 layers of 384: a cloned sentence in {_STEPS} steps",
        library="omnivoice",
        save=partial(seeded.save_omnivoice, width=384, layers=4),
        load_stock=_load_stock,
        ask_omni=_ask_omni,
        stock_calls=_stock_calls,
        omni_callbacks=lambda omni: [(omnivoice_model, "unpadded_logits")],
        omni_blocks=lambda omni: [(Cores, "aside")],  # The stage reports each step in one.
    ),
)
SUITE = family_suite(f"{__name__}:CASES")
