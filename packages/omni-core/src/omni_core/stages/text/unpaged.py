"""Runs any of transformers' generating models on its own cache, one sequence at a time."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from omni_core.api import Cores, OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.adapters import AdaptedRows, Adapter
from omni_core.integrations.parking import ParkedTensors
from omni_core.integrations.patch import Routing
from omni_core.integrations.routing import route_linears
from omni_core.internals.generation import Generation, ModuleState
from omni_core.kernels.selection import Selector
from omni_core.planning.decoding_memory import rope_settings
from omni_core.stages.text.cache_size import size_unpaged_cache
from omni_core.stages.text.device_sampler import BatchSampler
from omni_core.stages.text.engine import Deliver, Engine, Prompt, Sampling, SequenceHandle
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.loading import is_machine_fault, tolerance_of_model
from omni_core.stages.text.sampler import Sampler, TokenDraw, delivery_of
from omni_core.stages.text.turns import Turns, UnpagedSequence

_MAX_FAILED_STEPS = 3
_TOKENS_BETWEEN_MEASUREMENTS = 16
_PROBE = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7]
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


class UnpagedEngine(Engine):
    """An UnpagedEngine is the embedded `Engine` for a model that paging cannot hold.

    The model's own generation code prepares each forward pass, so sequences are not batched.
    """

    def __init__(
        self,
        config: StageConfig,
        model: Any,
        selector: Selector,
        cores: Cores,
        reason: str,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        """Takes a model that is on the device, and starts the engine's thread.

        `reason` says why the paged engine does not run it, as in "it has conv layers".
        """
        keys = {name: value for name, value in config.values.items() if value is not None}
        self.model = model
        self._platform = platform = selector.platform
        self._dtype = getattr(torch, config.settings.dtype)
        self._reason = reason
        self._grammars = grammars
        self._cores = cores
        route_linears(model, Routing(selector.backend.name))
        self._modules = ModuleState(model)
        sizes = platform.decoding_sizes()
        self._size = size_unpaged_cache(model, platform, self._dtype, keys)
        self.turns = Turns(
            keys.get("max_num_seqs", sizes.max_num_seqs),
            self._size.cache_bytes,
            keys.get("replayable", True),
        )
        self._chunk_tokens: int = keys.get("max_num_batched_tokens", sizes.max_num_batched_tokens)
        self._may_chunk: bool = keys.get("enable_chunked_prefill", True)
        self._sample = BatchSampler(platform)
        self._wake = threading.Event()
        self._stepping = threading.Lock()
        self._closed = False
        self._failed_steps = 0
        self._thread = threading.Thread(target=self._serve, name="omni-text", daemon=True)
        self._thread.start()

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        deliver: Deliver,
        cache_salt: str | None = None,
    ) -> Callable[[], None]:
        return self.start(Prompt(tokens=prompt, cache_salt=cache_salt), sampling, deliver).abort

    def start(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> SequenceHandle:
        """Starts an answer to a prompt, which may have a processor's `model_inputs`."""
        abort = self.resume(prompt, (), Sampler(sampling, self._grammars), deliver)
        return SequenceHandle(abort, _refuse_feeding)

    def resume(
        self, prompt: Prompt, answer: Sequence[int], sampler: Sampler, deliver: Deliver
    ) -> Callable[[], None]:
        """Goes on with an `answer` that this sampler has begun, and returns what aborts it."""
        tokens = [*prompt.tokens, *answer]
        estimate = len(tokens) * self._size.token_bytes
        sequence = UnpagedSequence(prompt, tokens, sampler, deliver, copy_context(), estimate)

        def abort() -> None:
            sequence.ended = True
            self._wake.set()

        self.turns.waiting.append(sequence)
        self._wake.set()
        return abort

    def try_model(self) -> Tensor:
        """Returns the logits after a short prompt and one more token, or raises what the model did.

        No request may be running.
        """
        with torch.no_grad():
            return self._probe([len(_PROBE) - 1, 1], self._cache_settings)

    @property
    def alive(self) -> bool:
        """Returns False once the device keeps failing. A request's own error does not count."""
        return self._thread.is_alive() and self._failed_steps < _MAX_FAILED_STEPS

    @property
    def components(self) -> dict[str, Any]:
        return {"model": self.model}

    def effective(self) -> Mapping[str, Any]:
        return {
            "engine": "embedded",
            "dtype": str(self._dtype).removeprefix("torch."),
            "max_model_len": self._size.max_model_len,
            "max_num_seqs": self.turns.max_num_seqs,
            "max_num_batched_tokens": self._chunk_tokens,
            "enable_prefix_caching": False,
            "enable_chunked_prefill": self._may_chunk,
            "enforce_eager": True,
            "tensor_parallel_size": 1,
            "kv_cache_memory_bytes": self.turns.cache_bytes,
            "replayable": self.turns.replayable,
        }

    def explain(self) -> list[str]:
        return [
            f"text engine: unpaged, on transformers' own cache, since {self._reason}. Requests "
            "take turns, with no batching, prefix cache or graphs"
        ]

    def sleep(self, stage: object) -> Callable[[], None]:
        """Every sequence must have ended. One that was aborted may still be in its last step."""
        with self._stepping:
            self.turns.drop_ended()
            return ParkedTensors(stage, self._platform).restore

    def close(self) -> None:
        """Stops the engine's thread, after the step that it is running."""
        self._closed = True
        self._wake.set()
        self._thread.join()

    @torch.no_grad()
    def _serve(self) -> None:
        while True:
            self._wake.clear()
            if self._closed:
                return
            with self._cores.turn(), self._stepping:
                sequence = self.turns.next()
                if sequence:
                    sequence.context.run(self._step, sequence)
            if not sequence:
                self._cores.rest()
                self._wake.wait()

    def _step(self, sequence: UnpagedSequence) -> None:
        """Runs the model once, and delivers a token if the sequence is ready for one."""
        try:
            logits = self._forward(sequence)
            if sequence.computed < len(sequence.tokens):
                return
            draw = TokenDraw(sequence.sampler, sequence.tokens, sequence.generated)
            (token,) = self._sample(logits, [draw])
        except BaseException as error:
            sequence.ended = True
            sequence.generation = None
            self._failed_steps = 0 if self._device_works() else self._failed_steps + 1
            sequence.deliver(error)
            return
        self._failed_steps = 0
        if isinstance(token, OmniError):
            sequence.ended = True
            sequence.deliver(token)
            return
        sequence.tokens.append(token)
        delivery = delivery_of(token, sequence.sampler, sequence.generated)
        if delivery.finish_reason:
            sequence.ended = True
        sequence.deliver(delivery)

    def _forward(self, sequence: UnpagedSequence) -> Tensor:
        """Computes the sequence's next tokens, and returns the logits that follow them."""
        start, stop = sequence.computed, self._end_of_step(sequence)
        sampling = sequence.sampler.sampling
        settings = self._cache_settings  # Its trial must run without the LoRA.
        with _applying(sampling.lora):
            if sequence.generation is None:
                sequence.generation = Generation(self.model, self._modules)
                inputs = sequence.prompt.model_inputs or self._inputs_of(sequence.tokens[:stop])
                room = sampling.max_tokens - sequence.generated
                logits = sequence.generation.begin({**inputs, **settings}, room)
            else:
                logits = sequence.generation.extend(sequence.tokens[start:stop])
        sequence.computed = stop
        if stop - start != 1 or start == 0 or stop % _TOKENS_BETWEEN_MEASUREMENTS == 0:
            sequence.cache_bytes = max(sequence.cache_bytes, sequence.generation.held_bytes())
        return logits

    def _end_of_step(self, sequence: UnpagedSequence) -> int:
        """Returns how many of the sequence's tokens will be in its cache after this step."""
        if sequence.prompt.model_inputs:  # They go in whole, and then one token follows another.
            is_first = sequence.generation is None
            return len(sequence.prompt.tokens) if is_first else sequence.computed + 1
        stop = sequence.computed + self._chunk_tokens
        if stop < len(sequence.tokens) and self._may_chunk and self._takes_chunks:
            return stop
        return len(sequence.tokens)

    @cached_property
    def _takes_chunks(self) -> bool:
        """Whether a prompt gives the same logits in several pieces as in one."""
        ropes = rope_settings(self.model.config.get_text_config())
        if any(rope.get("rope_type") in _LENGTH_DEPENDENT_ROPE for rope in ropes):
            return False
        return self._agrees([len(_PROBE) - 5, 3, 2], self._cache_settings)

    @cached_property
    def _cache_settings(self) -> dict[str, bool]:
        """Turns the cache on, if it works. Training often leaves it off in a model's config."""
        cached = {"use_cache": True}
        is_off = getattr(self.model.generation_config, "use_cache", None) is False
        return cached if is_off and self._agrees([len(_PROBE) - 1, 1], cached) else {}

    def _agrees(self, lengths: Sequence[int], settings: Mapping[str, bool]) -> bool:
        """Returns whether a probe in these pieces gives the logits of a single pass."""
        try:
            whole = self._probe([len(_PROBE)], {})
            pieces = self._probe(lengths, settings)
        except Exception as error:
            if is_machine_fault(error):  # The answer is kept for good, so it must not rest on this.
                raise
            return False
        tolerance = tolerance_of_model(self.model, self._dtype)
        return bool((pieces - whole).norm() <= tolerance * whole.norm())

    def _probe(self, lengths: Sequence[int], settings: Mapping[str, bool]) -> Tensor:
        """Returns the logits after a fixed prompt, which is computed in pieces of these lengths."""
        generation = Generation(self.model, self._modules)
        start = lengths[0]
        inputs = {**self._inputs_of(_PROBE[:start]), **settings}
        logits = generation.begin(inputs, len(_PROBE) - start + 1)
        for length in lengths[1:]:
            logits = generation.extend(_PROBE[start : start + length])
            start += length
        return logits

    def _inputs_of(self, tokens: Sequence[int]) -> dict[str, Tensor]:
        input_ids = torch.tensor([tokens], device=self._platform.device())
        # Without a mask, `generate` would hide any token of the prompt that is also its padding.
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

    def _device_works(self) -> bool:
        """Tells a request's own fault from an error that lasts until the device is reopened."""
        try:
            return bool(torch.ones(1, device=self._platform.device()).sum())
        except RuntimeError:
            return False


def _applying(lora: object) -> AbstractContextManager[None]:
    if not isinstance(lora, Adapter):
        return nullcontext()
    return AdaptedRows.for_all(lora).hooked()


def _refuse_feeding(embedding: Tensor) -> None:
    raise OmniError("Only the paged engine can be fed embeddings.")
