"""Estimates a language model's KV cache and the memory of its steps, from its configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from omni_core.kernels.reference_decoding import scratch_elements

_BYTES_PER_SCORE = 8  # A float32 score and its softmax.
_SAMPLING_BYTES_PER_LOGIT = 40
"""Float32 logits, weights and noise, and for `top_p` a sort with int64 indices and sums."""
_NOISE_TABLE_BYTES = 2**23  # The sampler keeps this much on the device.
_LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")

DEFAULT_CONTEXT_LENGTH = 2048
"""The default `max_model_len` of a model that states no limit."""


def context_length(config: Any) -> int | None:
    """Returns the most tokens that a language model has positions for, if its config says."""
    stated = max(_size(config, *_LENGTH_NAMES), 0)
    for rope in rope_settings(config):
        # Qwen2.5's users add YaRN to its config, and leave `max_position_embeddings` as it was.
        if rope.get("rope_type") == "yarn":
            original = rope.get("original_max_position_embeddings") or stated
            stated = max(stated, int(original * (rope.get("factor") or 1)))
    return stated or None


def longrope_length(config: Any) -> int | None:
    """Returns the length past which LongRoPE changes every position's angle, if it is in use."""
    ropes = [rope for rope in rope_settings(config) if rope.get("rope_type") == "longrope"]
    lengths = [rope.get("original_max_position_embeddings") for rope in ropes]
    return min(filter(None, lengths), default=None)


def rope_settings(config: Any) -> list[Mapping[str, Any]]:
    """Returns a config's `rope_parameters`, of which some models have one for each layer type."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, Mapping)] or [rope]


def _size(config: Any, *names: str) -> int:
    """Returns the first of these sizes that a config has, in the layer where it is largest."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        values = [getattr(layer, name, None) or 0 for layer in layers]
        if size := max(max(value) if isinstance(value, list) else value for value in values):
            return int(size)
    return 0


@dataclass(frozen=True, kw_only=True)
class DecoderShape:
    """A DecoderShape holds the sizes of a language model that its memory depends on."""

    hidden_size: int
    feed_forward_size: int
    """For a mixture of experts, that of all the experts that one token passes."""
    vocabulary: int
    attention_layers: int
    heads: int
    key_heads: int
    values_per_head: int
    """What the KV cache keeps for one token, in one head of one layer."""
    max_positions: int
    longrope_length: int | None = None

    @classmethod
    def of(cls, config: Any) -> Self:
        """Reads a transformers configuration, of the language model itself."""
        size = partial(_size, config)
        hidden_size, heads = size("hidden_size"), size("num_attention_heads")
        key_heads = 1 if size("multi_query") else size("num_key_value_heads") or heads
        layer_types = getattr(config, "layer_types", None) or ()
        stateless = sum(not _keeps_keys(name) for name in layer_types)
        experts = size("moe_intermediate_size", "intermediate_size") * size("num_experts_per_tok")
        return cls(
            hidden_size=hidden_size,
            feed_forward_size=experts or size("intermediate_size", "ffn_dim") or 4 * hidden_size,
            vocabulary=config.vocab_size,
            attention_layers=max(size("num_hidden_layers") - stateless, 0) if heads else 0,
            heads=heads,
            # Latent attention keeps one compressed vector for all heads.
            key_heads=1 if size("kv_lora_rank") else key_heads,
            values_per_head=(
                size("kv_lora_rank") + size("qk_rope_head_dim")
                or 2 * (size("head_dim") or hidden_size // max(heads, 1))
            ),
            max_positions=context_length(config) or DEFAULT_CONTEXT_LENGTH,
            longrope_length=longrope_length(config),
        )

    def token_bytes(self, itemsize: int, ranks: int = 1) -> int:
        """Returns what one token takes in the KV cache, on one of the ranks that share it."""
        heads = max(self.key_heads // ranks, 1)
        return self.attention_layers * heads * self.values_per_head * itemsize

    def activation_bytes(self, tokens: int, itemsize: int) -> int:
        """Returns the peak of the activations of a forward pass over so many tokens."""
        return tokens * (12 * self.hidden_size + 3 * self.feed_forward_size) * itemsize

    def step_bytes(
        self, tokens: int, sequences: int, graph_batch_sizes: Sequence[int], itemsize: int
    ) -> int:
        """Returns what the largest step takes beside weights and cache, with what graphs keep."""
        graph_rows = _captured_sizes(graph_batch_sizes, sequences)
        # The graphs share one pool for their activations, but each size keeps its own logits.
        return (
            self.activation_bytes(tokens + max(graph_rows, default=0), itemsize)
            + sum(graph_rows) * self.vocabulary * itemsize
            + sequences * self.vocabulary * _SAMPLING_BYTES_PER_LOGIT
            + _NOISE_TABLE_BYTES
        )

    def reference_attention_bytes(
        self,
        tokens: int,
        sequences: int,
        context: int,
        graph_batch_sizes: Sequence[int],
        itemsize: int,
    ) -> int:
        """Returns the scratch of the reference paged attention, in a prefill and in the graphs."""
        key_width = self.key_heads * self.values_per_head // 2

        def scratch(tokens: int, sequences: int) -> int:
            keys, scores = scratch_elements(tokens, sequences, context, self.heads, key_width)
            return 2 * keys * itemsize + scores * _BYTES_PER_SCORE  # The values are as many.

        rows = max(_captured_sizes(graph_batch_sizes, sequences), default=0)
        return scratch(tokens, sequences) + (scratch(rows, rows) if rows else 0)


def _keeps_keys(layer_type: str) -> bool:
    return "hybrid" in layer_type or ("attention" in layer_type and "linear" not in layer_type)


def _captured_sizes(graph_batch_sizes: Sequence[int], sequences: int) -> Sequence[int]:
    """Returns the batch sizes to which steps of up to so many sequences are padded."""
    smaller = sum(size < sequences for size in graph_batch_sizes)
    return graph_batch_sizes[: smaller + 1]
