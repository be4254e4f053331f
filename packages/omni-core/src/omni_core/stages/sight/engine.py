"""Runs an image-text-to-text model on the paged engine, on transformers' own cache, or on both."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from omni_core.api import Cores, OmniError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.decoder import NotPageableError
from omni_core.integrations.routing import route
from omni_core.kernels.selection import Selector
from omni_core.stages.sight.caches import divide_caches
from omni_core.stages.sight.features import cache_features
from omni_core.stages.sight.loading import parts_beside
from omni_core.stages.sight.paging import plan_paging, widen_weights
from omni_core.stages.sight.processor import prompt_tokens_of
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Deliver, Engine, Prompt, Sampling
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.handover import ExclusiveCores
from omni_core.stages.text.unpaged import UnpagedEngine


class SightEngine(Engine):
    """A SightEngine gives each request to the fastest engine that computes it as the model does.

    Text goes to the paged engine wherever that can hold the language model. So do pictures, unless
    they need more than embeddings and positions, such as a mask or cross-attention.
    """

    def __init__(
        self,
        config: StageConfig,
        model: Any,
        probe: Mapping[str, Any] | None,
        selector: Selector,
        cores: Cores,
        grammars: GrammarCompiler | None,
    ) -> None:
        """`probe` is the processor's output for some picture, if pictures are read."""
        self.model = model
        self._cores = cores
        self._dtype = getattr(torch, config.settings.dtype)
        self._device = selector.platform.device()
        paging = plan_paging(model, probe and self._on_device(probe), config, selector)
        self._embedder = paging.embedder
        self.paged: EmbeddedEngine | None = None
        self.unpaged: UnpagedEngine | None = None
        needs_unpaged = bool(paging.reason)
        paged_config = unpaged_config = config
        if paging.decoder and needs_unpaged:
            paged_config, unpaged_config = divide_caches(config, model, paging.decoder)
            cores = ExclusiveCores(cores)  # Each sets the model's attention function as it runs.
        self._engine_cores = cores
        if paging.decoder:
            self.paged = EmbeddedEngine(
                paged_config, paging.decoder, selector, cores, grammars=grammars
            )
            towers = dict(parts_beside(model, paging.decoder.model))
            self._components = {"model": paging.decoder.model, **towers}
        else:
            towers = dict(parts_beside(model, model.get_decoder()))
            self._components = {"model": model}
        try:
            if needs_unpaged:
                widen_weights(model, self._dtype)
                self.unpaged = UnpagedEngine(
                    unpaged_config, model, selector, cores, paging.reason, grammars=grammars
                )
            for tower in towers.values():
                route(tower, config.settings)
        except BaseException:
            self.close()
            raise
        if model.get_decoder() is not model:  # Otherwise a LoRA cannot be kept out of the tower.
            cache_features(model)
        lengths = [engine.effective()["max_model_len"] for engine in self._engines]
        self.longest_with_pictures: int = min(lengths)
        """The longest sequence that has pictures. It is shorter than text's if its cache is."""
        self.needs_picture = self.paged is None and not self._answers_text()
        """Whether the model cannot answer text alone, as a captioning model cannot."""

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        deliver: Deliver,
        cache_salt: str | None = None,
    ) -> Callable[[], None]:
        return self._engines[0].submit(prompt, sampling, deliver, cache_salt)

    def prompt_of(self, inputs: Mapping[str, Any], poll: Callable[[], None]) -> Prompt:
        """Returns the prompt for a processor's output. It may run the vision tower.

        It calls `poll` between the tower's layers, and that may raise to stop it.
        """
        inputs = self._on_device(inputs)
        if self._embedder is None:
            vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
            tokens = [token if token < vocabulary else -1 for token in prompt_tokens_of(inputs)]
            return Prompt(tokens=tokens or [-1], model_inputs=inputs)

        def pause() -> None:
            with self._cores.aside():
                poll()

        try:
            with self._cores.turn():
                return self._embedder(inputs, pause)
        except NotPageableError as error:
            raise OmniError(
                f"This picture cannot go to the paged engine, since {error.reason}. Please report "
                "the model, and use `engine: vllm` meanwhile."
            ) from error

    def start(self, prompt: Prompt, sampling: Sampling, deliver: Deliver) -> Callable[[], None]:
        """Starts an answer to a result of `prompt_of`, and returns the function that aborts it."""
        engine = self.paged if prompt.model_inputs is None else self.unpaged
        assert engine is not None
        room = self.longest_with_pictures - len(prompt.tokens)
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        return engine.start(prompt, sampling, deliver).abort

    @property
    def alive(self) -> bool:
        return all(engine.alive for engine in self._engines)

    @property
    def components(self) -> dict[str, Any]:
        return self._components

    @property
    def cause_of_death(self) -> str | None:
        return next(filter(None, (engine.cause_of_death for engine in self._engines)), None)

    def effective(self) -> Mapping[str, Any]:
        return self._engines[0].effective()

    def explain(self) -> list[str]:
        if self.paged and self.unpaged:
            return [
                *(f"for text alone, {line}" for line in self.paged.explain()),
                *(f"for pictures, {line}" for line in self.unpaged.explain()),
                f"with pictures, a sequence has {self.longest_with_pictures} tokens at most",
            ]
        lines = self._engines[0].explain()
        if self._embedder is None:
            return lines
        return ["pictures: their embeddings go to the paged engine, as text does", *lines]

    def sleep(self, stage: object) -> Callable[[], None] | None:
        if not (self.paged and self.unpaged):
            return self._engines[0].sleep(stage)
        with self._engine_cores.turn():
            self.unpaged.turns.drop_ended()
            return self.paged.sleep(stage)

    def close(self) -> None:
        for engine in self._engines:
            engine.close()

    @property
    def _engines(self) -> list[EmbeddedEngine | UnpagedEngine]:
        """Returns those that run, with the one that takes text first."""
        return [engine for engine in (self.paged, self.unpaged) if engine is not None]

    def _answers_text(self) -> bool:
        ids = torch.tensor([[3, 1, 4]], device=self._device)
        try:
            self.model.generate(input_ids=ids, attention_mask=ids > 0, max_new_tokens=1)
        except Exception:  # Each model misses its pixels in its own way.
            return False
        return True

    def _on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        from transformers import BatchFeature

        return dict(BatchFeature(dict(inputs)).to(device=self._device, dtype=self._dtype))
