"""The text stage of an image-text-to-text model: a chat with pictures in, text out."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omni_core.api import (
    Chunk,
    Cores,
    InputError,
    LocalOnly,
    MemoryEstimate,
    Picture,
    Platform,
    Request,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.api.cores import release_thread_pool
from omni_core.checkpoints.text import TextModel
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.selection import Selector
from omni_core.options.text import TextOptions
from omni_core.plugin.errors import ContextLengthError
from omni_core.stages.sight.engine import SightEngine
from omni_core.stages.sight.features import sharing_features
from omni_core.stages.sight.loading import (
    has_causal_form,
    load_whole_model,
    open_whole_model,
    why_text_only,
)
from omni_core.stages.sight.memory import estimate_whole_model
from omni_core.stages.sight.processor import (
    adopt_template,
    check_processor_options,
    has_processor,
    open_processor,
    prompt_tokens_of,
)
from omni_core.stages.sight.questions import Question, QuestionReader, has_pictures
from omni_core.stages.text.engine import Engine
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.loras import TextLoras
from omni_core.stages.text.stage import TextStage
from omni_core.stages.text.template_files import read_templates

_POLL_SECONDS = 0.1


class SightOptions(TextOptions):
    """SightOptions are the text options, with `messages` that may hold pictures."""

    # Its pictures may be paths. The chat route builds it from a client's decoded ones.
    messages: list[dict[str, Any]] | None = TextOptions.marked("messages", LocalOnly())


class SightStage(TextStage):
    """A SightStage is a text stage that also reads pictures, through its model's own processor."""

    takes = (Text, Picture)
    options_model = SightOptions
    reads_processor_kwargs = True

    def __init__(self, setup: StageSetup) -> None:
        self._processor: Any = None
        self._questions: QuestionReader | None = None
        self._why_no_pictures: str | None = None
        self._needs_picture = False
        self._encoder_lock = threading.Lock()
        """One request's pictures are encoded at a time, which bounds the memory that takes."""
        super().__init__(setup)
        self._needs_picture = isinstance(self.engine, SightEngine) and self.engine.needs_picture

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)
        if why_text_only(config):
            return super().estimate_memory(spec, platform)
        return estimate_whole_model(config, platform)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        if why_text_only(config) or _is_on_vllm(config):
            super().check_model(spec)
        else:
            read_templates(config)
            open_whole_model(config, partial(_processor_of, config), weights=False)

    def explain(self) -> Sequence[str]:
        refusal = [f"pictures: refused. {self._why_no_pictures}"] if self._why_no_pictures else []
        return [*super().explain(), *refusal]

    def check(self, request: Request) -> None:
        options = self._options(request)
        if not has_pictures(request, options):
            super().check(replace(request, input=None))  # It may be an empty list.
            if request.upstream is None:
                self._refuse_text_alone(options)
            return
        question = self._read(request, options)
        if not options.prompt_only:
            self._prepare(request, question.tokens)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        options = self._options(request)
        if not has_pictures(request, options):
            self._refuse_text_alone(options)
            super().run(replace(request, input=None), emit)
            return
        question = self._read(request, options)
        with sharing_features(options.cache_salt):
            tokens, submit = self._encode_pictures(request, question, partial(emit, Chunk()))
            self._answer(request, tokens, submit, emit)

    def _open(self, config: StageConfig) -> TextModel:
        self._why_no_pictures = why_text_only(config)
        self._loads_whole_model = not (self._why_no_pictures or _is_on_vllm(config))
        if self._loads_whole_model:
            model = open_whole_model(config, partial(self._open_processor, config))
        else:
            model = super()._open(config)
            self._open_processor(config, model.folder)
        if self._processor is not None:
            adopt_template(self._processor, model.tokenizer)
        return model

    def _open_processor(self, config: StageConfig, folder: Path) -> None:
        self._processor, refusal = _processor_of(config, folder)
        self._why_no_pictures = self._why_no_pictures or refusal

    def _start_engine(
        self, config: StageConfig, selector: Selector, cores: Cores, grammars: GrammarCompiler
    ) -> Engine:
        if not self._why_no_pictures:
            self._try_pictures(config)
        if not self._loads_whole_model:
            return super()._start_engine(config, selector, cores, grammars)
        model = load_whole_model(self._model.folder, config.settings, selector)
        probe = self._questions.processor.probe if self._questions else None
        return SightEngine(config, model, probe, selector, cores, grammars)

    def _open_loras(self, config: StageConfig) -> TextLoras:
        if not isinstance(self.engine, SightEngine):
            return super()._open_loras(config)
        # A LoRA may not change the vision tower, whose features are shared between requests.
        whole = self.engine.model
        adaptable = [
            part
            for part in (whole.get_decoder(), whole.get_output_embeddings())
            if part is not None
        ]
        return TextLoras(config, self._model, self.engine, whole, adaptable)

    def _try_pictures(self, config: StageConfig) -> None:
        """Prepares the reading of pictures, or notes why the stage will answer only text."""
        options = config.values.get("mm_processor_kwargs") or {}
        if _is_on_vllm(config) and not self._model.tokenizer.chat_template:
            self._why_no_pictures = (
                "On vLLM, pictures need a chat template. Give one with --chat-template, or use "
                "`engine: embedded`."
            )
            return
        try:
            self._questions = QuestionReader(
                self._model, self._processor, options, self._system_prompt
            )
        except InputError as error:
            if options:
                raise InputError(
                    f"With this `mm_processor_kwargs`, no picture is read. {error}"
                ) from None
            self._why_no_pictures = str(error)

    def _refuse_text_alone(self, options: TextOptions) -> None:
        if self._needs_picture and not options.prompt_only:
            raise InputError("This model answers only about a picture. Give one with --input.")

    def _read(self, request: Request, options: TextOptions) -> Question:
        if self._questions is None:
            raise InputError(f"This stage reads only text. {self._why_no_pictures}")
        return self._questions.read(request, options, self._max_model_len)

    def _encode_pictures(
        self, request: Request, question: Question, poll: Callable[[], None]
    ) -> tuple[list[int], Any]:
        """Returns the tokens of the whole prompt, and the function that submits a sample of it."""
        assert self._questions is not None
        options = self._options(request)
        engine: Any = self.engine
        with self._encoder_turn(poll):
            pictures = question.pictures.decode()
            inputs = self._questions.inputs_of(question, pictures)
            tokens = prompt_tokens_of(inputs)
            if options.prompt_only:
                return tokens, None
            self._prepare(request, tokens)  # It refuses before the vision tower runs.
            if isinstance(engine, SightEngine):
                _check_room_with_pictures(len(tokens), engine.longest_with_pictures)
                prompt = replace(engine.prompt_of(inputs, poll), cache_salt=options.cache_salt)
                return tokens, partial(engine.start, prompt)
        unexpanded, media = self._opened(question.tokens), {"image": pictures}
        return tokens, partial(
            engine.submit, unexpanded, cache_salt=options.cache_salt, media=media
        )

    @contextmanager
    def _encoder_turn(self, poll: Callable[[], None]) -> Iterator[None]:
        while not self._encoder_lock.acquire(timeout=_POLL_SECONDS):
            poll()
        try:
            poll()
            yield
        finally:
            self._encoder_lock.release()
            release_thread_pool()  # This thread's idle workers would slow the engine's.

    def _tokenize_chat(
        self, options: TextOptions, messages: list[dict[str, Any]], last_turn: Any
    ) -> list[int]:
        tokens = super()._tokenize_chat(options, messages, last_turn)
        return tokens if options.is_raw else self._opened(tokens)

    def _opened(self, tokens: list[int]) -> list[int]:
        """Returns a chat's tokens after whatever the processor would put before them."""
        return [*self._questions.processor.opening, *tokens] if self._questions else tokens


def _check_room_with_pictures(count: int, longest: int) -> None:
    if count >= longest:
        raise ContextLengthError(
            f"The prompt has {count} tokens, and with pictures it must leave room for an answer "
            f"within {longest}. Shorten it, or lower the stage's `max_model_len`, which leaves "
            "more of the cache to pictures."
        )


def _is_on_vllm(config: StageConfig) -> bool:
    return config.values.get("engine") == "vllm"


def _processor_of(config: StageConfig, folder: Path) -> tuple[Any, str | None]:
    """Returns a model's processor, or None and the reason, if text can be answered without it."""
    try:
        processor = open_processor(config.model or "", folder, config.settings.trust_remote_code)
    except InputError as error:
        if has_processor(folder) and not (_is_on_vllm(config) or has_causal_form(config)):
            raise
        return None, str(error)
    check_processor_options(processor, config.values.get("mm_processor_kwargs") or {})
    return processor, None
