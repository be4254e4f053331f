"""Runs a stock transformers model with continuous batching, on one thread for all requests."""

import threading
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from omni_core.api import Cores, OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.values import format_bytes
from omni_core.integrations.decoding.adapters import AdaptedRows, Adapter
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.decoder import Decoder
from omni_core.integrations.decoding.fused_decoder import FusedDecoder
from omni_core.integrations.decoding.steps import slots_of
from omni_core.kernels.selection import Selector
from omni_core.mesh.world import Mesh
from omni_core.stages.text.cache_size import size_cache
from omni_core.stages.text.device_sampler import BatchSampler
from omni_core.stages.text.engine import (
    Deliver,
    Engine,
    Prompt,
    Sampling,
    SequenceHandle,
    TokenDelivery,
)
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.inputs import inputs_of, mm_hashes_of
from omni_core.stages.text.loading import decoder_of
from omni_core.stages.text.lockstep import DecoderLockstep
from omni_core.stages.text.sampler import Sampler, TokenDraw, delivery_of
from omni_core.stages.text.scheduler import Scheduler, SchedulerConfig, Sequence, StepBatch
from omni_core.stages.text.sleep import sleep_on_host

_MAX_FAILED_STEPS = 3
_FEED_SECONDS = 0.001  # A sequence that is fed this soon finds the compute threads still awake.


