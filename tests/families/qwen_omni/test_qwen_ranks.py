"""Qwen Omni speaks with its Thinker on two real gloo ranks, as it does with it on one."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from omni_core import Omni, explain
from omni_core.api import Text
from omni_core.families.qwen_omni import seeded
from support.qwen import QUESTION, picture, sound

TALKER = {"default_sampling_params": {"temperature": 0, "max_tokens": 4}}
MEDIA = [picture(0), sound(0)]
REQUESTS = [
    {"seed": 0, "repetition_penalty": 9.0},
    {"seed": 1, "temperature": 0.8, "input": MEDIA},
]


def answers(folder, ranks):
    """Returns the results of two requests at once, of a cached one, and of one after a sleep."""
    # A prompt with media then takes several steps, some of which want no logits.
    thinker = {"tensor_parallel_size": ranks, "max_num_batched_tokens": 16}
    with Omni(folder, dtype="float32", stage_overrides={"0": thinker, "1": TALKER}) as omni:

        def ask(options):
            return omni.generate(QUESTION, max_tokens=6, **options)[0]

        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(ask, REQUESTS))
        again = list(omni.stream(QUESTION, max_tokens=6, **REQUESTS[1]))
        assert any(chunk.cached_tokens for chunk in again if isinstance(chunk, Text))
        results.append(ask(REQUESTS[1]))
        assert omni.sleep([0], level=1)[0].metadata["level"] == 1
        omni.wake_up()
        return [*results, ask(REQUESTS[0])], str(explain(omni))


@pytest.mark.parametrize("name", ["qwen3_omni", "qwen2_5_omni"])
def test_a_thinker_on_two_ranks_gives_one_ranks_text_and_speech(name, tmp_path):
    folder = getattr(seeded, f"save_{name}")(tmp_path)
    expected, _ = answers(folder, 1)
    found, explained = answers(folder, 2)
    for result, alone in zip(found, expected, strict=True):
        assert result.text == alone.text != ""
        assert alone.audio.waveform.std() > 0.01
        np.testing.assert_allclose(result.audio.waveform, alone.audio.waveform, atol=1e-3)
    assert len(re.findall(r"rank \d of 2 holds", explained)) == 2
    assert "graph capture: off" not in explained  # So the fused decoder passed its check.
