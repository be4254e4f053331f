"""The embedding stage: it turns each text of a request into a vector."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from queue import Empty
from typing import Any

import numpy as np
import torch

from omni_core.api import (
    Chunk,
    Embedding,
    InputError,
    MemoryEstimate,
    Notice,
    OmniError,
    Platform,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.sizes import skeleton_bytes
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.parking import ParkedTensors
from omni_core.kernels.selection import selector_of
from omni_core.options.embed import EmbedOptions
from omni_core.stages.embed.batcher import EmbeddingBatcher, EmbeddingJob, Vectors
from omni_core.stages.embed.checkpoint import EmbeddingCheckpoint
from omni_core.stages.embed.model import EmbeddingModel, token_limit
from omni_core.stages.embed.tokens import TextTokenizer, TokenizedText
from omni_core.weights.quantized.conversion import as_if_quantized
from omni_core.weights.quantized.selection import choose_layers

_DEFAULT_MAX_REQUESTS = 64
_CPU_STEP_TOKENS = 512
_ACCELERATOR_STEP_TOKENS = 16_384
_STATES_PER_TOKEN = 16
"""A layer holds about this many vectors of the model's width for each token."""
_POLL_SECONDS = 0.1
_SMALLEST_NORM = 1e-12


class EmbedStage(Stage):
    """An EmbedStage gives the vectors that sentence-transformers would."""

    takes = (Text,)
    makes = Embedding
    options_model = EmbedOptions

    def __init__(self, setup: StageSetup) -> None:
        config = StageConfig.from_spec(setup)
        settings = config.settings
        checkpoint = open_model(
            config.model or "",
            settings.revision,
            lambda repository: EmbeddingCheckpoint(repository, settings).download(),
        )
        tokenizer = checkpoint.load_tokenizer()
        self._step_tokens = _step_tokens(config, setup.platform)
        model = EmbeddingModel(checkpoint, settings, selector_of(setup), self._step_tokens)
        limit = token_limit(checkpoint, model.stock, tokenizer, config.values.get("max_model_len"))
        self._tokenizer = TextTokenizer(tokenizer, checkpoint.steps, limit)
        self._dimensions = model.head.dimensions
        self._default_dimensions = min(
            self._dimensions, checkpoint.steps.prompts.truncate_dim or self._dimensions
        )
        self._model: Any = model
        self._batcher: Any = EmbeddingBatcher(model, setup.cores, self._step_tokens)
        self.components = {"model": model.stock}
        self.concurrency = config.values.get("max_num_seqs") or _DEFAULT_MAX_REQUESTS

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        _open_checkpoint(StageConfig.from_spec(spec))

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)
        checkpoint = _open_checkpoint(config)
        skeleton, dtype = checkpoint.skeleton(), getattr(torch, config.settings.dtype)
        quantization = config.settings.quantization_on_load
        with as_if_quantized(choose_layers(quantization, {type(skeleton).__name__: skeleton})):
            weight_bytes = skeleton_bytes(skeleton, dtype)
        longest_text = (
            config.values.get("max_model_len")
            or checkpoint.steps.transformer.max_seq_length
            or getattr(checkpoint.config, "max_position_embeddings", 0)
        )
        tokens = max(_step_tokens(config, platform), longest_text)
        states = tokens * _STATES_PER_TOKEN * checkpoint.config.hidden_size
        return MemoryEstimate(
            weight_bytes=weight_bytes,
            working_bytes=states * dtype.itemsize,
            remedy="choose a smaller model, or lower `max_num_batched_tokens` and `max_model_len`",
        )

    def check(self, request: Request) -> None:
        options = EmbedOptions.parse(request.options)
        if request.n != 1:
            raise InputError("A text has only one vector. Leave out `n`.")
        if request.input is not None:
            raise InputError("An embedding model reads only text. Give a prompt, or `texts`.")
        if (options.dimensions or 0) > self._dimensions:
            raise InputError(
                f"`dimensions` is {options.dimensions}, and the model's vectors have "
                f"{self._dimensions}. Ask for no more than that."
            )
        prompt = self._tokenizer.prompt_named(options.prompt_name)
        if request.upstream is None:
            self._tokenizer.check(_texts_of(request, options), prompt, options.truncate)
        elif options.texts is not None:
            raise InputError("This stage embeds what an earlier one writes. Leave out `texts`.")

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        options = EmbedOptions.parse(request.options)
        prompt = self._tokenizer.prompt_named(options.prompt_name)
        texts: list[TokenizedText] = []
        for some in self._tokenizer.tokenize(_texts_of(request, options), prompt, options.truncate):
            texts += some
            emit(Chunk())
        if cut := sum(text.is_cut for text in texts):
            limit = self._tokenizer.max_tokens
            message = f"{cut} of {len(texts)} texts had over {limit} tokens, and lost the rest."
            emit(Notice(code="input_truncated", message=message))
        with self._batcher.running(texts) as job:
            for _ in texts:
                index, vector = _next_vector(job, emit)
                vector = self._shortened(vector, options.dimensions)
                emit(Embedding(sample=index, vector=vector, prompt_tokens=len(texts[index].ids)))

    def effective(self) -> Mapping[str, Any]:
        return {
            "dtype": str(self._model.stock.dtype).removeprefix("torch."),
            "device": self._model.platform.device_type,
            "dimensions": self._default_dimensions,
            "max_model_len": self._tokenizer.max_tokens,
            "max_num_batched_tokens": self._step_tokens,
            "max_num_seqs": self.concurrency,
        }

    def explain(self) -> Sequence[str]:
        head = self._model.head
        length = "normalized" if head.normalizes else "not normalized"
        pooling = f"Pooling: {', '.join(head.modes)}. {head.dimensions} dimensions, {length}."
        return [pooling, self._model.encoder.description]

    def sleep(self) -> Callable[[], None]:
        with self._batcher.stepping:
            return ParkedTensors(self._model, self._model.platform).restore

    def close(self) -> None:
        if self._batcher is not None:
            self._batcher.close()
        self._batcher = self._model = None
        self.components = {}

    def _shortened(self, vector: Vectors, dimensions: int | None) -> Vectors:
        """Returns a vector's first numbers. A unit vector stays one if the request cuts it."""
        if dimensions is None:
            return vector[: self._default_dimensions]
        vector = vector[:dimensions]
        if self._model.head.normalizes and dimensions < self._dimensions:
            return vector / np.float32(max(float(np.linalg.norm(vector)), _SMALLEST_NORM))
        return vector


