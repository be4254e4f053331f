"""Runs a stock causal language model on several sequences at once, with a paged KV cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from omni_core.api import CacheLayout, InputError, PagedAttention, Problem, RmsNormalization
from omni_core.integrations.patch import Patch, Routing
from omni_core.internals.attention_interface import swap_attention_implementation
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.selection import Choice, Selector

KV_BLOCK_TOKENS = PagedAttention.BLOCK
"""The number of tokens in one block of the KV cache."""

_IMPLEMENTATION = "omni_paged"
_IGNORED_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "output_attentions", "dropout"}
_MAX_CACHED_CHOICES = 4096

_ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
"""The function that attends for the forward that is running."""


class SequenceChunk(NamedTuple):
    """Holds the tokens of one sequence that a step computes: a chunk of prefill, or one token."""

    tokens: Sequence[int]
    position: int
    """The position of the first of them in the sequence."""
    blocks: Sequence[int]
    """The sequence's blocks in the KV cache."""
    is_last: bool
    """Whether they end the sequence so far, so that the last one's logits are wanted."""


@dataclass
class DecoderStep:
    """Holds the inputs of one forward pass, with all sequences' new tokens packed in one row."""

    tokens: Tensor
    positions: Tensor
    """Each token's position in its sequence."""
    sequences: Tensor
    """Each token's row of `blocks`."""
    blocks: Tensor
    """The block table: a row of blocks of the KV cache for each sequence."""
    logit_indices: Tensor
    """The indices of the tokens whose logits are wanted."""
    embeddings: Tensor | None = None
    """Used in place of the tokens' embeddings. This field and the next two are for a `Backbone`."""
    rope: Tensor | None = None
    """The positions for multimodal RoPE, as [3, 1, tokens]."""
    deepstack: tuple[Tensor, Sequence[Tensor]] | None = None
    """A mask of tokens, and what is added to them after each of the first layers."""
    longest: int = 0
    """The length that the longest sequence has after this step."""

    @classmethod
    def of(cls, pieces: Sequence[SequenceChunk], device: torch.device) -> Self:
        """Packs the new tokens of several sequences."""
        token_rows = []
        logit_indices = []
        block_table = np.zeros((len(pieces), max(len(piece.blocks) for piece in pieces)), np.int32)
        for sequence, piece in enumerate(pieces):
            for position, token in enumerate(piece.tokens, piece.position):
                token_rows.append((token, position, sequence))
            if piece.is_last:
                logit_indices.append(len(token_rows) - 1)
            block_table[sequence, : len(piece.blocks)] = piece.blocks
        tokens, positions, sequences = np.array(token_rows, np.int32).T.copy()
        arrays = (tokens, positions, sequences, block_table, np.array(logit_indices, np.int64))
        on_device: list[Any] = [torch.from_numpy(array).to(device) for array in arrays]
        step = cls(*on_device)
        step.longest = int(positions.max()) + 1
        return step


class KvLayer(NamedTuple):
    """Describes the keys and values of one attention call of a model."""

    key_heads: int
    head_dim: int
    window: int | None
    """The length of its sliding window, if it has one."""


