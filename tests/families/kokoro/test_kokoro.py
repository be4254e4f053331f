"""Kokoro's real model, with seeded voices as stand-ins for its own. Their sound is not words."""

import numpy as np
import pytest

from omni_core.api import Cores, InputError, Request
from omni_core.checkpoints.find import open_model
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.families.kokoro.phonemes import LANGUAGES
from omni_core.families.kokoro.seeded import save_kokoro, save_voice
from omni_core.families.kokoro.stage import KokoroStage
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.recognition import kinds_of
from omni_core.runtime.stage_loading import open_stage
from omni_core.runtime.stage_providers import provider_of
from support.speech import outputs

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def start(folder, variant=None, **values):
    settings = Settings(variant=variant)
    config = StageConfig(kind="speech", model=str(folder), values=values, settings=settings)
    return open_stage(config, open_platform("cpu"), Cores(), None, provider_of(config))


def sound_of(stage, prompt, **options):
    chunks = outputs(stage, prompt=prompt, options=options)
    return np.concatenate([chunk.waveform[0] for chunk in chunks])


@pytest.fixture(scope="module")
def kokoro(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kokoro")
    (folder / "onnx").mkdir()
    names = ("config.json", "tokenizer.json", "onnx/model.onnx")
    paths = open_model(KOKORO, None, lambda repository: [repository.path(name) for name in names])
    for name, path in zip(names, paths, strict=True):
        (folder / name).symlink_to(path)
    save_voice(folder)
    return start(folder)


def test_its_id_is_recognized():
    assert kinds_of(KOKORO) == ("speech",)
    assert provider_of(StageConfig(kind="speech", model=KOKORO)).load() is KokoroStage


def test_the_real_model_makes_sound_that_lasts_as_speech_would(kokoro):
    usual = sound_of(kokoro, "Good morning.")
    assert 0.4 < len(usual) / 24000 < 1.5
    assert usual.std() > 0.01
    assert np.array_equal(sound_of(kokoro, "## Good **morning**"), usual)
    slow, fast = (len(sound_of(kokoro, "Good morning.", speed=speed)) for speed in (0.5, 2))
    assert (len(usual) / slow, len(usual) / fast) == pytest.approx((0.5, 2), rel=0.1)


def test_phonemes_are_spelled_as_in_its_makers_examples(kokoro):
    # These are from EN_PHONES.md, in hexgrad/misaki.
    assert LANGUAGES["a"].phonemes("high soy jump lunch") == "hˈI sˈY ʤˈʌmp lˈʌnʧ"  # noqa: RUF001
    assert LANGUAGES["b"].phonemes("ash") == "ˈaʃ"  # noqa: RUF001
    for letter, language in LANGUAGES.items():
        phonemes = list(language.phonemes("1 2 3 4 5 6 7 8 9 20"))
        assert len(kokoro._model.token_ids(phonemes)) == len(phonemes) > 20, letter


def test_voices_and_long_sentences_on_the_stand_in_graph(tmp_path, monkeypatch):
    save_voice(save_kokoro(tmp_path), "bf_emma", seed=1)
    (tmp_path / "voices/am_cut.bin").write_bytes(b"12345")
    stage = start(tmp_path)
    assert stage.effective()["voices"]["bf_emma"] == ["en_GB", "English"]
    assert not np.array_equal(sound_of(stage, "Bee."), sound_of(stage, "Bee.", voice="bf_emma"))
    for voice, message in (("bf_ema", "'bf_emma'"), ("jf_alpha", "Japanese"), ("../x", "Unknown")):
        with pytest.raises(InputError, match=message):
            stage.check(Request(seed=0, prompt="Hi.", options={"voice": voice}))
    with pytest.raises(InputError, match="damaged"):
        sound_of(stage, "Hi.", voice="am_cut")
    with pytest.raises(InputError, match=r"lacks onnx/model_q4\.onnx"):
        start(tmp_path, "q4")

    lengths = []
    monkeypatch.setattr(stage._model, "token_ids", lambda p: lengths.append(len(p)) or [1])
    sound_of(stage, "777777777 " * 29)
    assert sum(lengths) > 510 >= max(lengths)
