"""Real speech for tests: Piper says it, and Whisper hears it."""

import io
import re
from functools import cache

import av
import numpy as np
import soxr

from omni_core.api import Audio, Cores, Request
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.settings import Settings
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.stage_loading import open_stage
from omni_core.runtime.stage_providers import plugin_provider
from omni_core.stages.speech.stage import SpeechStage
from omni_core.stages.transcribe.stage import TranscribeStage

WHISPER, VOICES = "openai/whisper-tiny", "rhasspy/piper-voices"


class Watched(Cores):
    held = False

    def _take(self):
        self.held = True

    def _give(self):
        self.held = False


def build(stage_class, model, cores=None, settings=None, **values):
    kind = {SpeechStage: "speech", TranscribeStage: "transcribe"}[stage_class]
    config = StageConfig(
        kind=kind, model=str(model), values=values, settings=settings or Settings()
    )
    return open_stage(config, open_platform("cpu"), cores or Cores(), None, plugin_provider(kind))


@cache
def speaker():
    return build(SpeechStage, VOICES)


@cache
def listener():
    return build(TranscribeStage, WHISPER)


def chunks_of(stage, kind, seed=0, **request):
    chunks = []
    stage.run(Request(seed=seed, **request), chunks.append)
    return [chunk for chunk in chunks if isinstance(chunk, kind)]


def outputs(stage, seed=0, **request):
    return chunks_of(stage, stage.makes, seed, **request)


@cache
def spoken(text, voice=None):
    chunks = outputs(speaker(), prompt=text, options={"voice": voice})
    waveform = np.concatenate([chunk.waveform for chunk in chunks], axis=1)
    return Audio(sample=0, waveform=waveform, sample_rate=chunks[0].sample_rate)


def heard(source, **request):
    return "".join(chunk.text for chunk in outputs(listener(), input=source, **request))


def words(text):
    return re.findall(r"[\w']+", text.lower())


def encoded(
    audio, container="wav", codec="pcm_s16le", rate=None, layout="mono", start=0, **options
):
    """The bytes of a file, with the sound in every channel."""
    rate = rate or audio.sample_rate
    samples = soxr.resample(audio.waveform[0], audio.sample_rate, rate)
    packed = np.repeat(samples, av.AudioLayout(layout).nb_channels)[None]
    frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
    frame.sample_rate, frame.pts = rate, start * rate
    file = io.BytesIO()
    with av.open(file, "w", format=container, container_options=options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
