"""The text stage: a chat template in, text out as it is made, on either engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omni_core.api import (
    Chunk,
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
from omni_core.mesh.world import Mesh, join
from omni_core.options.checks import clean_options
from omni_core.options.text import TextOptions
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Deliver, Engine, Sampling
from omni_core.stages.text.generation_config import GenerationDefaults, check_override_names
from omni_core.stages.text.loading import check_for_engine, open_for_engine
from omni_core.stages.text.memory import estimate_text_model
from omni_core.stages.text.options import messages_of, sampling_of
from omni_core.stages.text.output import OnTokens, OutputThread, TextAnswer
from omni_core.stages.text.reasoning import Reasoning
from omni_core.stages.text.template import ChatTemplate, check_room

_PLACEHOLDER_PROMPT = "a"
"""Stands for a prompt that is not known yet, so that the rest of a request can be checked."""


class TextStage(Stage):
    """A TextStage runs a causal language model, on the embedded engine or on vLLM."""

    takes: tuple[type[Chunk], ...] = (Text,)
    makes = Text
    options_model: type[TextOptions] = TextOptions
    builds_backbone = False
    """Whether `_load` builds the decoder itself, from a model that is no plain language model."""

    def __init__(self, setup: StageSetup) -> None:
        self.check_settings(setup)
        config = StageConfig.from_spec(setup)
        selector = selector_of(setup)
        self._model = model = self._open(config)
        engine_name = config.values.get("engine") or "embedded"
        self._defaults = GenerationDefaults(model.generation_config, _generation_overrides(config))
        self._defaults.check(config.model or "", engine_name, model.vocab_size)
        self._system_prompt = config.values.get("system_prompt")
        self._template = ChatTemplate(model.tokenizer)
        self._reasoning = Reasoning(model.tokenizer)
        self.engine: Engine
        if engine_name == "vllm":
            from omni_core.stages.text.vllm_engine import VllmEngine

            self.engine = VllmEngine(config, model.plain_folder, selector)
            self.components: dict[str, Any] = {}
        else:
            backend = selector.backend.collective_backend
            ranks = join(config.parallel, config.rank_assignment, backend)
            weights = self._load(config, selector, ranks)
            self.engine = EmbeddedEngine(config, weights, selector, setup.cores, ranks=ranks)
            self.components = {"model": self.engine.decoder.model}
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
        check_for_engine(config, builds_backbone=cls.builds_backbone)

    def failure(self) -> str | None:
        if self.engine.alive:
            return None
        cause = self.engine.cause_of_death if isinstance(self.engine, EmbeddedEngine) else None
        return cause or "its engine has died"

    def explain(self) -> Sequence[str]:
        return self.engine.explain() if isinstance(self.engine, EmbeddedEngine) else ()

    def effective(self) -> Mapping[str, Any]:
        return {**self.engine.effective(), "system_prompt": self._system_prompt}

    def check(self, request: Request) -> None:
        if request.upstream is not None:
            request = replace(request, prompt=_PLACEHOLDER_PROMPT)
        self._prepare(request, self._encode(request))

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self._refuse_empty_transcript(request)
        prompt = self._encode(request)
        cache_salt = self._options(request).cache_salt
        submit = partial(self.engine.submit, prompt, cache_salt=cache_salt)
        self._answer(request, prompt, submit, emit)

    def sleep(self) -> Callable[[], None] | None:
        return self.engine.sleep(self) if isinstance(self.engine, EmbeddedEngine) else None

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
        sampling, new_detokenizer = self._prepare(request, prompt)

        def submit_sample(sample: int, deliver: Deliver) -> Callable[[], None]:
            return submit(replace(sampling, seed=request.seed + sample), deliver)

        detokenizers = [new_detokenizer() for _ in range(request.n)]
        answer = TextAnswer(detokenizers, len(prompt), emit, on_tokens)
        answer.run(submit_sample, self._output_thread)

    def _prepare(
        self, request: Request, prompt: list[int]
    ) -> tuple[Sampling, Callable[[], Detokenizer]]:
        """Returns a request's sampling parameters, and a factory of its samples' detokenizers."""
        model = self._model
        check_room(len(prompt), self._max_model_len)
        model_defaults = self._defaults.options(len(prompt))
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
            suppressed=self._reasoning.effort(options.reasoning_effort).suppressed,
            generation_config=self._defaults.active,
        )
        decode = partial(
            model.tokenizer.decode,
            skip_special_tokens=options.skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return sampling, partial(
            Detokenizer,
            decode,
            options.stop_strings,
            before=() if model.tokenizer.chat_template else prompt,
            min_tokens=sampling.min_tokens,
            keeps_stop=options.include_stop_str_in_output,
            skipped=self._template.controls if options.skip_special_tokens else None,
        )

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
        tokenizer = self._model.tokenizer
        if not last_turn and not messages:
            raise InputError("This model needs a prompt. Give one with --prompt.")
        if self._system_prompt and not any(message["role"] == "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        variables = self._template_variables(options)
        if not tokenizer.chat_template and (messages or variables):
            raise InputError(
                "This model has no chat template, so no `messages` or `system_prompt`."
            )
        if last_turn:
            messages.append({"role": "user", "content": last_turn})
        try:
            if tokenizer.chat_template:
                tokens = self._template.tokens(messages, variables, self._max_model_len)
            else:
                tokens = tokenizer.encode(last_turn, verbose=False)
        except ContextLengthError:
            raise
        except Exception as error:
            raise InputError(f"The model's tokenizer refused this ({summarize(error)}).") from error
        if not tokens or max(tokens) >= self._model.vocab_size:
            raise InputError("The prompt has no tokens, or one that the model lacks. Reword it.")
        return tokens

    def _template_variables(self, options: TextOptions) -> dict[str, Any]:
        variables = dict(options.chat_template_kwargs or {})
        effort = self._reasoning.effort(options.reasoning_effort)
        for name, value in effort.variables.items():
            if variables.setdefault(name, value) != value:
                raise InputError(
                    f"`reasoning_effort` disagrees with `{name}` in `chat_template_kwargs`, which "
                    "the request or the stage's defaults give. Make them agree."
                )
        return variables


def _generation_overrides(config: StageConfig) -> Mapping[str, Any]:
    return config.values.get("override_generation_config") or {}


def _default_options(config: StageConfig) -> dict[str, Any]:
    return clean_options(config.values.get("default_sampling_params") or {})


def _bad_defaults(config: StageConfig, error: InputError) -> InputError:
    return InputError(f"Stage {config.stage_id}'s defaults fail every request. {error}")
