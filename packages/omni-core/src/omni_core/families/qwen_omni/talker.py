"""The Talker stage: the Thinker's states in, codec frames out, both as they are made.

Each `Tensors` chunk has `codes`, [frames, codes]. The first also has the speaker's timbre, if the
vocoder needs it.
"""

import queue
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from omni_core.api import (
    Chunk,
    InputError,
    MemoryEstimate,
    Notice,
    Platform,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Tensors,
)
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni.code_predictor import CodePredictor
from omni_core.families.qwen_omni.frames import FrameBatcher, TalkerOutput, Utterance
from omni_core.families.qwen_omni.handoff import HIDDEN
from omni_core.families.qwen_omni.memory import estimate_talker
from omni_core.families.qwen_omni.options import TalkerOptions
from omni_core.families.qwen_omni.parts import SpeechCheckpoint
from omni_core.families.qwen_omni.scripts import Qwen3Script, Qwen25Script, Rows
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.kernels.selection import selector_of
from omni_core.options.text import MAX_COUNT, TextOptions
from omni_core.plugin.errors import unknown
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Prompt, Sampling
from omni_core.stages.text.options import sampling_of
from omni_core.stages.text.sampler import Sampler
from omni_core.stages.text.stage import TextStage

CODES = "codes"
_POLL_SECONDS = 0.05
_SAMPLING_KEYS = {
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("max_tokens", "min_tokens", "stop_token_ids", "detokenize"),
}
_DEFAULT_KEYS = {*_SAMPLING_KEYS, "seed", "voice"}
"""What a talker's `default_sampling_params` may have."""
_NO_THINKER = "A talker reads a Qwen Omni Thinker. Give it that `text` stage as its one input."
_TRUNCATED = Notice(
    code="speech_truncated",
    sample=0,
    message="The speech was cut short at the talker's limit. Ask for a shorter answer, or raise "
    "the talker stage's `max_tokens` and `max_model_len`.",
)


class _EmbeddingBackbone(Backbone):
    """A backbone whose every input is given as an embedding.

    Qwen2.5-Omni's own embedding table has another width. So the head stands in for it, where the
    engine checks itself at start-up.
    """

    def get_input_embeddings(self) -> Any:
        return partial(embedding, weight=self.lm_head.get_parameter("weight"))


