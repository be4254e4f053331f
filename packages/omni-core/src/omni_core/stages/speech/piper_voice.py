"""Runs a Piper voice in two steps: from phonemes to latents, and from any of those to sound."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_core.media.samples import Samples
from omni_core.plugin.errors import InputError, OmniError, summarize
from omni_core.stages.speech.espeak import ESPEAK_LOCK, as_literal_text, split_between_words
from omni_core.stages.speech.onnx_runtime import open_session, require_piper, run_session
from omni_core.stages.speech.piper_graph import NOISE_LENGTH, STRETCH_INPUT, split_voice

MAX_PHONEMES = 400
"""The most phonemes in one phrase, which is about 25 s of sound. Numbers and symbols can make many
phonemes from a short sentence."""
MAX_WINDOW = 768
"""The most frames in one call of the decoder, whose memory grows with them."""
_SHORT_WINDOW = 512  # About 6 s.
CONTEXT = 32
"""How many frames are decoded on each side of a window, and thrown away. With 32, the samples are
within about 1e-5 of those of a whole phrase."""

_TARGET_RMS = 0.12
_CALIBRATION = "ðə nˈɔːɹθ wˈɪnd ænd ðə sˈʌn wɜː tˈɔːkɪŋ."  # noqa: RUF001
_EXTRAS = {"japanese": "ja", "thai": "th"}
"""By phoneme type, the extra of piper-tts that has its phonemizer."""


@dataclass(frozen=True)
class Latents:
    """Latents are what the decoder needs for a stretch of speech."""

    tensors: list[Any]
    """The decoder's inputs. Those that are not [1, channels, frames] describe the speaker."""

    @property
    def frames(self) -> int:
        """How many frames there are."""
        return int(self.tensors[0].shape[-1])

    def cut(self, start: int, end: int) -> "Latents":
        """Returns the latents of some of the frames."""
        return Latents([x[..., start:end] if self._is_by_frame(x) else x for x in self.tensors])

    def continued(self, other: "Latents", start: int) -> "Latents":
        """Returns these latents, followed by the other's from a frame on."""
        tensors = [
            np.concatenate([first, second[..., start:]], -1)
            if other._is_by_frame(second)
            else first
            for first, second in zip(self.tensors, other.tensors, strict=True)
        ]
        return Latents(tensors)

    def _is_by_frame(self, tensor: Any) -> bool:
        return bool(tensor.shape[-1] == self.frames)


class PiperModel:
    """A PiperModel is one loaded voice, which may have several speakers."""

    def __init__(self, graph: Path, config: Path) -> None:
        require_piper()
        import onnx
        from piper import PiperConfig, PiperVoice

        try:
            settings = json.loads(config.read_bytes())
            self._config = PiperConfig.from_dict(settings)
            model = onnx.load_model_from_string(graph.read_bytes())
            encoder, decoder, self._noise_inputs = split_voice(model)
            self._encoder = open_session(encoder)
            self.decoder = open_session(decoder)
        except Exception as error:
            raise InputError(
                f"Could not load the voice {graph} ({summarize(error)}). Download or copy it "
                "again, with its .onnx.json."
            ) from error
        self._piper = PiperVoice(session=None, config=self._config)
        self._check_phonemizer(graph.stem)
        self.sample_rate: int = self._config.sample_rate
        self.language: str = settings.get("language", {}).get("code") or self._config.espeak_voice
        self.default_speaker: int = settings.get("default_speaker_id", 0)
        self.is_slow: bool = settings["audio"].get("quality") == "high"
        self._gains: dict[int, float] = {}
        self.gain(self.default_speaker)

    def _check_phonemizer(self, name: str) -> None:
        phoneme_type = self._config.phoneme_type.value
        if phoneme_type == "pinyin":  # Piper would fetch one to the current folder.
            raise InputError(f"{name} needs a pinyin model. Choose another voice.")
        try:
            self.phrases("a")
        except ImportError as error:
            extra = _EXTRAS.get(phoneme_type)
            remedy = f"Install `piper-tts[{extra}]`" if extra else "Install that"
            raise InputError(
                f"{name} needs a phonemizer that is not installed ({summarize(error)}). {remedy}, "
                "or choose another voice."
            ) from error

    def phrases(self, sentence: str) -> list[list[str]]:
        """Returns the phonemes for each call of the encoder. A wordless text needs none."""
        with ESPEAK_LOCK:
            groups = self._piper.phonemize(as_literal_text(sentence))
        return [phrase for group in groups for phrase in split_between_words(group, MAX_PHONEMES)]

    def encode(
        self, phonemes: list[str], speaker: int, speed: float, generator: torch.Generator
    ) -> tuple[Latents, Any]:
        """Returns a phrase's latents, and the duration in frames of each of its tokens."""
        config = self._config
        ids = self._piper.phonemes_to_ids(phonemes)
        scales = [config.noise_scale, config.length_scale, config.noise_w_scale]
        inputs: dict[str, Any] = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
            STRETCH_INPUT: np.array([1 / speed], np.float32),
        }
        if config.num_speakers > 1:
            inputs["sid"] = np.array([speaker], np.int64)
        for name in self._noise_inputs:
            noise = torch.randn(NOISE_LENGTH, generator=generator, dtype=torch.float32)
            inputs[name] = noise.numpy()
        is_long = len(ids) / speed > MAX_PHONEMES
        durations, *tensors = run_session(self._encoder, inputs, is_long)
        return Latents(tensors), durations.reshape(-1)

    def frames_of(self, first_phonemes: list[str], durations: Any) -> int:
        """Returns how many frames the first phonemes of an encoded phrase take."""
        tokens = len(self._piper.phonemes_to_ids(first_phonemes)) - 1  # The last one ends a phrase.
        return round(float(durations[:tokens].sum()))

    def decode(self, latents: Latents, start: int, end: int) -> Samples:
        """Returns the samples of some of the frames, as if all had been decoded at once."""
        first = max(start - CONTEXT, 0)
        window = latents.cut(first, end + CONTEXT)
        names = [declared.name for declared in self.decoder.get_inputs()]
        inputs = dict(zip(names, window.tensors, strict=True))
        is_long = end - start > _SHORT_WINDOW
        sound: Samples = run_session(self.decoder, inputs, is_long)[0].reshape(-1)
        if not np.isfinite(sound).all():
            raise OmniError("The voice made NaN or infinity. Download or copy it again.")
        hop = len(sound) // window.frames
        return sound[(start - first) * hop : (end - first) * hop]

    def gain(self, speaker: int) -> float:
        """Returns what brings a speaker to the usual loudness, as measured on a fixed phrase.

        Piper scales each sentence by its peak, which is not known until all of it is decoded.
        """
        if speaker not in self._gains:
            known = [symbol for symbol in _CALIBRATION if symbol in self._config.phoneme_id_map]
            latents, _ = self.encode(known, speaker, 1, torch.Generator().manual_seed(0))
            loudness = float(self.decode(latents, 0, latents.frames).std())
            self._gains[speaker] = _TARGET_RMS / max(loudness, _TARGET_RMS / 10)
        return self._gains[speaker]
