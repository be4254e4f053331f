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
    MemoryEstimate,
    Notice,
    Picture,
    Platform,
    Request,
    StageSetup,
    StageSpec,
    Tensors,
    Text,
)
from omni_core.checkpoints.pretrained import load_weights, read_config
from omni_core.checkpoints.text import TextModel
from omni_core.config.deploy.resolved import StageConfig
from omni_core.distributed.language_model import divide_language_model
from omni_core.families.qwen_omni import handoff
from omni_core.families.qwen_omni.memory import check_thinker_division, estimate_thinker
from omni_core.families.qwen_omni.options import ThinkerOptions
from omni_core.families.qwen_omni.parts import SpeechCheckpoint, check_transformers
from omni_core.families.qwen_omni.thinker_media import RequestMedia, audio_lengths, encode_media
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.routing import route
from omni_core.kernels.selection import Selector
from omni_core.mesh.world import Mesh
from omni_core.stages.sight.pictures import sources_of, with_prompt
from omni_core.stages.sight.processor import open_processor
from omni_core.stages.text.answers.tools import tool_offer_of
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Deliver, Prompt, Sampling, TokenDelivery
from omni_core.stages.text.options import messages_of
from omni_core.stages.text.ranks import turn_to_load
from omni_core.stages.text.stage import TextStage

_SPEECH_SYSTEM_PROMPT = "You are Qwen, a virtual human"
"""How Qwen2.5-Omni's system prompt for speech begins."""
_SYSTEM_PROMPT_TOKENS = 64
"""How many of a prompt's first tokens are searched for that text."""
_OTHER_SYSTEM_PROMPT = Notice(
    code="speech_system_prompt",
    message="Qwen2.5-Omni's speech may be poor without its makers' system prompt. Use --deploy "
    "qwen2.5-omni, which has it, and send no system message.",
)
_ENCODERS = ("visual", "audio_tower")
_THINKER_CLASSES = {
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniThinkerForConditionalGeneration",
}


