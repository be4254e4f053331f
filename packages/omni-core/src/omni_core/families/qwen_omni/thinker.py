"""The Thinker: a text stage that also reads pictures and sounds, and can feed a Talker."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from omni_core.api import (
    Audio,
    Chunk,
    InputError,
    Notice,
    Picture,
    Request,
    StageSetup,
    StageSpec,
    Tensors,
    Text,
)
from omni_core.checkpoints.pretrained import load_weights
from omni_core.checkpoints.text import TextModel
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.qwen_omni import handoff
from omni_core.families.qwen_omni.parts import check_transformers
from omni_core.families.qwen_omni.thinker_media import Media, audio_lengths, embedded
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.routing import route
from omni_core.kernels.selection import Selector
from omni_core.plugin.errors import summarize
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Prompt, Tokens
from omni_core.stages.text.options import OPTIONS, cache_salt_of, messages_of
from omni_core.stages.text.stage import TextStage

_SPEAKER = "You are Qwen, a virtual human"  # How Qwen2.5-Omni's system prompt for speech begins.
_OTHER_SYSTEM_PROMPT = Notice(
    code="speech_system_prompt",
    message="Qwen2.5-Omni's speech may be poor without its makers' system prompt. Use --deploy "
    "qwen2.5-omni, which has it, and send no system message.",
)
_CLASSES = {
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniThinkerForConditionalGeneration",
}


class ThinkerStage(TextStage):
    takes = (Text, Picture, Audio)
    options = OPTIONS | {"modalities"}
    _needs_system_prompt = False

    def __init__(self, setup: StageSetup) -> None:
        self._cores, self._encoding = setup.cores, threading.Lock()
        super().__init__(setup)
        if isinstance(self.engine, EmbeddedEngine):
            self.components |= self._encoders

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        if "modalities" in (config.values.get("default_sampling_params") or {}):
            raise InputError("`modalities` is a request's. Take it out of the stage's defaults.")
        TextStage.check_settings(spec)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        if request.input is None:
            self._check_heard(request)
        tokens, media, inputs = self._read(request)
        engine: Any = self.engine
        prompt, salt = (
            Prompt(tokens=inputs["input_ids"][0].tolist()),
            cache_salt_of(request.options),
        )
        if not isinstance(engine, EmbeddedEngine):
            given = {"image": media.pictures, "audio": [(own, media.rate) for own in media.sounds]}
            given = {kind: items for kind, items in given.items() if items}
            submit = partial(engine.submit, tokens, cache_salt=salt, media=given)
            return self._answer(request, list(prompt.tokens), submit, emit)
        if media.pictures or media.sounds:
            emit(Chunk())
            with self._encoding, self._cores.turn(), torch.no_grad():
                prompt = embedded(self._thinker, inputs)
        prompt, relay = replace(prompt, cache_salt=salt), None
        if "audio" in request.options.get("modalities", ()):  # type: ignore[operator]
            opening = self._model.tokenizer.decode(tokens[:64])
            if self._needs_system_prompt and _SPEAKER not in opening:
                emit(_OTHER_SYSTEM_PROMPT)
            prompt = replace(prompt, wants_hidden=True)
            relay = _Relay(self._thinker.get_input_embeddings(), prompt, inputs, emit)
        return self._answer(
            request, list(prompt.tokens), lambda *own: engine.start(prompt, *own).abort, emit, relay
        )

    def _open(self, config: StageConfig) -> TextModel:
        from transformers import AutoProcessor

        check_transformers()
        if not find_spec("torchvision"):
            raise InputError("Qwen Omni needs torchvision. Install `omni-core[vision]`.")
        model, name = super()._open(config), config.model or ""
        processors: Any = AutoProcessor
        try:
            self._processor = processors.from_pretrained(
                model.tokenizer.name_or_path, trust_remote_code=False
            )
        except Exception as error:
            raise InputError(
                f"Could not open the processor of {name!r} ({summarize(error)}). Check its files."
            ) from error
        model.tokenizer.chat_template = self._processor.chat_template
        return model

    def _load(self, config: StageConfig, selector: Selector) -> Backbone:
        import transformers

        folder, settings = self._model.folder, config.settings
        whole = transformers.AutoConfig.from_pretrained(folder)
        kind, dtype = getattr(transformers, _CLASSES[whole.model_type]), settings.dtype
        self._thinker = thinker = load_weights(
            kind, folder, whole.thinker_config, settings, getattr(torch, dtype), "sdpa"
        ).to(selector.platform.device())
        self._encoders = {name: getattr(thinker.model, name) for name in ("visual", "audio_tower")}
        for encoder in self._encoders.values():
            route(encoder, settings)
        self._needs_system_prompt = whole.model_type == "qwen2_5_omni"
        layer = handoff.hidden_layer(whole) if whole.enable_audio_output else None
        return Backbone(thinker.model.language_model, thinker.lm_head, layer)

    def _encode(self, request: Request) -> list[int]:
        ids: list[int] = self._read(request)[2]["input_ids"][0].tolist()
        return ids

    def _read(self, request: Request) -> tuple[list[int], Media, Mapping[str, Any]]:
        """The prompt with a placeholder for each picture or sound, those, and the model's input."""
        media, given = Media(self._processor, self._longest), request.input
        messages = messages_of(request.options, media.part)
        sources = given if isinstance(given, list) else [] if given is None else [given]
        parts = [media.input(source) for source in sources]
        said = parts + [{"type": "text", "text": request.prompt}] * bool(request.prompt)
        tokens = self._tokens(request, messages, said if parts else request.prompt)
        return tokens, media, media.processed(tokens)


