"""Makes a language model's transformers configuration from the metadata of its GGUF file.

transformers' own reader passes over what it does not know, such as RoPE scaling. Here, a key that
describes the model is either read or refused.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omni_core.api import InputError
from omni_core.checkpoints.quantized.gguf_file import GgufFile
from omni_core.checkpoints.quantized.mapping import damaged

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""These describe RoPE, and are no weights of the stock model."""
_MAX_SIZE = 2**24
_KEYS_WITHOUT_EFFECT = (
    "vocab_size",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
)
"""The last matters only to the kinds of RoPE scaling that read it."""
_NEUTRAL_VALUES = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True}
_NEUTRAL_VALUES |= {"attention.sliding_window": 0, "rope.scaling.attn_factor": 1}
_OTHER_RUNNER = "Give the model's original folder or id, with --quantization if it must be smaller"


class _Keys:
    """The metadata under an architecture's name. It remembers which keys have not been read."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        prefix = f"{file.architecture}."
        self.unread = {
            key.removeprefix(prefix): value
            for key, value in file.metadata.items()
            if key.startswith(prefix)
        }

    def size(self, key: str, default: int | None = None) -> int:
        value = self.unread.pop(key, None) or default
        if type(value) is not int or not 0 <= value <= _MAX_SIZE:
            raise self._bad_value(key, value)
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.unread.pop(key, None) or default
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self._bad_value(key, value)
        return float(value)

    def refusal(self, what: str) -> InputError:
        return InputError(
            f"{self.file.path} has {what}, which omni cannot honour. {_OTHER_RUNNER}."
        )

    def _bad_value(self, key: str, value: Any) -> InputError:
        name = f"{self.file.architecture}.{key}"
        if isinstance(value, list):
            return self.refusal(f"a {name} for each layer")
        shown = "missing" if value is None else f"{value!r:.40}"
        return damaged(self.file.path, f"its {name} is {shown}")


def _biases(keys: _Keys, config: dict[str, Any]) -> None:
    config["attention_bias"] = "blk.0.attn_output.bias" in keys.file.tensors
    config["mlp_bias"] = "blk.0.ffn_down.bias" in keys.file.tensors


def _smollm3(keys: _Keys, config: dict[str, Any]) -> None:
    _biases(keys, config)
    config["no_rope_layer_interval"] = 4  # llama.cpp assumes this for a file that does not say.
    if pattern := keys.unread.pop("attention.rope_pattern", None):
        if not isinstance(pattern, list) or len(pattern) != config["num_hidden_layers"]:
            raise damaged(keys.file.path, "its rope_pattern is not a flag for each layer")
        config["no_rope_layers"] = [int(bool(has_rope)) for has_rope in pattern]


def _phi3(keys: _Keys, config: dict[str, Any]) -> None:
    config["sliding_window"] = keys.size("attention.sliding_window", 0) or None
    rope = config["rope_parameters"]
    trained_length = keys.size("rope.scaling.original_context_length", 0)
    config["original_max_position_embeddings"] = trained_length or config["max_position_embeddings"]
    rotated = keys.size("rope.dimension_count", config["head_dim"])
    rope["partial_rotary_factor"] = rotated / config["head_dim"]
    if any(f"rope_factors_{kind}.weight" in keys.file.tensors for kind in ("long", "short")):
        rope["rope_type"] = "longrope"
        rope["attention_factor"] = keys.real("rope.scaling.attn_factor", 1)
        rope["factor"] = config["max_position_embeddings"] / (trained_length or math.inf) or 1.0
        for kind in ("long", "short"):
            rope[f"{kind}_factor"] = rope_factors(keys.file, f"rope_factors_{kind}.weight", rotated)


def _gemma2(keys: _Keys, config: dict[str, Any]) -> None:
    _gemma_attention(keys, config, layers_of_27b=46)
    config["sliding_window"] = keys.size("attention.sliding_window", 4096)
    config["attn_logit_softcapping"] = keys.real("attn_logit_softcapping", 50)
    config["final_logit_softcapping"] = keys.real("final_logit_softcapping", 30)


def _gemma3(keys: _Keys, config: dict[str, Any]) -> None:
    _gemma_attention(keys, config, layers_of_27b=62)
    config["final_logit_softcapping"] = keys.real("final_logit_softcapping", 0) or None
    if window := keys.size("attention.sliding_window", 0):
        config["sliding_window"] = window
    else:
        config["layer_types"] = ["full_attention"] * config["num_hidden_layers"]
    local_rope = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 10_000)}
    config["rope_parameters"] = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": local_rope,
    }


def _gemma_attention(keys: _Keys, config: dict[str, Any], layers_of_27b: int) -> None:
    """Sets the scale of attention. The file lacks it, so llama.cpp too goes by the model's size."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    share = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = share if is_27b else config["head_dim"]


