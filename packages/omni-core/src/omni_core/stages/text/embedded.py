"""The embedded engine: a stock transformers model, stepped by one thread for every request."""

import math
import threading
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Ids
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from omni_core.api import Cores, InputError, OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.values import byte_count, in_bytes
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.integrations.decoding.decoder import BLOCK, Piece, Step
from omni_core.kernels.selection import Selector
from omni_core.stages.text.engine import Deliver, Prompt, Running, Sampling, Tokens
from omni_core.stages.text.inputs import salts_of, with_inputs
from omni_core.stages.text.loading import decoder_of, load_decoder, longest_sequence
from omni_core.stages.text.sampler import Sampler
from omni_core.stages.text.scheduler import Policy, Scheduler, Sequence
from omni_core.weights.memory.free import free_on_device

_SEQUENCES = 16
_STEP_TOKENS = 256  # Under a second on a processor, which is how long a cancellation then waits.
_MAX_FAILED_STEPS = 3
_FEED_SECONDS = 0.001  # A sequence that is fed this soon finds the threads still there.
_USUAL_CACHE_BYTES = 2**30


class EmbeddedEngine:
    def __init__(
        self, config: StageConfig, model: Path | Backbone, selector: Selector, cores: Cores
    ) -> None:
        """A backbone is already on the device, in the stage's dtype."""
        given = {name: value for name, value in config.values.items() if value is not None}
        self._eager = given.get("enforce_eager", False)
        self._takes_inputs = isinstance(model, Backbone)
        if isinstance(model, Backbone):
            self.decoder = decoder_of(model, config.settings, selector, replays=not self._eager)
        else:
            self.decoder = load_decoder(model, config.settings, selector, replays=not self._eager)
        policy = Policy(
            max_num_seqs=given.get("max_num_seqs", _SEQUENCES),
            max_num_batched_tokens=given.get("max_num_batched_tokens", _STEP_TOKENS),
            enable_chunked_prefill=given.get("enable_chunked_prefill", True),
            enable_prefix_caching=given.get("enable_prefix_caching", True),
            replayable=given.get("replayable", True),
        )
        blocks, self._longest = self._size(given, policy.max_num_seqs)
        self.decoder.allocate(blocks)
        self.scheduler = Scheduler(policy, blocks)
        self._cores, self._wake, self._closed = cores, threading.Event(), False
        self._failed_steps = 0
        self._thread = threading.Thread(target=self._serve, name="omni-text", daemon=True)
        self._thread.start()

    def submit(
        self, prompt: Ids[int], sampling: Sampling, deliver: Deliver, cache_salt: str | None = None
    ) -> Callable[[], None]:
        return self.start(Prompt(tokens=prompt, cache_salt=cache_salt), sampling, deliver).abort

    def start(
        self, prompt: Prompt, sampling: Sampling, deliver: Deliver, sampler: Sampler | None = None
    ) -> Running:
        """A caller that passes its own sampler may draw from it while the sequence sits out."""
        mm_hashes = salts_of(prompt) if self.scheduler.policy.enable_prefix_caching else {}
        tokens, sampler = list(prompt.tokens), sampler or Sampler(sampling)
        sequence = Sequence(tokens, len(tokens), sampler, deliver, prompt, mm_hashes)

        def abort() -> None:
            sequence.ended = True
            self._wake.set()

        def feed(embedding: torch.Tensor) -> None:
            sequence.fed = embedding
            sequence.sits_out = False
            self._wake.set()

        self.scheduler.waiting.append(sequence)
        self._wake.set()
        return Running(abort, feed)

    @property
    def alive(self) -> bool:
        """Some errors of a device last until it is opened again."""
        return self._thread.is_alive() and self._failed_steps < _MAX_FAILED_STEPS

    def effective(self) -> Mapping[str, Any]:
        caches = self.decoder.caches
        return asdict(self.scheduler.policy) | {
            "engine": "embedded",
            "dtype": str(caches[0][0].dtype).removeprefix("torch."),
            "max_model_len": self._longest,
            "enforce_eager": self._eager,
            "tensor_parallel_size": 1,
            "kv_cache_memory_bytes": len(caches[0][0]) * self.decoder.block_bytes,
        }

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _size(self, given: Mapping[str, Any], sequences: int) -> tuple[int, int]:
        """The cache's blocks, and the longest sequence."""
        decoder, most = self.decoder, longest_sequence(self.decoder)
        longest = given.get("max_model_len", most)
        if longest > most:
            raise InputError(f"`max_model_len` is {longest}. Lower it to this model's {most}.")
        one, platform = math.ceil(longest / BLOCK) * decoder.block_bytes, decoder.selector.platform
        if "kv_cache_memory_bytes" in given:
            size = byte_count("kv_cache_memory_bytes", given["kv_cache_memory_bytes"])
        elif "gpu_memory_utilization" in given and decoder.device.type != "cpu":
            weights = sum(parameter.nbytes for parameter in decoder.model.parameters())
            size = int(platform.memory()[1] * given["gpu_memory_utilization"]) - weights
            size = min(size, one * sequences, int(0.9 * free_on_device(platform)))
        else:
            size = min(max(one, _USUAL_CACHE_BYTES), one * sequences, free_on_device(platform) // 2)
        needed = one if "max_model_len" in given else decoder.block_bytes
        if size < needed:
            raise InputError(
                f"The KV cache has {in_bytes(max(size, 0), True)}, and a sequence needs "
                f"{in_bytes(needed, True)}. Raise `kv_cache_memory_bytes` or lower `max_model_len`."
            )
        blocks = int(size // decoder.block_bytes)
        return blocks, min(longest, blocks * BLOCK)

    @torch.no_grad()
    def _serve(self) -> None:
        while True:
            self._wake.clear()
            if self._closed:
                return
            with self._cores.turn():
                preemptions = self.scheduler.preemptions
                if batch := self.scheduler.schedule():
                    self._step(batch)
            if batch or self.scheduler.preemptions > preemptions:
                continue
            if not (self.scheduler.running and self._wake.wait(_FEED_SECONDS)):
                self._cores.rest()
                self._wake.wait()

    def _step(self, batch: dict[Sequence, Piece]) -> None:
        finished = [sequence for sequence, piece in batch.items() if piece.is_last]
        try:
            step = Step.of(list(batch.values()), self.decoder.device)
            if self._takes_inputs:
                step = with_inputs(step, self.decoder, batch)
            logits = self.decoder(step).float().cpu()
            if self.decoder.hidden_layer is not None:
                self.decoder.keep_hidden(step)
            hidden = [self._new_hidden(sequence) for sequence in finished]
        except BaseException as error:
            self._failed_steps += 1
            self.scheduler.discard(batch)
            for sequence in batch:
                sequence.ended = True
                sequence.deliver(error)
            return
        self._failed_steps = 0
        deliveries = [_next(*own) for own in zip(finished, logits, hidden, strict=True)]
        for sequence, delivery in zip(finished, deliveries, strict=True):
            sequence.deliver(delivery)

    def _new_hidden(self, sequence: Sequence) -> torch.Tensor | None:
        if not sequence.prompt.wants_hidden:
            return None
        start, sequence.hidden_delivered = sequence.hidden_delivered, sequence.computed
        return self.decoder.kept_hidden(sequence.blocks, start, sequence.computed)


def _next(
    sequence: Sequence, logits: torch.Tensor, hidden: torch.Tensor | None
) -> Tokens | BaseException:
    try:
        token = sequence.sampler(logits, sequence.tokens, sequence.generated)
    except Exception as error:
        sequence.ended = True
        return error if isinstance(error, OmniError) else OmniError(f"Sampling failed: {error}")
    sequence.tokens.append(token)
    sampling = sequence.sampler.sampling
    stops, is_full = token in sampling.stop_token_ids, sequence.generated >= sampling.max_tokens
    if is_full and "forced_eos_token_id" in sampling.generation_config:
        stops = False  # That token was forced on an answer that had not ended.
    if not stops and not is_full:
        sequence.sits_out = sequence.prompt.is_fed
        return Tokens((token,), hidden=hidden)
    sequence.ended = True
    return Tokens((token,), "stop" if stops else "length", sequence.cached, hidden)