def _open_checkpoint(config: StageConfig) -> EmbeddingCheckpoint:
    read = partial(EmbeddingCheckpoint, settings=config.settings)
    return open_model(config.model or "", config.settings.revision, read)


def _step_tokens(config: StageConfig, platform: Platform) -> int:
    default = _CPU_STEP_TOKENS if platform.device_type == "cpu" else _ACCELERATOR_STEP_TOKENS
    return config.values.get("max_num_batched_tokens") or default


def _texts_of(request: Request, options: EmbedOptions) -> Sequence[str]:
    if request.prompt is not None and options.texts is not None:
        raise InputError("There is a prompt, and `texts` too. Give only one of them.")
    if request.prompt is not None:
        return [request.prompt]
    if options.texts is None:
        raise InputError("There is no text to embed. Give a prompt, or `texts`.")
    return options.texts


def _next_vector(job: EmbeddingJob, emit: Callable[[Chunk], None]) -> tuple[int, Vectors]:
    """Waits for a vector, and meanwhile lets the request be cancelled."""
    while True:
        try:
            outcome = job.outcomes.get(timeout=_POLL_SECONDS)
        except Empty:
            emit(Chunk())
            continue
        if isinstance(outcome, Exception):
            raise outcome
        if not np.isfinite(outcome[1]).all():
            raise OmniError(
                f"The vector of text {outcome[0]} is not finite. If the model runs in float16, "
                "give it `dtype: bfloat16` or `float32`."
            )
        return outcome
