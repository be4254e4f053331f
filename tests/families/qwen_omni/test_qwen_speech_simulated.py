"""What speech costs on the simulated device, with the real model's 16 codes to a frame."""

from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from omni_core import Omni
from omni_core.api import OmniError, Request, Tensors
from omni_core.config.settings import Settings
from omni_core.families.qwen_omni import seeded
from omni_core.families.qwen_omni.code_predictor import CodePredictor
from omni_core.families.qwen_omni.frames import FirstCode
from omni_core.families.qwen_omni.parts import SpeechCheckpoint
from omni_core.integrations.explain import kernel_calls
from omni_core.kernels.platforms import open_platform
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.sampler import Sampler

pytestmark = pytest.mark.simulated

FRAMES = 10
SMALL_CACHE = {"kv_cache_memory_bytes": 2**20}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return seeded.save_qwen3_omni(tmp_path_factory.mktemp("qwen3"), codes_per_frame=16)


@pytest.fixture(scope="module")
def expected(qwen3):
    """The greedy waveform on a CPU, which other tests compare with transformers'."""
    with open_model(qwen3, temperature=0, platform="reference") as omni:
        return say(omni)[0]


def open_model(folder, temperature=0.9, **settings):
    sampling = {"default_sampling_params": {"temperature": temperature, "max_tokens": FRAMES + 1}}
    stages = {"0": SMALL_CACHE, "1": SMALL_CACHE | sampling}
    return Omni(folder, dtype="float32", stage_overrides=stages, **settings)


def open_predictor(folder, selector, **keys):
    settings = Settings(dtype="float32")
    talker = SpeechCheckpoint(str(folder), settings).load("talker", selector.platform.device())
    return CodePredictor(talker, SimpleNamespace(settings=settings, values=keys), selector)


def say(omni, **options):
    """Returns each sample's waveform. The text is as long as the speech: the worst case."""
    (result,) = omni.generate("Hello", **{"max_tokens": FRAMES, "seed": 0} | options)
    return [audio.waveform[0] for audio in result.audios]


def first_codes(predictor, seeds, temperature=0.9):
    """Returns a frame's beginning for each seed, which decides its state and its draws."""
    width = predictor.decoder.model.config.hidden_size
    for seed in seeds:
        hidden = torch.randn(1, width, generator=torch.Generator().manual_seed(seed))
        sampler = Sampler(Sampling(seed=seed, max_tokens=1, temperature=temperature))
        yield FirstCode(seed, hidden.to(predictor.decoder.device), sampler)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_frame_waits_under_ten_times_from_thinker_to_vocoder(
    simulated, qwen3, expected, has_kernels
):
    with ExitStack() as stack:
        if not has_kernels:
            stack.enter_context(simulated.reference_only())
        omni = stack.enter_context(open_model(qwen3, temperature=0))
        say(omni)  # Kernels are checked on first use, and graphs are captured.
        with simulated.counting() as counts:
            (waveform,) = say(omni)
        thinker, talker = (omni._stages[stage].engine.decoder.model for stage in (0, 1))
        predictor = omni._stages[1].components["code_predictor"]
        calls = [kernel_calls(model) for model in (thinker, talker, predictor)]
    assert waveform.shape == expected.shape
    assert abs(waveform - expected).max() < 1e-3 < expected.std()
    assert counts.waits.total() < 10 * FRAMES, counts.waits
    # Each frame replays the Talker's step and the code predictor, and each token the Thinker's.
    assert counts.launches["graph"] >= 3 * FRAMES - 1
    assert ["simulated.experts" in each for each in calls] == [has_kernels, has_kernels, False]
    assert all(each["replayed"] for each in calls)


def test_requests_share_one_replay_and_a_seed_gives_the_same_codes_in_it(simulated, qwen3):
    with open_model(qwen3) as omni:
        script = omni._stages[1]._script
        predictor = script._predictor
        with mock.patch.object(script, "frames", wraps=script.frames) as frames:
            together = say(omni, n=3, temperature=0)
        assert max(len(call.args[0]) for call in frames.call_args_list) == 3
        assert np.allclose(together[2], say(omni, seed=2, temperature=0)[0], atol=1e-4)
        assert not np.allclose(together[2], together[1], atol=1e-2)

        codes, launches = {}, {}
        for seeds in ((5,), (7, 5, 6), (8, 7, 6, 5)):
            batch = list(first_codes(predictor, seeds))
            with simulated.counting() as counts:
                made = dict(zip(seeds, predictor(batch), strict=True))
            assert (counts.launches["graph"], counts.waits.total()) == (1, 1)
            codes[seeds] = made[5].codes
            launches[len(seeds)] = counts.launches.total() + counts.replayed.total()
        assert len(codes[5,]) == 16
        assert codes[5,] == codes[7, 5, 6] == codes[8, 7, 6, 5]
        assert launches[4] <= 1.2 * launches[1]
        (reseeded,) = first_codes(predictor, [5])
        reseeded.sampler.generator.manual_seed(6)
        assert predictor([reseeded])[0].codes != codes[5,]


@pytest.mark.parametrize(
    ("platform", "temperature"), [("simulated", 0), ("simulated", 1), ("reference", 1)]
)
def test_a_request_with_nans_fails_alone(simulated, qwen3, platform, temperature):
    predictor = open_predictor(qwen3, open_platform(platform))
    expected = [frame.codes for frame in predictor([*first_codes(predictor, [1, 2], temperature)])]
    for _ in range(2):  # The second of these is captured, and its replay is checked.
        spoiled, healthy = first_codes(predictor, [1, 2], temperature)
        spoiled.hidden.fill_(torch.nan)
        error, frame = predictor([spoiled, healthy])
        assert isinstance(error, OmniError)
        assert frame.codes == expected[1]
    again = predictor([*first_codes(predictor, [1, 2], temperature)])
    assert [frame.codes for frame in again] == expected
    assert ("replayed" in kernel_calls(predictor.decoder.model)) == (platform == "simulated")


@pytest.mark.parametrize("is_capturable", [True, False])
def test_enforce_eager_or_a_kernel_that_forbids_it_prevents_capture(
    simulated, qwen3, is_capturable
):
    kernel = simulated.selector.named("paged_attention", "simulated.paged_attention")
    object.__setattr__(kernel, "limits", replace(kernel.limits, capturable=is_capturable))
    predictor = open_predictor(qwen3, simulated.selector, enforce_eager=is_capturable)
    for _ in range(4):
        batch = list(first_codes(predictor, [1], temperature=0))
        with simulated.counting() as counts:
            predictor(batch)
    assert (counts.launches["graph"], counts.waits.total()) == (0, 1)


def test_the_flow_of_qwen2_5_does_not_wait_between_its_steps(simulated, tmp_path):
    with open_model(seeded.save_qwen2_5_omni(tmp_path)) as omni:
        timbre = omni._stages[1]._script.timbre("Ethan")
        frames = Tensors(sample=0, tensors={"codes": torch.ones(4, 1, dtype=int), **timbre})
        for _ in range(2):
            with simulated.hollow(), simulated.counting() as counts:
                omni._stages[2].run(Request(seed=0, upstream=[frames]), lambda chunk: None)
    assert counts.launches["graph"] == 36
    assert counts.waits.total() < 9, counts.waits  # The solver has nine steps.