class Decoder:
    """Runs a model's stock forward, with paged attention behind transformers' interface."""

    def __init__(self, model: Any, selector: Selector, dtype: torch.dtype) -> None:
        _register_with_transformers()
        self.model = model
        self.selector = selector
        self.dtype = dtype
        self.device = selector.platform.device()
        self.hidden_layer: int | None = getattr(model, "hidden_layer", None)
        """The layer whose hidden states are kept, if the model is a `Backbone` that names one."""
        self.hidden: Any = None
        """That layer's states in the last step, as [tokens, width]."""
        self.layout = CacheLayout()
        self.caches: list[tuple[Tensor, Tensor]] = []
        """Each layer's keys and values."""
        self.patch = _KernelCounts(model, "", Routing(selector.backend.name))
        self.patch.attach()
        self._choices: dict[object, Choice] = {}
        self.layers = self._measure_layers()

    @property
    def block_bytes(self) -> int:
        """The memory that one block takes, over all layers and with its hidden states."""
        values_per_token = sum(2 * layer.key_heads * layer.head_dim for layer in self.layers)
        return (values_per_token + self._hidden_width) * KV_BLOCK_TOKENS * self.dtype.itemsize

    @property
    def _hidden_width(self) -> int:
        return 0 if self.hidden_layer is None else int(self.model.config.hidden_size)

    def allocate(self, blocks: int) -> None:
        """Makes a KV cache of so many blocks. On a CPU, a block takes memory only once used."""
        empty = partial(torch.empty, dtype=self.dtype, device=self.device)
        self.caches = [
            (
                empty(blocks, heads, head_dim, KV_BLOCK_TOKENS),
                empty(blocks, heads, KV_BLOCK_TOKENS, head_dim),
            )
            for heads, head_dim, _ in self.layers
        ]
        self.hidden_cache = empty(blocks, KV_BLOCK_TOKENS, self._hidden_width)

    def keep_hidden(self, step: DecoderStep) -> None:
        """Stores the last step's hidden states beside its keys, where a later prompt finds both."""
        blocks = step.blocks[step.sequences, step.positions // KV_BLOCK_TOKENS]
        self.hidden_cache[blocks, step.positions % KV_BLOCK_TOKENS] = self.hidden

    def kept_hidden(self, blocks: Sequence[int], start: int, stop: int) -> Tensor:
        """Returns a copy of the stored hidden states, for those positions of a sequence."""
        covering_blocks = list(blocks[start // KV_BLOCK_TOKENS : math.ceil(stop / KV_BLOCK_TOKENS)])
        states = self.hidden_cache[covering_blocks].flatten(0, 1)
        return states[start % KV_BLOCK_TOKENS :][: stop - start].clone()

    def __call__(self, step: DecoderStep) -> Tensor:
        """Runs a step, and returns the logits of its wanted tokens."""
        return self._forward(step, partial(self.attend, step, iter(self.caches)))

    def attend(
        self,
        step: DecoderStep,
        caches: Iterator[tuple[Tensor, Tensor]],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        **options: Any,
    ) -> Tensor:
        """Adds the new keys and values to the next layer's cache, and attends over that cache."""
        key_cache, value_cache = next(caches)
        call = PagedAttention(
            input=query,
            key=key,
            value=value,
            key_cache=key_cache,
            value_cache=value_cache,
            blocks=step.blocks,
            sequences=step.sequences,
            positions=step.positions,
            **options,
        )
        return self.apply(call, call.window)

    def apply(self, call: Fused, variant: object = None) -> Tensor:
        """Runs an operator on the kernel that was chosen for the first such call.

        Layers are alike, so one choice serves every call with this operator and input shape.
        `variant` is whatever else may need another kernel, such as a linear layer's weight format.
        """
        key = call.operator, variant, call.input.shape
        choice = self._choices.get(key)
        if choice is not None:
            output = choice.function(call)
        else:
            if len(self._choices) >= _MAX_CACHED_CHOICES:
                self._choices.clear()
            output, choice = self.selector.run(decoding_problem(call), None, lambda kernel: call)
            self._choices[key] = choice
        self.patch.routes[choice.route] += 1
        return output

    def normalize(self, norm: Any, x: Tensor) -> Tensor:
        """Runs one of the model's RMSNorm layers."""
        epsilon = norm.variance_epsilon
        return self.apply(
            RmsNormalization(input=x, epsilon=epsilon, weight=norm.weight, dtype=x.dtype)
        )

    def _forward(self, step: DecoderStep, attend: Callable[..., Tensor]) -> Tensor:
        inputs: dict[str, Any] = {
            "position_ids": step.positions[None].long() if step.rope is None else step.rope
        }
        if step.embeddings is None:
            inputs["input_ids"] = step.tokens[None].long()
        else:
            inputs["inputs_embeds"] = step.embeddings[None]
        if step.deepstack:
            mask, additions = step.deepstack
            inputs |= {"visual_pos_masks": mask[None], "deepstack_visual_embeds": additions}
        token = _ATTEND.set(attend)
        previous = swap_attention_implementation(self.model.config, _IMPLEMENTATION)
        try:
            output = self.model(**inputs, use_cache=False, logits_to_keep=step.logit_indices)
        finally:
            swap_attention_implementation(self.model.config, previous)
            _ATTEND.reset(token)
        self.hidden = getattr(output, "hidden", None)
        logits: Tensor = output.logits[0]
        return logits

    def _measure_layers(self) -> list[KvLayer]:
        """Describes the model's attention calls, by running it on one token."""
        layers = []

        def record(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            layers.append(KvLayer(key.shape[1], key.shape[2], options["window"]))
            return query

        one_token = SequenceChunk(tokens=[0], position=0, blocks=[0], is_last=True)
        self._forward(DecoderStep.of([one_token], self.device), record)
        return layers


class _KernelCounts(Patch):
    """Holds a decoder's counts where `explain` looks for them. It replaces no forward."""

    operator = "paged_attention"


def decoding_problem(call: Fused) -> Problem:
    """Returns a call's problem, for which a kernel that no batch can affect is preferred."""
    return fused_problem(call)._replace(prefers_invariance=True)


def unsupported_model_error(reason: str) -> InputError:
    """Returns the error for a model that the embedded engine cannot run."""
    return InputError(
        f"The embedded engine cannot run this model: {reason}. Install `omni-core[vllm]` and set "
        "`engine: vllm`, or call the model yourself, after optimize()."
    )


@cache
def _register_with_transformers() -> None:
    from transformers import AttentionInterface

    # No mask function has this name, so transformers builds no mask.
    AttentionInterface.register(_IMPLEMENTATION, _paged_attention)


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes a call from transformers' attention interface, and passes it to the running decoder."""
    extra_tensors = [
        name
        for name, argument in others.items()
        if isinstance(argument, Tensor) and name not in _IGNORED_ARGUMENTS
    ]
    if extra_tensors:
        raise unsupported_model_error(f"its attention has {extra_tensors}")
    if attention_mask is not None or key.shape != value.shape:
        raise unsupported_model_error("its attention has a mask, or values unlike its keys")
    tokens_first = (x[0].transpose(0, 1) for x in (query, key.to(query), value.to(query)))
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    output = _ATTEND.get()(*tokens_first, scale=scale, window=sliding_window, softcap=softcap)
    return output[None], None