class ThinkerStage(TextStage):
    """A ThinkerStage answers text, pictures and sounds, and gives a Talker its hidden states."""

    takes = (Text, Picture, Audio)
    options_model = ThinkerOptions
    builds_backbone = True
    _needs_system_prompt = False
    _stored_table: Tensor | None = None
    """The whole embedding table, mapped from its file, if the ranks have divided the model's."""

    def __init__(self, setup: StageSetup) -> None:
        self._cores = setup.cores
        self._encoder_lock = threading.Lock()
        super().__init__(setup)
        if isinstance(self.engine, EmbeddedEngine):
            self.components |= self._encoders

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        return estimate_thinker(spec, platform)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        super().check_model(spec)
        check_thinker_division(StageConfig.from_spec(spec))

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        if "modalities" in (config.values.get("default_sampling_params") or {}):
            raise InputError("`modalities` is a request's. Take it out of the stage's defaults.")
        TextStage.check_settings(spec)

    def check(self, request: Request) -> None:
        options = ThinkerOptions.parse_known(request.options)
        if "audio" in (options.modalities or ()) and tool_offer_of(options) is not None:
            raise InputError(
                "The Talker would speak the model's tool calls. Leave `tools` out, or set "
                '`modalities` to ["text"].'
            )
        super().check(request)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        if request.input is None:
            self._refuse_empty_transcript(request)
        options = ThinkerOptions.parse_known(request.options)
        tokens, media, inputs = self._read(request)
        prompt = Prompt(tokens=inputs["input_ids"][0].tolist())
        engine: Any = self.engine
        if not isinstance(engine, EmbeddedEngine):
            submit = partial(
                engine.submit, tokens, cache_salt=options.cache_salt, media=_for_vllm(media)
            )
            self._answer(request, list(prompt.tokens), submit, emit)
            return
        if (media.pictures or media.sounds) and not options.prompt_only:
            emit(Chunk())
            with self._encoder_lock, self._cores.turn(), torch.no_grad():
                prompt = encode_media(self._thinker, inputs)
        prompt = replace(prompt, cache_salt=options.cache_salt)
        relay = None
        if "audio" in (options.modalities or ()):
            opening = self._model.tokenizer.decode(tokens[:_SYSTEM_PROMPT_TOKENS])
            if self._needs_system_prompt and _SPEECH_SYSTEM_PROMPT not in opening:
                emit(_OTHER_SYSTEM_PROMPT)
            prompt = replace(prompt, wants_hidden=True)
            relay = _TalkerRelay(self._rows_on_host, prompt, inputs, emit)

        def start(sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
            return engine.start(prompt, sampling, deliver).abort

        self._answer(request, list(prompt.tokens), start, emit, relay)

    def _open(self, config: StageConfig) -> TextModel:
        check_transformers()
        if not find_spec("torchvision"):
            raise InputError("Qwen Omni needs torchvision. Install `omni-core[vision]`.")
        check_thinker_division(config)
        model = super()._open(config)
        self._processor = open_processor(config.model or "", model.folder, trust_remote_code=False)
        model.tokenizer.chat_template = self._processor.chat_template
        return model

    def _load(self, config: StageConfig, selector: Selector, ranks: Mesh) -> Backbone:
        import transformers

        folder = self._model.folder
        settings = config.settings
        model_config = read_config(config.model or "", folder, settings.trust_remote_code)
        thinker_class = getattr(transformers, _THINKER_CLASSES[model_config.model_type])
        dtype = getattr(torch, settings.dtype)
        speaks = model_config.enable_audio_output
        layer = handoff.hidden_layer(model_config) if speaks else None
        is_first_rank = ranks.control.rank == 0
        with turn_to_load(ranks, folder):
            self._thinker = thinker = load_weights(
                thinker_class, folder, model_config.thinker_config, settings, dtype, "sdpa"
            )
            backbone = Backbone(thinker.model.language_model, thinker.lm_head, layer)
            divide_language_model(backbone, ranks.tensor)
            if not is_first_rank:  # It is sent the encoders' outputs.
                for name in _ENCODERS:
                    delattr(thinker.model, name)
            thinker.to(selector.platform.device())
        self._encoders = {name: getattr(thinker.model, name) for name in _ENCODERS if is_first_rank}
        for encoder in self._encoders.values():
            route(encoder, settings)
        if speaks and is_first_rank and ranks.tensor.size > 1:
            self._stored_table = SpeechCheckpoint(config.model or "", settings).embedding_table()
        self._upload = selector.platform.upload
        self._needs_system_prompt = model_config.model_type == "qwen2_5_omni"
        return backbone

    def _rows_on_host(self, ids: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        """Returns some tokens' embeddings and hidden states, after one wait for the device."""
        if self._stored_table is not None:  # Only the engine's thread may ask the other ranks.
            return self._stored_table[ids].to(hidden.dtype), hidden.cpu()
        embeddings = self._thinker.get_input_embeddings()(self._upload(ids))
        return torch.stack([embeddings, hidden]).cpu().unbind()

    def _encode(self, request: Request) -> list[int]:
        _, _, inputs = self._read(request)
        tokens: list[int] = inputs["input_ids"][0].tolist()
        return tokens

    def _read(self, request: Request) -> tuple[list[int], RequestMedia, Mapping[str, Any]]:
        """Returns the prompt's tokens, its pictures and sounds, and the processor's output.

        Among those tokens, each picture or sound is still a single placeholder.
        """
        options = self._options(request)
        media = RequestMedia(self._processor, self._max_model_len)
        messages = messages_of(options, media.part)
        last_turn = with_prompt([media.input(each) for each in sources_of(request)], request.prompt)
        tokens = self._tokenize_chat(options, messages, last_turn)
        return tokens, media, media.processed(tokens)


def _for_vllm(media: RequestMedia) -> dict[str, Any]:
    """Returns the pictures and sounds in the form of vLLM's `multi_modal_data`."""
    by_modality = {
        "image": media.pictures,
        "audio": [(sound, media.rate) for sound in media.sounds],
    }
    return {modality: items for modality, items in by_modality.items() if items}


class _TalkerRelay:
    """Emits the Thinker's tokens and hidden states as chunks for the Talker.

    Rows that have queued up go as one chunk, so that the text need not wait for the speech.
    The rows of a stop string are never sent.
    """

    def __init__(
        self,
        rows_on_host: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
        prompt: Prompt,
        inputs: Mapping[str, Any],
        emit: Callable[[Chunk], None],
    ) -> None:
        self._rows_on_host = rows_on_host
        self._prompt = prompt
        self._inputs = inputs
        self._emit = emit
        self._tokens: list[int] = []
        self._hidden: list[Tensor] = []
        self._sent_count = 0
        self._certain_count = 0
        """How many tokens are known not to be part of a stop string."""

    def __call__(
        self, delivery: TokenDelivery, detokenizer: Detokenizer, more_are_waiting: bool
    ) -> None:
        assert delivery.hidden is not None
        if self._tokens:
            self._hidden.append(delivery.hidden)
        else:
            self._send_prompt(delivery.hidden)
        self._tokens += delivery.ids
        if not detokenizer.stopped and (delivery.finish_reason or not detokenizer.holds_back):
            self._certain_count = len(self._tokens)
        unsent = slice(self._sent_count, min(self._certain_count, len(self._hidden)))
        if unsent.stop > unsent.start and not more_are_waiting:
            self._sent_count = unsent.stop
            self._send(self._rows(self._tokens[unsent], torch.cat(self._hidden[unsent])))

    def _send_prompt(self, hidden: Tensor) -> None:
        prompt = self._prompt
        rows = self._rows(list(prompt.tokens), hidden)
        if prompt.embeddings is not None:
            rows[handoff.EMBEDDINGS][prompt.rows] = prompt.embeddings.cpu()
        media_sizes = {
            handoff.GRIDS: self._inputs.get(handoff.GRIDS),
            handoff.AUDIO_LENGTHS: audio_lengths(self._inputs),
        }
        self._send(rows | {name: size for name, size in media_sizes.items() if size is not None})

    def _rows(self, tokens: list[int], hidden: Tensor) -> dict[str, Any]:
        ids = torch.tensor(tokens)
        embeddings, hidden = self._rows_on_host(ids, hidden)
        return {handoff.IDS: ids, handoff.EMBEDDINGS: embeddings, handoff.HIDDEN: hidden}

    def _send(self, tensors: Mapping[str, Tensor]) -> None:
        self._emit(Tensors(sample=0, tensors=tensors))
