"""The text stage: a chat template in, text out as it is made, on either engine."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omni_core.api import (
    Chunk,
    Cores,
    InputError,
    MemoryEstimate,
    Platform,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.checkpoints.text import TextModel
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.kernels.selection import Selector, selector_of
from omni_core.mesh.world import Mesh
from omni_core.options.checks import clean_options
from omni_core.options.text import TextOptions
from omni_core.stages.text.answers.formats import ENDING_OPTIONS, AnswerFormats
from omni_core.stages.text.content_parts import accept_plain_content
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.engine import Deliver, Engine, Sampling
from omni_core.stages.text.engines import start_engine
from omni_core.stages.text.generation_config import GenerationDefaults, check_override_names
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.loading import check_for_engine, open_for_engine
from omni_core.stages.text.loras import TextLoras
from omni_core.stages.text.memory import estimate_text_model
from omni_core.stages.text.options import messages_of, sampling_of
from omni_core.stages.text.output import OnTokens, OutputThread, SampleDecoder, TextAnswer
from omni_core.stages.text.prompts import PromptReader
from omni_core.stages.text.template import check_room
from omni_core.stages.text.template_files import read_templates

log = logging.getLogger("omni_core")

_PLACEHOLDER_PROMPT = "a"
"""Stands for a prompt that is not known yet, so that the rest of a request can be checked."""


class TextStage(Stage):
    """A TextStage runs a causal language model, on the embedded engine or on vLLM."""

    takes: tuple[type[Chunk], ...] = (Text,)
    makes = Text
    options_model: type[TextOptions] = TextOptions
    builds_backbone = False
    """Whether `_load` builds the decoder itself, from a model that is no plain language model."""
    reads_processor_kwargs = False

    def __init__(self, setup: StageSetup) -> None:
        self.check_settings(setup)
        config = StageConfig.from_spec(setup)
        selector = selector_of(setup)
        self._warn_of_processor_kwargs(config)
        templates = read_templates(config)
        self._model = model = self._open(config)
        for name, template in templates.items():
            setattr(model.tokenizer, name, template)
        accept_plain_content(model.tokenizer)
        engine_name = config.values.get("engine") or "embedded"
        self._defaults = GenerationDefaults(model.generation_config, _generation_overrides(config))
        self._defaults.check(config.model or "", engine_name, model.vocab_size)
        self._system_prompt = config.values.get("system_prompt")
        self._prompts = PromptReader(model, self._system_prompt)
        self._grammars = GrammarCompiler(model.tokenizer, model.vocab_size, model.eos_token_ids)
        self._formats = AnswerFormats(model, self._prompts.template, self._grammars)
        self.engine = self._start_engine(config, selector, setup.cores, self._grammars)
        self.components: dict[str, Any] = dict(self.engine.components)
        self._loras = self._open_loras(config)
        effective = self.engine.effective()
        self._max_model_len = effective["max_model_len"]
        # A pipeline sends each sample as a request, so one client can fill the engine. Admitting
        # twice as many lets the engine see other clients' requests, and give them a turn.
        self.concurrency = 2 * effective["max_num_seqs"]
        self._output_thread = OutputThread()
        try:
            options = _default_options(config)
            self.check(Request(seed=0, prompt=_PLACEHOLDER_PROMPT, options=options))
        except InputError as error:
            self.close()
            raise _bad_defaults(config, error) from None

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        check_override_names(_generation_overrides(config))
        try:
            options = TextOptions.parse_known(_default_options(config))
            messages_of(options, read_part=lambda part: part)
        except InputError as error:
            raise _bad_defaults(config, error) from None

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        return estimate_text_model(StageConfig.from_spec(spec), platform)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        read_templates(config)
        check_for_engine(config, builds_backbone=cls.builds_backbone)

    def _warn_of_processor_kwargs(self, config: StageConfig) -> None:
        """It is one of vLLM's arguments, which a file may carry whichever engine runs it."""
        is_read = self.reads_processor_kwargs or config.values.get("engine") == "vllm"
        if config.values.get("mm_processor_kwargs") and not is_read:
            log.warning("Stage %d: its engine has no use for mm_processor_kwargs.", config.stage_id)

    def failure(self) -> str | None:
        if self.engine.alive:
            return None
        return self.engine.cause_of_death or "its engine has died"

    def explain(self) -> Sequence[str]:
        return self.engine.explain()

    def effective(self) -> Mapping[str, Any]:
        own = {"system_prompt": self._system_prompt, "reads_tools": self._formats.reads_tools}
        return {**self.engine.effective(), **own}

    def check(self, request: Request) -> None:
        if request.upstream is not None:
            request = replace(request, prompt=_PLACEHOLDER_PROMPT)
        prompt = self._encode(request)
        if not self._options(request).prompt_only:
            self._prepare(request, prompt)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self._refuse_empty_transcript(request)
        prompt = self._encode(request)
        cache_salt = self._options(request).cache_salt
        submit = partial(self.engine.submit, prompt, cache_salt=cache_salt)
        self._answer(request, prompt, submit, emit)

    def sleep(self) -> Callable[[], None] | None:
        return self.engine.sleep(self)

    def close(self) -> None:
        self.engine.close()
        self._output_thread.close()

    def _options(self, request: Request) -> TextOptions:
        """Returns the options that the request itself gives, without the model's defaults."""
        return self.options_model.parse_known(request.options)

    def _refuse_empty_transcript(self, request: Request) -> None:
        if request.upstream is not None and not (request.prompt or "").strip():
            raise InputError("No words were heard, so there is nothing to answer. Check the input.")

    def _open(self, config: StageConfig) -> TextModel:
        return open_for_engine(config, builds_backbone=self.builds_backbone)

    def _start_engine(
        self, config: StageConfig, selector: Selector, cores: Cores, grammars: GrammarCompiler
    ) -> Engine:
        load = partial(self._load, config, selector)
        return start_engine(config, self._model, selector, cores, grammars, load)

    def _open_loras(self, config: StageConfig) -> TextLoras:
        return TextLoras(config, self._model, self.engine)

    def _load(self, config: StageConfig, selector: Selector, ranks: Mesh) -> Path | Backbone:
        """Returns what the embedded engine runs: a model's folder, or a model that is loaded."""
        return self._model.folder

    def _answer(
        self,
        request: Request,
        prompt: list[int],
        submit: Callable[[Sampling, Deliver], Callable[[], None]],
        emit: Callable[[Chunk], None],
        on_tokens: OnTokens | None = None,
    ) -> None:
        """Submits each sample to the engine, and emits their text until all have finished.

        `submit` returns a function that aborts the sample.
        """
        if request.options.get("prompt_only"):
            self._echo(request, prompt, emit)
            return
        sampling, new_decoder = self._prepare(request, prompt)

        def submit_sample(sample: int, deliver: Deliver) -> Callable[[], None]:
            return submit(replace(sampling, seed=request.seed + sample), deliver)

        decoders = [new_decoder() for _ in range(request.n)]
        answer = TextAnswer(decoders, len(prompt), emit, on_tokens)
        answer.run(submit_sample, self._output_thread)

    def _echo(self, request: Request, prompt: list[int], emit: Callable[[Chunk], None]) -> None:
        text = self._model.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        whole = partial(Text, text=text, tokens=tuple(prompt), prompt_tokens=len(prompt))
        for sample in range(request.n):
            emit(whole(sample=sample, finish_reason="stop"))

    def _prepare(
        self, request: Request, prompt: list[int]
    ) -> tuple[Sampling, Callable[[], SampleDecoder]]:
        """Returns a request's sampling parameters, and a factory of its samples' decoders."""
        model = self._model
        check_room(len(prompt), self._max_model_len)
        grammar, new_reader = self._formats.structure_of(self._options(request), prompt)
        model_defaults = self._defaults.options(len(prompt))
        if grammar:
            model_defaults = {
                name: value for name, value in model_defaults.items() if name not in ENDING_OPTIONS
            }
        options = self.options_model.parse_known({**model_defaults, **request.options})
        sampling = sampling_of(
            options,
            seed=request.seed,
            room=self._max_model_len - len(prompt),
            end_tokens=model.eos_token_ids,
            vocabulary=model.vocab_size,
        )
        sampling = replace(
            sampling,
            suppressed=self._prompts.reasoning.effort(options.reasoning_effort).suppressed,
            grammar=grammar,
            lora=self._loras.adapter_for(options.lora),
            generation_config=self._defaults.active,
        )
        skipped = self._prompts.template.controls if options.skip_special_tokens else {}
        if new_reader:
            markup = self._formats.markup_tokens
            skipped = {name: token for name, token in skipped.items() if token not in markup}
        decode = partial(_decode, model.tokenizer, frozenset(skipped.values()))
        is_new_turn = model.tokenizer.chat_template and not (
            options.is_raw or options.continue_final_message
        )

        def new_decoder() -> SampleDecoder:
            detokenizer = Detokenizer(
                decode,
                options.stop_strings,
                before=() if is_new_turn else prompt,
                min_tokens=sampling.min_tokens,
                keeps_stop=options.include_stop_str_in_output,
                skipped=skipped,
            )
            reader = new_reader() if new_reader else None
            token_bytes = self._grammars.token_bytes if options.logprobs else None
            return SampleDecoder(detokenizer, reader, token_bytes)

        return sampling, new_decoder

    def _encode(self, request: Request) -> list[int]:
        """Returns the tokens of a request's whole prompt."""
        if request.input is not None:
            raise InputError("This model reads only text. Leave the input out, and give a prompt.")
        options = self._options(request)
        return self._tokenize_chat(options, messages_of(options), request.prompt)

    def _tokenize_chat(
        self, options: TextOptions, messages: list[dict[str, Any]], last_turn: Any
    ) -> list[int]:
        """`last_turn` is the content of the user's last turn, if that is not among the messages."""
        return self._prompts.tokens(options, messages, last_turn, self._max_model_len)


def _decode(tokenizer: Any, skipped: frozenset[int], tokens: list[int]) -> str:
    shown = [token for token in tokens if token not in skipped]
    text: str = tokenizer.decode(shown, clean_up_tokenization_spaces=False)
    return text


def _generation_overrides(config: StageConfig) -> Mapping[str, Any]:
    return config.values.get("override_generation_config") or {}


def _default_options(config: StageConfig) -> dict[str, Any]:
    return clean_options(config.values.get("default_sampling_params") or {})


def _bad_defaults(config: StageConfig, error: InputError) -> InputError:
    return InputError(f"Stage {config.stage_id}'s defaults fail every request. {error}")
