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
    Notice,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Tensors,
)
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni.code_predictor import CodePredictor
from omni_core.families.qwen_omni.handoff import HIDDEN
from omni_core.families.qwen_omni.parts import Parts
from omni_core.families.qwen_omni.scripts import Qwen3Script, Qwen25Script, Rows
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.kernels.selection import selector_of
from omni_core.plugin.errors import unknown
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Prompt, Sampling, Tokens
from omni_core.stages.text.options import sampling_of
from omni_core.stages.text.sampler import Sampler
from omni_core.stages.text.stage import TextStage

CODES = "codes"
_POLL_SECONDS = 0.05
_DEFAULTS = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_tokens"}
_DEFAULTS |= {"min_tokens", "stop_token_ids", "seed", "voice", "detokenize"}
_NO_THINKER = "A talker reads a Qwen Omni Thinker. Give it that `text` stage as its one input."
_TRUNCATED = Notice(
    code="speech_truncated",
    sample=0,
    message="The speech was cut short at the talker's limit. Ask for a shorter answer, or raise "
    "the talker stage's `max_tokens` and `max_model_len`.",
)


class _Fed(Backbone):
    """Every input is given as an embedding, and Qwen2.5-Omni's own table has another width. So the
    head stands in for it, where the engine checks itself at start-up."""

    def get_input_embeddings(self) -> Any:
        return partial(embedding, weight=self.lm_head.get_parameter("weight"))


class TalkerStage(Stage):
    takes, streams_input, options = (Tensors,), True, ("voice",)
    makes = Tensors
    reads_own_defaults = True  # A request's sampling options are for the text.

    @torch.no_grad()
    def __init__(self, setup: StageSetup) -> None:
        config, selector, cores = StageConfig.from_spec(setup), selector_of(setup), setup.cores
        self.check_settings(setup)
        stated = config.values.get("default_sampling_params") or {}
        parts, self._cores = Parts(config.model or "", config.settings), cores
        talker = parts.load("talker", selector.platform.device())
        self.components: dict[str, Any] = {}
        script: Qwen3Script | Qwen25Script
        if parts.is_qwen3:
            predictor = CodePredictor(talker.code_predictor, config, selector, cores)
            script = Qwen3Script(parts, talker, predictor)
            self.components["code_predictor"] = predictor.decoder.model
        else:
            script = Qwen25Script(parts, talker)
        self._script = script
        usual = script.voice if script.voice in script.voices else next(iter(script.voices))
        self._default = self._voice(stated.get("voice") or config.values.get("voice") or usual)
        vocabulary = talker.codec_head.out_features
        sampling = sampling_of({**script.sampling, **stated}, 0, 2**31, script.ends, vocabulary)
        soundless = set(range(script.codes, vocabulary)) - script.ends
        self._sampling = replace(sampling, suppressed=tuple(soundless))
        backbone = _Fed(talker.model, talker.codec_head, -1 if parts.is_qwen3 else None)
        self.engine = EmbeddedEngine(config, backbone, selector, cores)
        self.components["talker"] = backbone
        effective = self.engine.effective()
        self.concurrency, self._longest = effective["max_num_seqs"], effective["max_model_len"]

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        """Refuses what can be seen to be wrong without the weights."""
        config = StageConfig.from_spec(spec)
        if len(config.inputs) != 1:
            raise InputError(_NO_THINKER)
        stated = config.values.get("default_sampling_params") or {}
        for name in stated.keys() - _DEFAULTS:
            raise unknown("key in a talker's `default_sampling_params`:", name, _DEFAULTS)
        TextStage.check_settings(spec)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        Parts(config.model or "", config.settings, weights=False)

    def failure(self) -> str | None:
        return None if self.engine.alive else "its engine has died"

    def effective(self) -> Mapping[str, Any]:
        voices = {"voice": self._default, "voices": sorted(self._script.voices)}
        return {**self.engine.effective(), **voices}

    def check(self, request: Request) -> None:
        self._voice(request.options.get("voice", self._default))

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        script, voice = self._script, self._voice(request.options.get("voice", self._default))
        chunks = (chunk.tensors for chunk in request.upstream or () if isinstance(chunk, Tensors))
        if HIDDEN not in (heard := next(chunks, {})):
            raise InputError(_NO_THINKER)
        text = self._text(heard, chunks)
        if (first := next(text, None)) is None:
            return
        with self._cores.turn():
            prompt = script.prompt(heard, first, voice)
        timbre, text = script.timbre(voice), chain(text, [script.end], repeat(script.pad))
        sampler = Sampler(self._sampling_for(prompt, request.seed))
        arrivals: queue.SimpleQueue[Tokens | BaseException] = queue.SimpleQueue()
        running = self.engine.start(prompt, sampler.sampling, arrivals.put, sampler)
        unsent: list[list[int]] = []
        try:
            while True:
                reason = (delivery := _awaited(arrivals, emit)).finish_reason
                if not reason or (reason == "length" and script.speaks_last_code):
                    codes, frame = script.frame(delivery, sampler)
                    unsent.append(codes)
                if unsent and (reason or len(unsent) == script.block):
                    emit(Tensors(sample=0, tensors={CODES: torch.tensor(unsent), **timbre}))
                    unsent, timbre = [], {}
                else:
                    emit(Chunk())
                if reason:
                    break
                running.feed(frame + next(text))
        finally:
            running.abort()
        if reason == "length":
            emit(_TRUNCATED)

    def close(self) -> None:
        self.engine.close()

    def _text(self, heard: Rows, chunks: Iterator[Rows]) -> Iterator[Tensor]:
        """Waits for the Thinker only when the next frame needs its next token. Each row is
        projected alone: how many share a chunk depends on timing, and would change the rounding."""
        with self._cores.turn():
            rows = self._script.begun(heard)
        yield from rows
        for chunk in chunks:
            with self._cores.turn():
                apart = [
                    self._script.text({name: x[row : row + 1] for name, x in chunk.items()})[0]
                    for row in range(len(chunk[HIDDEN]))
                ]
            yield from apart

    def _sampling_for(self, prompt: Prompt, seed: int) -> Sampling:
        if (room := self._longest - len(prompt.tokens)) < 1:
            raise InputError(
                f"The talker's prompt has {len(prompt.tokens)} tokens, and it must leave room for "
                f"speech within {self._longest} (its `max_model_len`). Shorten it."
            )
        return replace(self._sampling, seed=seed, max_tokens=min(self._sampling.max_tokens, room))

    def _voice(self, name: object) -> str:
        names = {own.lower(): own for own in self._script.voices}
        if not isinstance(name, str) or name.lower() not in names:
            raise unknown("voice", name, names.values())
        return names[name.lower()]


def _awaited(
    arrivals: queue.SimpleQueue[Tokens | BaseException], emit: Callable[[Chunk], None]
) -> Tokens:
    while True:
        try:
            delivery = arrivals.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            emit(Chunk())
            continue
        if isinstance(delivery, BaseException):
            raise delivery
        return delivery