class TalkerStage(Stage):
    """A TalkerStage turns a Thinker's tokens and hidden states into the codec frames of speech."""

    takes = (Tensors,)
    makes = Tensors
    streams_input = True
    options_model = TalkerOptions
    reads_own_defaults = True  # A request's sampling options are for the text.

    @torch.no_grad()
    def __init__(self, setup: StageSetup) -> None:
        self.check_settings(setup)
        config = StageConfig.from_spec(setup)
        selector = selector_of(setup)
        self._cores = setup.cores
        self._upload = selector.platform.upload
        defaults = config.values.get("default_sampling_params") or {}
        parts = SpeechCheckpoint(config.model or "", config.settings)
        talker = parts.load("talker", selector.platform.device())
        self.components: dict[str, Any] = {}
        script: Qwen3Script | Qwen25Script
        if parts.is_qwen3:
            predictor = CodePredictor(talker, config, selector)
            script = Qwen3Script(parts, talker, predictor)
            self.components["code_predictor"] = predictor.decoder.model
        else:
            script = Qwen25Script(parts, talker)
        self._script = script
        model_voice = script.voice if script.voice in script.voices else next(iter(script.voices))
        configured_voice = defaults.get("voice") or config.values.get("voice")
        self._default_voice = self._find_voice(configured_voice or model_voice)
        self._vocabulary = talker.codec_head.out_features
        self._defaults = {**script.sampling, **defaults}
        self._sampling = self._sampling_with({})
        hidden_layer = -1 if parts.is_qwen3 else None
        backbone = _EmbeddingBackbone(talker.model, talker.codec_head, hidden_layer)
        self._batcher = FrameBatcher(script)
        self.engine = EmbeddedEngine(
            config, backbone, selector, setup.cores, after_step=self._batcher.finish_step
        )
        self.components["talker"] = backbone
        effective = self.engine.effective()
        self.concurrency = effective["max_num_seqs"]
        self._max_model_len = effective["max_model_len"]

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        return estimate_talker(spec, platform)

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        if len(config.inputs) != 1:
            raise InputError(_NO_THINKER)
        for name in config.values.get("default_sampling_params") or {}:
            if name not in _DEFAULT_KEYS:
                raise unknown("key in a talker's `default_sampling_params`:", name, _DEFAULT_KEYS)
        TextStage.check_settings(spec)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        SpeechCheckpoint(config.model or "", config.settings, weights=False)

    def failure(self) -> str | None:
        return None if self.engine.alive else "its engine has died"

    def effective(self) -> Mapping[str, Any]:
        voices = {"voice": self._default_voice, "voices": sorted(self._script.voices)}
        return {**self.engine.effective(), **voices}

    def check(self, request: Request) -> None:
        self._voice_for(request)
        self._requested_sampling(request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        script = self._script
        voice = self._voice_for(request)
        chunks = (chunk.tensors for chunk in request.upstream or () if isinstance(chunk, Tensors))
        thinker_prompt = next(chunks, {})
        if HIDDEN not in thinker_prompt:
            raise InputError(_NO_THINKER)
        text_rows = self._text_rows(thinker_prompt, chunks)
        first_row = next(text_rows, None)
        if first_row is None:
            return
        with self._cores.turn():
            prompt = script.prompt(thinker_prompt, first_row, voice)
        timbre = script.timbre(voice)
        text_rows = chain(text_rows, [script.end], repeat(script.pad))
        utterance = Utterance(Sampler(self._sampling_for(prompt, request)))
        deliver = partial(self._batcher.deliver, utterance)
        running = self.engine.start(prompt, utterance.sampler.sampling, deliver, utterance.sampler)
        utterance.feed = running.feed
        unsent: list[list[int]] = []
        try:
            for text_row in text_rows:
                # The row is given while its frame is being made, so that the engine can go on.
                utterance.add_input(text_row)
                codes, finish_reason = _next_output(utterance, emit)
                if codes is not None:
                    unsent.append(codes)
                if unsent and (finish_reason or len(unsent) == script.block):
                    emit(Tensors(sample=0, tensors={CODES: torch.tensor(unsent), **timbre}))
                    unsent = []
                    timbre = {}  # Only the first chunk has it.
                else:
                    emit(Chunk())
                if finish_reason:
                    break
        finally:
            running.abort()
        if finish_reason == "length":
            emit(_TRUNCATED)

    def close(self) -> None:
        self.engine.close()

    def _text_rows(self, thinker_prompt: Rows, chunks: Iterator[Rows]) -> Iterator[Tensor]:
        """Yields the Talker's input for each of the Thinker's tokens.

        Each row is projected alone: how many share a chunk depends on timing, and would change the
        rounding.
        """
        with self._cores.turn():
            rows = self._script.answer_rows_in_prompt(thinker_prompt)
        yield from rows
        for chunk in chunks:
            projected = []
            with self._cores.turn():
                inputs = {name: self._upload(chunk[name]) for name in self._script.text_inputs}
                for index in range(len(chunk[HIDDEN])):
                    row = {name: tensor[index : index + 1] for name, tensor in inputs.items()}
                    projected.append(self._script.text(row)[0])
            yield from projected

    def _sampling_with(self, overrides: Mapping[str, Any]) -> Sampling:
        script = self._script
        sampling = sampling_of(
            TextOptions.parse_known({**self._defaults, **overrides}),
            seed=0,
            room=MAX_COUNT,
            end_tokens=script.ends,
            vocabulary=self._vocabulary,
        )
        soundless = set(range(script.codes, self._vocabulary)) - script.ends
        return replace(sampling, suppressed=tuple(soundless))

    def _requested_sampling(self, request: Request) -> Sampling:
        overrides = TalkerOptions.parse_known(request.options).sampling_params or {}
        for name in overrides.keys() - _SAMPLING_KEYS:
            raise unknown("key in `sampling_params`:", name, _SAMPLING_KEYS)
        return self._sampling_with(overrides) if overrides else self._sampling

    def _sampling_for(self, prompt: Prompt, request: Request) -> Sampling:
        room = self._max_model_len - len(prompt.tokens)
        if room < 1:
            raise InputError(
                f"The talker's prompt has {len(prompt.tokens)} tokens, and it must leave room for "
                f"speech within {self._max_model_len} (its `max_model_len`). Shorten it."
            )
        sampling = self._requested_sampling(request)
        return replace(sampling, seed=request.seed, max_tokens=min(sampling.max_tokens, room))

    def _voice_for(self, request: Request) -> str:
        name = TalkerOptions.parse_known(request.options).voice
        return self._default_voice if name is None else self._find_voice(name)

    def _find_voice(self, name: object) -> str:
        """Returns the model's spelling of a voice whose name is given in any case."""
        voices = {voice.lower(): voice for voice in self._script.voices}
        if not isinstance(name, str) or name.lower() not in voices:
            raise unknown("voice", name, voices.values())
        return voices[name.lower()]


def _next_output(utterance: Utterance, emit: Callable[[Chunk], None]) -> TalkerOutput:
    """Waits for the engine's next step, and meanwhile lets the request be cancelled."""
    while True:
        try:
            output = utterance.outputs.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            emit(Chunk())
            continue
        if isinstance(output, BaseException):
            raise output
        return output
