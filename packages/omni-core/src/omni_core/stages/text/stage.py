"""The text stage: a chat template in, text out as it is made, on either engine."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omni_core.api import Chunk, InputError, Request, Stage, Text
from omni_core.checkpoints.text import TextModel, open_text_model
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.options import clean_options
from omni_core.config.values import switch
from omni_core.integrations.backbone import Backbone
from omni_core.kernels.selection import Selector
from omni_core.plugin.errors import summarize
from omni_core.stages.cores import Cores
from omni_core.stages.text import options
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Deliver, Engine, Sampling, Tokens
from omni_core.stages.text.template import Template
from omni_core.stages.text.writer import Writer

log = logging.getLogger("omni_core")

_POLL_SECONDS = 0.05


class TextStage(Stage):
    takes: tuple[type[Chunk], ...] = (Text,)
    options = options.OPTIONS

    def __init__(self, config: StageConfig, selector: Selector, cores: Cores) -> None:
        self._model = model = self._open(config)
        self._system_prompt = config.values.get("system_prompt")
        self._template, self._tokenizing = Template(model.tokenizer), threading.Lock()
        self.engine: Engine
        if config.values.get("engine") == "vllm":
            from omni_core.stages.text.vllm_engine import VllmEngine

            self.engine = VllmEngine(config, model.folder, selector)
            self.components = {}
        else:
            self.engine = EmbeddedEngine(config, self._load(config, selector), selector, cores)
            self.components = {"model": self.engine.decoder.model}
        effective = self.engine.effective()
        self.concurrency, self._longest = effective["max_num_seqs"], effective["max_model_len"]
        if names := ", ".join(options.unapplied(model.generation)):
            log.warning("%s: omni does not apply its generation_config's %s.", config.model, names)
        try:
            stated = clean_options(config.values.get("default_sampling_params") or {})
            self.check(Request(seed=0, prompt="a", options=stated))
        except InputError as error:
            self.close()
            raise InputError(
                f"Stage {config.stage_id}'s defaults fail every request. {error}"
            ) from None

    @property
    def makes(self) -> type[Chunk]:
        return Text

    @property
    def alive(self) -> bool:
        return getattr(self.engine, "alive", True)

    def effective(self) -> Mapping[str, Any]:
        return {**self.engine.effective(), "system_prompt": self._system_prompt}

    def check(self, request: Request) -> None:
        request = request if request.upstream is None else replace(request, prompt="a")
        self._prepare(request, self._encode(request))

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        self._check_heard(request)
        prompt = self._encode(request)
        self._answer(request, prompt, partial(self.engine.submit, prompt), emit)

    def close(self) -> None:
        self.engine.close()

    def _check_heard(self, request: Request) -> None:
        if request.upstream is not None and not (request.prompt or "").strip():
            raise InputError("No words were heard, so there is nothing to answer. Check the input.")

    def _open(self, config: StageConfig) -> TextModel:
        return open_text_model(config.model or "", config.settings)

    def _load(self, config: StageConfig, selector: Selector) -> Path | Backbone:
        """What the embedded engine runs."""
        return self._model.folder

    def _answer(
        self,
        request: Request,
        prompt: list[int],
        submit: Callable[[Sampling, Deliver], Callable[[], None]],
        emit: Callable[[Chunk], None],
        also: Callable[[Tokens, Writer, bool], None] | None = None,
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
    ) -> tuple[Sampling, Callable[[], Writer]]:
        model = self._model
        if (room := self._longest - len(prompt)) < 1:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, and it must leave room for an answer within "
                f"{self._longest} (`max_model_len`). Shorten it."
            )
        own = {**options.model_defaults(model.generation), **request.options}
        sampling = options.sampling_of(own, request.seed, room, model.ends, model.vocabulary)
        decode = partial(
            model.tokenizer.decode,
            skip_special_tokens=switch("skip_special_tokens", own.get("skip_special_tokens", True)),
            clean_up_tokenization_spaces=False,
        )
        keeps = switch(name := "include_stop_str_in_output", own.get(name, False))
        before = () if model.tokenizer.chat_template else prompt
        stops = options.stops_of(own)
        return sampling, partial(Writer, decode, stops, before, sampling.min_tokens, keeps)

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
        extra: Any = request.options.get("chat_template_kwargs", {})
        if not tokenizer.chat_template and (messages or extra):
            raise InputError(
                "This model has no chat template, so no `messages` or `system_prompt`."
            )
        if not isinstance(extra, Mapping) or extra.keys() & {"chat_template", "conversation"}:
            raise InputError("`chat_template_kwargs` must map the template's variables to values.")
        if said:
            messages.append({"role": "user", "content": said})
        try:
            with self._tokenizing:
                if tokenizer.chat_template:
                    ids = self._template.tokens(messages, extra)
                else:
                    ids = tokenizer.encode(said, verbose=False)
        except Exception as error:
            raise InputError(f"The model's tokenizer refused this ({summarize(error)}).") from error
        if not ids or max(ids) >= self._model.vocabulary:
            raise InputError("The prompt has no tokens, or one that the model lacks. Reword it.")
        return ids


def _written(sample: int, writer: Writer, delivery: Tokens) -> Text:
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