class EmbeddedEngine(Engine):
    """An EmbeddedEngine is the `Engine` that runs in the stage's process, on omni's kernels."""

    def __init__(
        self,
        config: StageConfig,
        model: Backbone | Decoder,
        selector: Selector,
        cores: Cores,
        after_step: Callable[[], None] | None = None,
        ranks: Mesh | None = None,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        """Takes a checked decoder, or makes one of a backbone, and starts the engine's thread.

        A backbone must already be on the device, in the stage's dtype. The engine's thread calls
        `after_step` once a step's tokens are all delivered, still in its turn on the cores. What
        that feeds joins the next step. It must not raise.

        With several `ranks`, each makes an engine, and only the first's takes requests. A backbone
        must then already be divided among them.
        """
        keys = {name: value for name, value in config.values.items() if value is not None}
        self._ranks = ranks = ranks or Mesh()
        replays = not keys.get("enforce_eager", False)
        if isinstance(model, Decoder):
            self.decoder = model
        else:
            self.decoder = decoder_of(model, config.settings, selector, replays)
        self._takes_embeddings = isinstance(self.decoder.model, Backbone)
        sizes = selector.platform.decoding_sizes()
        scheduling = SchedulerConfig(
            max_num_seqs=keys.get("max_num_seqs", sizes.max_num_seqs),
            max_num_batched_tokens=keys.get("max_num_batched_tokens", sizes.max_num_batched_tokens),
            enable_chunked_prefill=keys.get("enable_chunked_prefill", True),
            enable_prefix_caching=keys.get("enable_prefix_caching", True),
            replayable=keys.get("replayable", True),
        )
        # A block has the same number on every rank, so all take the smallest of their sizes.
        cache_size = size_cache(self.decoder, keys, scheduling.max_num_seqs)
        self._blocks, self._max_model_len = min(ranks.control.all_gather_values(cache_size))
        self.decoder.allocate(self._blocks)
        self.scheduler = Scheduler(scheduling, self._blocks, self.decoder.layout.block_tokens)
        self._sample = BatchSampler(selector.platform)
        self._grammars = grammars
        self._cores = cores
        self._after_step = after_step
        self._wake = threading.Event()
        self._closed = False
        self._failed_steps = 0
        self._stepping = threading.Lock()
        """It is held during each step, on every rank."""
        self._lockstep = DecoderLockstep(self.decoder, ranks)
        follow = partial(self._lockstep.follow, self._stepping)
        work = follow if ranks.control.rank > 0 else self._serve
        self._thread = threading.Thread(target=work, name="omni-text", daemon=True)
        self._thread.start()

    def submit(
        self,
        prompt: abc.Sequence[int],
        sampling: Sampling,
        deliver: Deliver,
        cache_salt: str | None = None,
    ) -> Callable[[], None]:
        return self.start(Prompt(tokens=prompt, cache_salt=cache_salt), sampling, deliver).abort

    def start(
        self, prompt: Prompt, sampling: Sampling, deliver: Deliver, sampler: Sampler | None = None
    ) -> SequenceHandle:
        """Starts an answer to a prompt that may have embeddings, or be fed after each token.

        A caller that passes its own sampler may draw from it while the sequence awaits its input.
        """
        if prompt.positions is not None:  # Every step reads them on the host.
            prompt = replace(prompt, positions=prompt.positions.float().cpu())
        mm_hashes = {}
        if self.scheduler.config.enable_prefix_caching:
            mm_hashes = mm_hashes_of(prompt, self.scheduler.block_tokens)
        if isinstance(sampling.lora, Adapter):  # Every later block's key depends on the first's.
            mm_hashes[0] = sampling.lora.digest + mm_hashes.get(0, b"")
        tokens = list(prompt.tokens)
        sampler = sampler or Sampler(sampling, self._grammars)
        sequence = Sequence(tokens, len(tokens), sampler, deliver, prompt, mm_hashes)

        def abort() -> None:
            sequence.ended = True
            self._wake.set()

        def feed(embedding: torch.Tensor) -> None:
            sequence.fed_embedding = embedding
            sequence.awaits_input = False
            self._wake.set()

        self.scheduler.waiting.append(sequence)
        self._wake.set()
        return SequenceHandle(abort, feed)

    @property
    def alive(self) -> bool:
        """Returns False once steps keep failing. Some errors of a device last until it reopens."""
        is_failing = self._failed_steps >= _MAX_FAILED_STEPS or self.cause_of_death is not None
        return self._thread.is_alive() and not is_failing

    @property
    def cause_of_death(self) -> str | None:
        """Returns why its ranks can run no more steps, once that is so."""
        return self._lockstep.cause_of_death

    @property
    def components(self) -> dict[str, Any]:
        return {"model": self.decoder.model}

    def effective(self) -> Mapping[str, Any]:
        return asdict(self.scheduler.config) | {
            "engine": "embedded",
            "dtype": str(self.decoder.dtype).removeprefix("torch."),
            "max_model_len": self._max_model_len,
            "enforce_eager": not self.decoder.replays,
            "tensor_parallel_size": self._ranks.tensor.size,
            "kv_cache_memory_bytes": self._blocks * self.decoder.block_bytes,
        }

    def explain(self) -> list[str]:
        """Returns a line on how the model runs, and more on how it is divided, if it is."""
        decoder, ranks = self.decoder, self._ranks.tensor
        forward = "omni's operators" if isinstance(decoder, FusedDecoder) else "its stock forward"
        lines = [f"text engine: paged, with continuous batching, running the model on {forward}"]
        if ranks.size == 1:
            return lines
        weight_bytes = sum(parameter.nbytes for parameter in decoder.model.parameters())
        lines += [
            f"tensor parallelism: rank {ranks.rank} of {ranks.size} holds "
            f"{format_bytes(weight_bytes)} of the language model's weights, and "
            f"{format_bytes(self._blocks * decoder.block_bytes)} of KV cache"
        ]
        if not isinstance(decoder, FusedDecoder):
            lines.append("graph capture: off, since the stock forward makes the ranks' sums itself")
        return lines

    def sleep(self, stage: object) -> Callable[[], None]:
        """Frees what the engine and its `stage` hold on the device, and returns what wakes them.

        Every sequence must have ended. One that was aborted may still be in its last step.
        """
        with self._stepping:
            return sleep_on_host(stage, self.decoder, self.scheduler.blocks)

    def close(self) -> None:
        """Stops the engine's thread, after the step that it is running."""
        self._closed = True
        self._wake.set()
        if self._ranks.control.rank == 0:  # Another rank's thread waits for the first's.
            self._thread.join()

    @torch.no_grad()
    def _serve(self) -> None:
        while True:
            self._wake.clear()
            if self._closed:
                self._lockstep.dismiss()
                return
            with self._cores.turn(), self._stepping:
                earlier_preemptions = self.scheduler.preemptions
                batch = self.scheduler.schedule()
                if batch:
                    self._step(batch)
            # A preemption frees blocks, so the next round may have work even if this had none.
            if not batch and self.scheduler.preemptions == earlier_preemptions:
                self._wait_for_work()

    def _wait_for_work(self) -> None:
        if self.scheduler.running and self._wake.wait(_FEED_SECONDS):
            return
        self._cores.rest()
        self._wake.wait()

    def _step(self, batch: StepBatch) -> None:
        """Runs the model once, and delivers a token to each sequence that is ready for one."""
        ready = [sequence for sequence, piece in batch.items() if piece.is_last]
        try:
            inputs = inputs_of(batch, self.decoder) if self._takes_embeddings else None
            logits = self._lockstep.run(list(batch.values()), inputs, self._adapters_of(batch))
            hidden = self._undelivered_hidden(ready)
            draws = [TokenDraw(each.sampler, each.tokens, each.generated) for each in ready]
            outcomes = self._sample(logits, draws)
        except BaseException as error:
            self._failed_steps += 1
            self.scheduler.discard(batch)
            for sequence in batch:
                sequence.ended = True
                sequence.deliver(error)
            return
        self._failed_steps = 0
        deliveries = [
            _append(sequence, outcome, hidden.get(sequence))
            for sequence, outcome in zip(ready, outcomes, strict=True)
        ]
        for sequence, delivery in zip(ready, deliveries, strict=True):
            sequence.deliver(delivery)
        if self._after_step is not None:
            self._after_step()

    def _adapters_of(self, batch: StepBatch) -> AdaptedRows | None:
        loras = [sequence.sampler.sampling.lora for sequence in batch]
        if not any(loras):
            return None
        adapters = [lora if isinstance(lora, Adapter) else None for lora in loras]
        return AdaptedRows.of(list(batch.values()), adapters, self.decoder.selector.platform)

    def _undelivered_hidden(self, ready: list[Sequence]) -> dict[Sequence, torch.Tensor]:
        """Returns the hidden states that each sequence's caller wants, and has not been sent."""
        slots = {}
        for sequence in ready:
            if sequence.prompt.wants_hidden:
                span = sequence.hidden_delivered, sequence.computed
                slots[sequence] = slots_of(sequence.blocks, *span, self.scheduler.block_tokens)
                sequence.hidden_delivered = sequence.computed
        if not slots:
            return {}
        return dict(zip(slots, self.decoder.kept_hidden(list(slots.values())), strict=True))


def _append(
    sequence: Sequence, token: int | OmniError, hidden: torch.Tensor | None
) -> TokenDelivery | BaseException:
    """Appends a drawn token to the sequence, and returns what its caller is to be sent."""
    if isinstance(token, OmniError):
        sequence.ended = True
        return token
    sequence.tokens.append(token)
    delivery = delivery_of(token, sequence.sampler, sequence.generated, sequence.cached, hidden)
    if delivery.finish_reason:
        sequence.ended = True
    else:
        sequence.awaits_input = sequence.prompt.is_fed
    return delivery
