"""Runs a model on the paged engine up to a length, and on transformers' own cache beyond it.

Past its original length, a model with LongRoPE changes every position's angle, and so computes its
whole cache again. That is when a sequence changes engines.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from omni_core.api import Cores
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Deliver, Engine, Prompt, Sampling, TokenDelivery
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.sampler import Sampler
from omni_core.stages.text.unpaged import UnpagedEngine


class ExclusiveCores(Cores):
    """ExclusiveCores make the engines of one model take turns, even on an accelerator."""

    def __init__(self, cores: Cores) -> None:
        super().__init__(shared=True)
        self._cores = cores

    @contextmanager
    def turn(self) -> Iterator[None]:
        with super().turn(), self._cores.turn():
            yield

    def rest(self) -> None:
        self._cores.rest()


class HandoverEngine(Engine):
    """A HandoverEngine joins two engines of one model, which share their `ExclusiveCores`."""

    def __init__(
        self,
        paged: EmbeddedEngine,
        unpaged: UnpagedEngine,
        cores: ExclusiveCores,
        grammars: GrammarCompiler | None,
    ) -> None:
        self.paged = paged
        self.unpaged = unpaged
        self._cores = cores
        self._grammars = grammars
        self._longest_paged: int = paged.effective()["max_model_len"]

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        deliver: Deliver,
        cache_salt: str | None = None,
    ) -> Callable[[], None]:
        if len(prompt) + sampling.max_tokens <= self._longest_paged:
            return self.paged.submit(prompt, sampling, deliver, cache_salt)
        if len(prompt) > self._longest_paged:
            return self.unpaged.submit(prompt, sampling, deliver, cache_salt)
        sampler = Sampler(sampling, self._grammars)
        return self._start_crossing(Prompt(tokens=prompt, cache_salt=cache_salt), sampler, deliver)

    def _start_crossing(
        self, prompt: Prompt, sampler: Sampler, deliver: Deliver
    ) -> Callable[[], None]:
        """Starts a sequence on the paged engine, and moves it if it outgrows that."""
        answer: list[int] = []
        lock = threading.Lock()
        is_aborted = False
        abort_in_engine: Callable[[], None]

        def watch(delivery: TokenDelivery | BaseException) -> None:
            nonlocal abort_in_engine
            deliver(delivery)
            if isinstance(delivery, BaseException) or delivery.finish_reason:
                return
            answer.extend(delivery.ids)
            if len(prompt.tokens) + len(answer) > self._longest_paged:
                with lock:
                    abort_in_engine()
                    if not is_aborted:
                        abort_in_engine = self.unpaged.resume(prompt, answer, sampler, deliver)

        def abort() -> None:
            nonlocal is_aborted
            with lock:
                is_aborted = True
                abort_in_engine()

        with lock:
            abort_in_engine = self.paged.start(prompt, sampler.sampling, watch, sampler).abort
        return abort

    @property
    def alive(self) -> bool:
        return self.paged.alive and self.unpaged.alive

    @property
    def components(self) -> dict[str, Any]:
        return self.paged.components

    def effective(self) -> Mapping[str, Any]:
        longest = max(self._longest_paged, self.unpaged.effective()["max_model_len"])
        return {**self.paged.effective(), "max_model_len": longest}

    def explain(self) -> list[str]:
        return [*self.paged.explain(), *self.unpaged.explain()]

    def sleep(self, stage: object) -> Callable[[], None]:
        with self._cores.turn():
            self.unpaged.turns.drop_ended()
            return self.paged.sleep(stage)

    def close(self) -> None:
        self.paged.close()
        self.unpaged.close()
