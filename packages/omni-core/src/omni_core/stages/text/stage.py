"""The text stage: a chat template in, text out as it is made, on either engine."""

import queue
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omni_core.api import Chunk, InputError, Request, Stage, StageSetup, StageSpec, Text
from omni_core.checkpoints.text import TextModel
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.values import switch
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.kernels.selection import Selector, selector_of
from omni_core.options.checks import clean_options
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.stages.text import options
from omni_core.stages.text.detokenizer import Detokenizer
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Deliver, Engine, Sampling, Tokens
from omni_core.stages.text.generation_config import GenerationDefaults, check_override_names
from omni_core.stages.text.loading import open_for_engine
from omni_core.stages.text.reasoning import Reasoning
from omni_core.stages.text.template import Template, check_room

_POLL_SECONDS = 0.05


class TextStage(Stage):
    takes: tuple[type[Chunk], ...] = (Text,)
    makes = Text
    options = options.OPTIONS

    def __init__(self, setup: StageSetup) -> None:
        config, selector, cores = StageConfig.from_spec(setup), selector_of(setup), setup.cores
        self.check_settings(setup)
        self._model = model = self._open(config)
        engine_name = config.values.get("engine") or "embedded"
        self._defaults = GenerationDefaults(model.generation, _overrides(config))
        self._defaults.check(config.model or "", engine_name, model.vocabulary)
        self._system_prompt = config.values.get("system_prompt")
        self._template, self._reasoning = Template(model.tokenizer), Reasoning(model.tokenizer)
        self.engine: Engine
        if engine_name == "vllm":
            from omni_core.stages.text.vllm_engine import VllmEngine

            self.engine = VllmEngine(config, model.plain_folder, selector)
            self.components: dict[str, Any] = {}
        else:
            self.engine = EmbeddedEngine(config, self._load(config, selector), selector, cores)
            self.components = {"model": self.engine.decoder.model}
        effective = self.engine.effective()
        self._longest = effective["max_model_len"]
        # A pipeline sends each sample as a request. The engine can only give another client a
        # turn among those if that client's request is let in beside them.
        self.concurrency = 2 * effective["max_num_seqs"]
        try:
            self.check(Request(seed=0, prompt="a", options=_stated_options(config)))
        except InputError as error:
            self.close()
            raise _bad_defaults(config, error) from None

    @classmethod
    def check_settings(cls, spec: StageSpec) -> None:
        """Refuses the settings that no model could honour. It needs none of the model's files."""
        config = StageConfig.from_spec(spec)
        check_override_names(_overrides(config))
        try:
            stated = _stated_options(config)
            options.sampling_of({"temperature": 1, **stated}, 0, 2**31, frozenset(), 2**31)
            options.stops_of(stated)
            options.messages_of(stated, lambda part: part)
            options.template_variables_of(stated)
            options.cache_salt_of(stated)
            for name in stated.keys() & {"skip_special_tokens", "include_stop_str_in_output"}:
                switch(name, stated[name])
        except InputError as error:
            raise _bad_defaults(config, error) from None

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        open_for_engine(config, weights=False)

    def failure(self) -> str | None:
        return None if self.engine.alive else "its engine has died"

    def effective(self) -> Mapping[str, Any]:
        return {**self.engine.effective(), "system_prompt": self._system_prompt}

    def check(self, request: Request) -> None:
        request = request if request.upstream is None else replace(request, prompt="a")
        self._prepare(request, self._encode(request))

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self._check_heard(request)
        prompt = self._encode(request)
        salt = options.cache_salt_of(request.options)
        self._answer(request, prompt, partial(self.engine.submit, prompt, cache_salt=salt), emit)

    def close(self) -> None:
        self.engine.close()

    def _check_heard(self, request: Request) -> None:
        if request.upstream is not None and not (request.prompt or "").strip():
            raise InputError("No words were heard, so there is nothing to answer. Check the input.")

    def _open(self, config: StageConfig) -> TextModel:
        return open_for_engine(config)

    def _load(self, config: StageConfig, selector: Selector) -> Path | Backbone:
        """What the embedded engine runs."""
        return self._model.folder

    def _answer(
        self,
        request: Request,
        prompt: list[int],
        submit: Callable[[Sampling, Deliver], Callable[[], None]],
        emit: Callable[[Chunk], None],
        also: Callable[[Tokens, Detokenizer, bool], None] | None = None,
    ) -> None:
        """`also` is given each delivery after its text is emitted, and whether more are waiting."""
        sampling, new_writer = self._prepare(request, prompt)
        arrivals: queue.SimpleQueue[tuple[int, Tokens | BaseException]] = queue.SimpleQueue()
        writers, aborts = {sample: new_writer() for sample in range(request.n)}, {}

        def deliver(sample: int, delivery: Tokens | BaseException) -> None:
            arrivals.put((sample, delivery))

        with ExitStack() as stack:
            for sample in writers:
                own = replace(sampling, seed=request.seed + sample)
                aborts[sample] = submit(own, partial(deliver, sample))
                stack.callback(aborts[sample])
            while writers:
                try:
                    sample, delivery = arrivals.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    emit(Chunk())
                    continue
                if sample not in writers:
                    continue
                if isinstance(delivery, BaseException):
                    raise delivery
                chunk = _written(sample, writer := writers[sample], delivery)
                if chunk.finish_reason:
                    del writers[sample]
                    aborts[sample]()
                    chunk = replace(chunk, prompt_tokens=len(prompt), cached_tokens=delivery.cached)
                emit(chunk)
                if also:
                    also(delivery, writer, not (chunk.finish_reason or arrivals.empty()))

    def _prepare(
        self, request: Request, prompt: list[int]
    ) -> tuple[Sampling, Callable[[], Detokenizer]]:
        model = self._model
        check_room(len(prompt), self._longest)
        given = {**self._defaults.options(len(prompt)), **request.options}
        options.cache_salt_of(given)
        room = self._longest - len(prompt)
        sampling = replace(
            options.sampling_of(given, request.seed, room, model.ends, model.vocabulary),
            suppressed=self._reasoning.effort(given.get("reasoning_effort")).suppressed,
            generation_config=self._defaults.active,
        )
        skips = switch("skip_special_tokens", given.get("skip_special_tokens", True))
        keeps = switch("include_stop_str_in_output", given.get("include_stop_str_in_output", False))
        decode = partial(
            model.tokenizer.decode, skip_special_tokens=skips, clean_up_tokenization_spaces=False
        )
        return sampling, partial(
            Detokenizer,
            decode,
            options.stops_of(given),
            before=() if model.tokenizer.chat_template else prompt,
            min_tokens=sampling.min_tokens,
            keeps_stop=keeps,
            skipped=self._template.controls if skips else None,
        )

    def _encode(self, request: Request) -> list[int]:
        if request.input is not None:
            raise InputError("This model reads only text. Leave the input out, and give a prompt.")
        return self._tokens(request, options.messages_of(request.options), request.prompt)

    def _tokens(self, request: Request, messages: list[dict[str, Any]], said: Any) -> list[int]:
        """`said` is the content of the user's last turn, if that is not among the messages."""
        tokenizer = self._model.tokenizer
        if self._system_prompt and not any(own["role"] == "system" for own in messages):
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        if not said and not request.options.get("messages"):
            raise InputError("This model needs a prompt. Give one with --prompt.")
        variables = self._template_variables(request)
        if not tokenizer.chat_template and (messages or variables):
            raise InputError(
                "This model has no chat template, so no `messages` or `system_prompt`."
            )
        if said:
            messages.append({"role": "user", "content": said})
        try:
            if tokenizer.chat_template:
                ids = self._template.tokens(messages, variables, self._longest)
            else:
                ids = tokenizer.encode(said, verbose=False)
        except ContextLengthError:
            raise
        except Exception as error:
            raise InputError(f"The model's tokenizer refused this ({summarize(error)}).") from error
        if not ids or max(ids) >= self._model.vocabulary:
            raise InputError("The prompt has no tokens, or one that the model lacks. Reword it.")
        return ids

    def _template_variables(self, request: Request) -> dict[str, Any]:
        variables = dict(options.template_variables_of(request.options))
        effort = self._reasoning.effort(request.options.get("reasoning_effort"))
        for name, value in effort.variables.items():
            if variables.setdefault(name, value) != value:
                raise InputError(
                    f"`reasoning_effort` disagrees with `{name}` in `chat_template_kwargs`, which "
                    "the request or the stage's defaults give. Make them agree."
                )
        return variables


def _overrides(config: StageConfig) -> Mapping[str, Any]:
    return config.values.get("override_generation_config") or {}


def _stated_options(config: StageConfig) -> dict[str, Any]:
    return clean_options(config.values.get("default_sampling_params") or {})


def _bad_defaults(config: StageConfig, error: InputError) -> InputError:
    return InputError(f"Stage {config.stage_id}'s defaults fail every request. {error}")


def _written(sample: int, writer: Detokenizer, delivery: Tokens) -> Text:
    text, reason, count = "", delivery.finish_reason, 0
    for count, token in enumerate(delivery.ids, 1):
        if reason != "stop" or count < len(delivery.ids):  # A stop token is not part of the text.
            text += writer.add(token)
        if writer.stopped:
            break
    if reason:
        text += writer.finish()
    reason = "stop" if writer.stopped else reason
    return Text(sample=sample, text=text, tokens=delivery.ids[:count], finish_reason=reason)