@dataclass(frozen=True)
class Architecture:
    """An Architecture says how llama.cpp stores one kind of transformers model."""

    model_type: str
    configure: Callable[[_Keys, dict[str, Any]], None] | None = None
    """Adds to the configuration what only this kind of model has."""
    interleaves_rope: bool = False
    """Whether the rows of Q and K are reordered, so that RoPE turns neighbouring pairs."""
    norms_add_one: bool = False
    """Whether the stock norms add 1 to their weights, which the file has done already."""


ARCHITECTURES = {
    "llama": Architecture("llama", _biases, interleaves_rope=True),
    "smollm3": Architecture("smollm3", _smollm3, interleaves_rope=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "phi3": Architecture("phi3", _phi3),
    "gemma": Architecture("gemma", norms_add_one=True),
    "gemma2": Architecture("gemma2", _gemma2, norms_add_one=True),
    "gemma3": Architecture("gemma3_text", _gemma3, norms_add_one=True),
}


def config_of(file: GgufFile) -> dict[str, Any]:
    """Returns the arguments of `AutoConfig.for_model` for a language model."""
    architecture = ARCHITECTURES.get(file.architecture)
    if architecture is None:
        raise InputError(
            f"{file.path} has the architecture {file.architecture!r:.40}. omni runs these from "
            f"GGUF: {', '.join(sorted(ARCHITECTURES))}. {_OTHER_RUNNER}."
        )
    keys = _Keys(file)
    if keys.unread.get("expert_count"):
        raise keys.refusal("a mixture of experts")
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2:
        raise damaged(file.path, "it has no matrix token_embd.weight")
    layers = keys.size("block_count")
    if layers > len(file.tensors):
        raise damaged(file.path, f"it claims {layers:,} layers")
    hidden_size = keys.size("embedding_length")
    heads = keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden_size // heads or None)
    config = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # The classes' defaults are some other model's, and may lie outside this vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if architecture.configure:
        architecture.configure(keys, config)
    neutral = _NEUTRAL_VALUES | {"attention.value_length": head_dim}
    neutral["rope.dimension_count"] = head_dim
    for key, value in keys.unread.items():
        if key not in _KEYS_WITHOUT_EFFECT and value != neutral.get(key):
            raise keys.refusal(f"{file.architecture}.{key:.60} = {value!r:.40}")
    return config


def rope_factors(file: GgufFile, name: str, rotated: int) -> list[float]:
    """Returns the numbers by which a tensor divides each of RoPE's frequencies."""
    stored = file.tensors.get(name)
    if stored is None or stored.shape != (rotated // 2,) or not (stored.values() > 0).all():
        raise damaged(file.path, f"its {name} is not {rotated // 2} positive numbers")
    return stored.values().tolist()


def _rope(keys: _Keys) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base", 10_000)}
    factor = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1))
    scaling = keys.unread.pop("rope.scaling.type", "linear")
    if scaling == "yarn":
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": keys.size("rope.scaling.original_context_length"),
            "beta_fast": keys.real("rope.scaling.yarn_beta_fast", 32),
            "beta_slow": keys.real("rope.scaling.yarn_beta_slow", 1),
        }
    if scaling not in ("linear", "none"):
        raise keys.refusal(f"RoPE scaling of type {scaling!r:.40}")
    if scaling == "linear" and factor != 1:
        return rope | {"rope_type": "linear", "factor": factor}
    return rope
