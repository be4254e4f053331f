"""Runs a Whisper model's weights on our operators: the encoder, and a paged, replayed decoder."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from omni_core.api import PagedAttention, PagedBatch, Problem
from omni_core.integrations.decoding.decoder import Decoder, KvLayer
from omni_core.integrations.decoding.division import Segments
from omni_core.integrations.decoding.products import Product
from omni_core.integrations.decoding.steps import DecoderStep, SequenceChunk
from omni_core.kernels.attention import AttentionRequest
from omni_core.kernels.fused import Fused, fused_problem
from omni_core.kernels.selection import Selector
from omni_core.weights.memory.heap import short_lived_like

_KERNEL_WIDTH = 3  # Of both of the encoder's convolutions.
_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000


class _Block(NamedTuple):
    """Holds the products of self-attention and the MLP, which every layer of both halves has."""

    qkv: Product
    attention_output: Product
    expand: Product
    contract: Product

    @classmethod
    def of(cls, layer: Any) -> Self:
        attention = layer.self_attn
        projections = [attention.q_proj, attention.k_proj, attention.v_proj]
        return cls(
            Product(projections, layer.self_attn_layer_norm),
            Product([attention.out_proj]),
            Product([layer.fc1], layer.final_layer_norm, "gelu"),
            Product([layer.fc2]),
        )

    def feed_forward(self, decoder: Decoder, x: Tensor) -> Tensor:
        return self.contract(decoder, self.expand(decoder, x), residual=x)


class _CrossAttention(NamedTuple):
    """Holds the products with which a decoder layer attends to the audio."""

    query: Product
    key_and_value: Product
    output: Product

    @classmethod
    def of(cls, layer: Any) -> Self:
        attention = layer.encoder_attn
        return cls(
            Product([attention.q_proj], layer.encoder_attn_layer_norm),
            Product([attention.k_proj, attention.v_proj]),
            Product([attention.out_proj]),
        )


class WhisperModel(Decoder):
    """A WhisperModel encodes windows of audio, and decodes text for several of them in one step.

    Each window's keys and values lie in a slot of the audio cache, which is paged like the text's.
    """

    def __init__(
        self, model: Any, selector: Selector, dtype: torch.dtype, attention: str | None
    ) -> None:
        """`attention` names the kernel for the encoder's attention, or None for the best one."""
        config, encoder, decoder = model.config, model.model.encoder, model.model.decoder
        self.audio_positions: int = config.max_source_positions
        self.text_positions: int = config.max_target_positions
        self._attention_kernel = attention
        self._convolutions = [_as_product(encoder.conv1), _as_product(encoder.conv2)]
        self._encoder_blocks = [_Block.of(layer) for layer in encoder.layers]
        self._decoder_blocks = [_Block.of(layer) for layer in decoder.layers]
        self._cross_attentions = [_CrossAttention.of(layer) for layer in decoder.layers]
        self._head = Product([model.proj_out], decoder.layer_norm)
        self.alignment_heads = _alignment_heads(model)
        """The layer and head of each cross-attention that follows the speech, in rising order."""
        self._alignment_layers = sorted({layer for layer, _ in self.alignment_heads})
        self.audio_cache_dtype = dtype
        self._audio_caches: list[tuple[Tensor, Tensor]] = []
        super().__init__(model, selector, dtype, replays=True)

        self._slot_blocks = math.ceil(self.audio_positions / self.layout.block_tokens)
        heads = self.layers[0].heads
        places = [self._alignment_layers.index(i) * heads + h for i, h in self.alignment_heads]
        self._alignment_places = torch.tensor(places, device=self.device)
        # A step has at most this many tokens, each of which sees all of its window.
        most_tokens = max(
            self.text_positions, *selector.platform.decoding_sizes().graph_batch_sizes
        )
        self._counting = torch.arange(most_tokens + 1, dtype=torch.int32, device=self.device)
        self._audio_lengths = torch.full_like(self._counting, self.audio_positions)
        self._last_audio_positions = self._audio_lengths - 1
        self._audio_blocks = torch.empty(0)

    def allocate_audio(self, slots: int) -> None:
        """Makes the cache for so many windows. On a CPU, a slot takes memory only once used."""
        layer = self.layers[0]
        shapes = self.layout.shapes(slots * self._slot_blocks, layer.heads, layer.head_dim)

        def blank(shape: torch.Size) -> Tensor:
            if self.device.type == "cpu":  # Huge pages are quicker to fill and to read.
                return short_lived_like(torch.empty(shape, device="meta"), self.audio_cache_dtype)
            return torch.zeros(shape, dtype=self.audio_cache_dtype, device=self.device)

        self._audio_caches = [(blank(shapes[0]), blank(shapes[1])) for _ in self.layers]

    def release(self) -> None:
        super().release()
        self._audio_caches = []

    def blocks_of(self, slot: int) -> range:
        """Returns the blocks of the audio cache that hold the window in a slot."""
        return range(slot * self._slot_blocks, (slot + 1) * self._slot_blocks)

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies blocks of the text's KV cache, for beams that have branched."""
        indices = self.selector.platform.upload(torch.tensor([sources, targets]))
        for cache in chain.from_iterable(self.caches):
            cache.index_copy_(0, indices[1], cache.index_select(0, indices[0]))

    def encode(self, features: Tensor, slot: int) -> None:
        """Encodes a window's spectrogram, [frames, mel bins], into a slot of the audio cache."""
        self._forget_retired_kernels()
        encoder = self.model.model.encoder
        x = self.selector.platform.upload(features).to(self.dtype)
        first, second = self._convolutions
        x = first(self, _patches(x, stride=1))
        x = second(self, _patches(x, stride=2), residual=encoder.embed_positions.weight)
        for block in self._encoder_blocks:
            x = block.attention_output(self, self._attend_to_all(*block.qkv.each(self, x)), x)
            x = block.feed_forward(self, x)
            if self.dtype is torch.float16:  # Large models overflow, so the stock layer does this.
                x = x.clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT)
        x = encoder.layer_norm(x)
        for layer, attention in enumerate(self._cross_attentions):
            projected = attention.key_and_value.each(self, x)
            for cache, rows in zip(self._slot_of(layer, slot), projected, strict=True):
                _fill_blocks(cache, rows.unflatten(1, cache.shape[2:]))

    def decode(
        self, pieces: Sequence[SequenceChunk], audio: Sequence[Sequence[int]], replay: bool = True
    ) -> Tensor:
        """Runs a step in which each piece attends to its row of `audio`, and returns the logits."""
        rows = [row for piece, row in zip(pieces, audio, strict=True) for _ in piece.tokens]
        table = torch.tensor(list(chain.from_iterable(rows)), dtype=torch.int32)
        self._audio_blocks = self.selector.platform.upload(table).view(len(rows), -1)
        step = self.step_of(pieces)
        return self(step) if replay else self.forward(step)

    def alignment_queries(self) -> Tensor:
        """Returns the alignment heads' queries in the last step, as [tokens, heads, dim]."""
        return torch.cat(self.hidden, dim=1).index_select(1, self._alignment_places)

    def alignment_keys(self, slot: int, positions: int) -> Tensor:
        """Returns the alignment heads' first keys for a window, as [heads, positions, dim]."""
        keys = [self._slot_of(layer, slot)[0][:, :, head] for layer, head in self.alignment_heads]
        return torch.stack(keys).flatten(1, 2)[:, :positions]

    def problem_of(self, call: Fused) -> Problem:
        if len(call.input) >= self.audio_positions:  # The encoder takes each window by itself.
            return fused_problem(call)
        return super().problem_of(call)

    def inputs_of(self, step: DecoderStep) -> Sequence[Tensor]:
        """Returns the embeddings, and each token's blocks of the audio cache."""
        decoder = self.model.model.decoder
        x = decoder.embed_tokens(step.tokens).to(self.dtype)
        return x + decoder.embed_positions.weight.index_select(
            0, step.positions
        ), self._audio_blocks

    def segments(self, step: DecoderStep, inputs: Sequence[Tensor]) -> Segments:
        yield from ()  # It is never divided among ranks.
        x, audio_blocks = inputs
        caches = iter(self.caches)
        audio = self._audio_batch(audio_blocks)
        shape = (len(x), self.layers[0].heads, self.layers[0].head_dim)
        self.hidden = []
        for layer, block in enumerate(self._decoder_blocks):
            query, key, value = (part.view(shape) for part in block.qkv.each(self, x))
            attended = self.attend(step, caches, query, key, value, scale=shape[2] ** -0.5)
            x = block.attention_output(self, attended.flatten(1), x)

            cross_attention = self._cross_attentions[layer]
            query = cross_attention.query(self, x).view(shape)
            if layer in self._alignment_layers:
                self.hidden.append(query)
            x = cross_attention.output(self, self._attend_to_audio(layer, query, audio), x)
            x = block.feed_forward(self, x)
        return self._head(self, x if step.is_decode else x[step.logit_indices])

    def _attend_to_all(self, *query_key_value: Tensor) -> Tensor:
        heads = self.model.config.encoder_attention_heads
        query, key, value = (x.unflatten(1, (heads, -1))[None] for x in query_key_value)
        request = AttentionRequest(query, key, value, False, None, None, None, None)
        output, choice = request.run(self.selector, self._attention_kernel)
        self.patch.count(choice.route)
        return output[0].flatten(1)

    def _audio_batch(self, blocks: Tensor) -> PagedBatch:
        """Describes cross-attention, in which each token is a sequence of its own."""
        tokens = len(blocks)
        return PagedBatch(
            blocks=blocks,
            offsets=self._counting[: tokens + 1],
            lengths=self._audio_lengths[:tokens],
            slots=self._counting[:0],
            host_offsets=range(tokens + 1),
            host_lengths=[self.audio_positions] * tokens,
        )

    def _attend_to_audio(self, layer: int, query: Tensor, audio: PagedBatch) -> Tensor:
        key_cache, value_cache = self._audio_caches[layer]
        call = PagedAttention(
            input=query,
            key=query[:0],
            value=query[:0],
            key_cache=key_cache,
            value_cache=value_cache,
            blocks=audio.blocks,
            sequences=self._counting[: len(query)],
            positions=self._last_audio_positions[: len(query)],
            scale=query.shape[2] ** -0.5,
            layout=self.layout,
            batch=audio,
        )
        return self.apply(call, "read_only").flatten(1)

    def _slot_of(self, layer: int, slot: int) -> list[Tensor]:
        """Returns views of a window's keys and values, as [blocks, block_tokens, heads, dim]."""
        blocks = slice(slot * self._slot_blocks, (slot + 1) * self._slot_blocks)
        return [cache[blocks] for cache in self.layout.by_token(*self._audio_caches[layer])]

    def _can_capture(self, step: DecoderStep) -> bool:
        return True

    def _measure_layers(self) -> list[KvLayer]:
        config = self.model.config
        heads = config.decoder_attention_heads
        return [KvLayer(heads, heads, config.d_model // heads, None)] * config.decoder_layers


def _alignment_heads(model: Any) -> list[tuple[int, int]]:
    """Returns the heads that the model names, or else all of those in its later layers.

    A distilled model's config may name its teacher's heads, which it does not have.
    """
    layers, heads = model.config.decoder_layers, model.config.decoder_attention_heads
    named = getattr(model.generation_config, "alignment_heads", None)
    if named and all(layer < layers and head < heads for layer, head in named):
        return sorted((layer, head) for layer, head in named)
    return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]


def _as_product(convolution: nn.Conv1d) -> Product:
    """Returns a convolution and its GELU as a product with the rows that `_patches` gives."""
    weight = convolution.weight.detach().transpose(1, 2).flatten(1)
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bias = convolution.bias  # type: ignore[assignment]
    return Product([layer], activation="gelu")


def _patches(x: Tensor, stride: int) -> Tensor:
    """Returns a row for each output frame of a convolution, which has its input frames in turn."""
    channels = x.shape[1]
    padded = functional.pad(x, (0, 0, 1, 1)).flatten()
    return padded.unfold(0, _KERNEL_WIDTH * channels, stride * channels).contiguous()


def _fill_blocks(blocks: Tensor, tokens: Tensor) -> None:
    """Copies [tokens, heads, dim] to [blocks, block_tokens, heads, dim], and zeroes the rest."""
    whole, left_over = divmod(len(tokens), blocks.shape[1])
    blocks[:whole] = tokens[: len(tokens) - left_over].unflatten(0, (whole, blocks.shape[1]))
    if left_over:
        blocks[whole, :left_over] = tokens[-left_over:]
        blocks[whole, left_over:].zero_()