class _Relay:
    """Makes the Talker's chunks. Rows that come while it is behind go together, so that the text
    need not wait for the speech. A stop string's rows never go."""

    def __init__(
        self, embed: Any, prompt: Prompt, inputs: Mapping[str, Any], emit: Callable[[Chunk], None]
    ) -> None:
        self._embed, self._prompt, self._inputs, self._emit = embed, prompt, inputs, emit
        self._tokens, self._hidden = list[int](), list[Tensor]()
        self._sent = self._certain = 0

    def __call__(self, delivery: Tokens, writer: Detokenizer, is_behind: bool) -> None:
        assert delivery.hidden is not None
        if self._tokens:
            self._hidden.append(delivery.hidden)
        else:
            self._send_prompt(delivery.hidden)
        self._tokens += delivery.ids
        if not writer.stopped and (delivery.finish_reason or not writer.holds_back):
            self._certain = len(self._tokens)
        new = slice(self._sent, min(self._certain, len(self._hidden)))
        if new.stop > new.start and not is_behind:
            self._sent = new.stop
            self._send(self._rows(self._tokens[new], torch.cat(self._hidden[new])))

    def _send_prompt(self, hidden: Tensor) -> None:
        prompt, inputs = self._prompt, self._inputs
        rows = self._rows(list(prompt.tokens), hidden)
        if prompt.embeddings is not None:
            rows[handoff.EMBEDDINGS][prompt.rows] = prompt.embeddings
        sizes = {handoff.GRIDS: inputs.get(handoff.GRIDS)}
        sizes[handoff.AUDIO_LENGTHS] = audio_lengths(inputs)
        self._send(rows | {name: own for name, own in sizes.items() if own is not None})

    def _rows(self, tokens: list[int], hidden: Tensor) -> dict[str, Any]:
        ids = torch.tensor(tokens, device=hidden.device)
        return {handoff.IDS: ids, handoff.EMBEDDINGS: self._embed(ids), handoff.HIDDEN: hidden}

    def _send(self, tensors: Mapping[str, Tensor]) -> None:
        self._emit(Tensors(sample=0, tensors={name: x.cpu() for name, x in tensors.items()}))
