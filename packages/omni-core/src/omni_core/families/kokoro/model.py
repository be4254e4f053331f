"""Loads Kokoro's ONNX model, and turns text into its speech."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from omni_core.api import InputError, OmniError
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.repository import Repository
from omni_core.families.kokoro.phonemes import VoiceLanguage
from omni_core.media.samples import Samples
from omni_core.plugin.errors import summarize
from omni_core.stages.speech.espeak import split_between_words
from omni_core.stages.speech.onnx_runtime import open_session, run_session
from omni_core.stages.speech.reading import BaseNarrator

SAMPLE_RATE = 24000
MAX_PHONEMES = 400
"""The most phonemes in one call, at normal speed. The model has room for 510."""
_SHORT_CALL_PHONEMES = 100
_PAD = 0
_SILENCE = 0.003
_MARGIN = SAMPLE_RATE // 20


def graph_name(repository: Repository, variant: str | None) -> str:
    """Returns the file of the model, or of a variant such as "quantized". It downloads nothing."""
    name = f"onnx/model_{variant}.onnx" if variant else "onnx/model.onnx"
    if not repository.has(name):
        others = ", ".join(repository.files("onnx")) or "none"
        raise MissingFileError(
            f"{repository.name} lacks {name}. Set `variant` to NAME for a file "
            f"onnx/model_NAME.onnx, or download the model again. It has: {others}."
        )
    return name


class KokoroModel:
    """A KokoroModel is the loaded graph and its vocabulary, which all voices share."""

    def __init__(self, repository: Repository, variant: str | None) -> None:
        tokenizer = repository.read_json("tokenizer.json")
        graph = repository.path(graph_name(repository, variant))
        try:
            self._vocabulary: dict[str, int] = tokenizer["model"]["vocab"]
            self.session = open_session(str(graph))
        except Exception as error:
            raise InputError(
                f"Could not load {graph} ({summarize(error)}). Download or copy it again, with "
                "its tokenizer.json."
            ) from error

    def token_ids(self, phonemes: list[str]) -> list[int]:
        """Returns the ids of phonemes. As in its tokenizer, marks that it lacks are left out."""
        return [self._vocabulary[symbol] for symbol in phonemes if symbol in self._vocabulary]

    def speak(self, ids: list[int], styles: NDArray[np.float32], speed: float) -> Samples:
        """Returns the sound of one phrase."""
        inputs = {
            "input_ids": np.array([[_PAD, *ids, _PAD]], np.int64),
            "style": styles[None, min(len(ids), len(styles)) - 1],  # The row that its makers use.
            "speed": np.array([speed], np.float32),
        }
        is_long = len(ids) / speed > _SHORT_CALL_PHONEMES
        sound: Samples = run_session(self.session, inputs, is_long)[0].reshape(-1)
        if not np.isfinite(sound).all():
            raise OmniError("Kokoro made NaN or infinity. Try another `variant`, or none.")
        return np.clip(sound, -1, 1)


class KokoroNarrator(BaseNarrator):
    """A KokoroNarrator reads a text in one of Kokoro's voices. It draws no noise."""

    sample_rate = SAMPLE_RATE

    def __init__(
        self, model: KokoroModel, styles: NDArray[np.float32], language: VoiceLanguage
    ) -> None:
        self.language = language.code
        self._model = model
        self._styles = styles
        self._phonemes = language.phonemes

    def say(self, text: str, speed: float) -> Iterator[Samples]:
        # A call's memory grows with the length of its sound, so slow speech needs short phrases.
        for phrase in split_between_words(list(self._phonemes(text)), int(MAX_PHONEMES * speed)):
            yield _trimmed(self._model.speak(self._model.token_ids(phrase), self._styles, speed))


def _trimmed(sound: Samples) -> Samples:
    """Removes the long silence around a phrase, since the stage decides how long pauses are."""
    is_audible = np.abs(sound) > _SILENCE
    start = max(int(is_audible.argmax()) - _MARGIN, 0)
    end = len(sound) - int(is_audible[::-1].argmax()) + _MARGIN
    return sound[start:end]
