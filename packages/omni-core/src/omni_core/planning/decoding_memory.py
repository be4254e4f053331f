"""Estimates a language model's KV cache and the memory of its steps, from its configuration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from omni_core.kernels.reference_decoding import scratch_elements

_BYTES_PER_SCORE = 8  # A float32 score and its softmax.
_SAMPLING_BYTES_PER_LOGIT = 40
"""Float32 logits, weights and noise, and for `top_p` a sort with int64 indices and sums."""
_NOISE_TABLE_BYTES = 2**23  # The sampler keeps this much on the device.
_DEFAULT_MAX_POSITIONS = 2048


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

    @classmethod
    def of(cls, config: Any) -> Self:
        """Reads a transformers configuration, of the language model itself."""

        def size(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            sizes = (max(value) if isinstance(value, list) else value for value in values if value)
            return int(next(sizes, 0))

        hidden_size, heads = config.hidden_size, config.num_attention_heads
        key_heads = 1 if size("multi_query") else size("num_key_value_heads") or heads
        layer_types = getattr(config, "layer_types", None) or ()
        stateless = sum("attention" not in name or "linear" in name for name in layer_types)
        experts = size("moe_intermediate_size", "intermediate_size") * size("num_experts_per_tok")
        return cls(
            hidden_size=hidden_size,
            feed_forward_size=experts or size("intermediate_size", "ffn_dim") or 4 * hidden_size,
            vocabulary=config.vocab_size,
            attention_layers=config.num_hidden_layers - stateless,
            heads=heads,
            # Latent attention keeps one compressed vector for all heads.
            key_heads=1 if size("kv_lora_rank") else key_heads,
            values_per_head=(
                size("kv_lora_rank") + size("qk_rope_head_dim")
                or 2 * (size("head_dim") or hidden_size // heads)
            ),
            max_positions=size("max_position_embeddings") or _DEFAULT_MAX_POSITIONS,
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


def _captured_sizes(graph_batch_sizes: Sequence[int], sequences: int) -> Sequence[int]:
    """Returns the batch sizes to which steps of up to so many sequences are padded."""
    smaller = sum(size < sequences for size in graph_batch_sizes)
    return graph_batch_sizes[: smaller + 1]
