"""Our settings in vLLM's terms, and back. Nothing here imports vLLM."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from omni_core.api import InputError
from omni_core.config.deploy.devices import width_of
from omni_core.stages.text.engine import Sampling

_SECTIONS = {
    "dtype": "model_config",
    "trust_remote_code": "model_config",
    "max_model_len": "model_config",
    "enforce_eager": "model_config",
    "quantization": "model_config",
    "max_num_seqs": "scheduler_config",
    "max_num_batched_tokens": "scheduler_config",
    "enable_chunked_prefill": "scheduler_config",
    "enable_prefix_caching": "cache_config",
    "gpu_memory_utilization": "cache_config",
    "kv_cache_memory_bytes": "cache_config",
    "tensor_parallel_size": "parallel_config",
    "distributed_executor_backend": "parallel_config",
}
"""The keys that vLLM spells as we do, and where its configuration keeps each."""


def engine_arguments(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """For `AsyncEngineArgs`. What is None is left to vLLM."""
    keys = (*_SECTIONS, "attention_backend")
    ours = {key: values[key] for key in keys if values.get(key) is not None}
    ours["model"] = str(folder)
    if ours.get("distributed_executor_backend") == "ray":
        # The actor has all of its devices. vLLM's own Ray executor would reserve as many again.
        ours["distributed_executor_backend"] = "mp" if width_of(values) > 1 else "uni"
    theirs = dict(values.get("engine_args") or {})
    for key in sorted(ours.keys() & theirs.keys()):
        if ours[key] != theirs[key]:
            raise InputError(f"`{key}` is a key of the stage. Take it out of `engine_args`.")
    if values.get("replayable") is False and theirs.get("disable_log_stats"):
        raise InputError(
            "`replayable: false` needs vLLM's statistics, which tell when a request is preempted. "
            "Remove `disable_log_stats`."
        )
    return {"generation_config": "vllm"} | ours | theirs


def refuse_unknown(arguments: Collection[str], known: Collection[str], version: str) -> None:
    for name in arguments:
        if name not in known:
            guess = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name, known, n=1))
            raise InputError(
                f"vLLM {version} has no argument {name!r}.{guess} Remove it, or install a vLLM "
                "that has it."
            )


def effective_settings(vllm_config: Any) -> dict[str, Any]:
    found = {key: getattr(getattr(vllm_config, part), key) for key, part in _SECTIONS.items()}
    attention = vllm_config.attention_config.backend
    return found | {
        "engine": "vllm",
        "dtype": str(found["dtype"]).removeprefix("torch."),
        "attention_backend": attention and attention.name,
    }


def sampling_arguments(sampling: Sampling) -> dict[str, Any]:
    """For `SamplingParams`."""
    shared = {name: value for name, value in asdict(sampling).items() if name != "suppressed"}
    return shared | {
        "seed": sampling.seed % 2**63,  # It keeps an int64, and reads -1 as no seed.
        "stop_token_ids": sorted(sampling.stop_token_ids),
        "ignore_eos": True,  # Otherwise it adds the model's own stop tokens.
        # It would hold those back until min_tokens even so.
        "min_tokens": sampling.min_tokens if sampling.stop_token_ids else 0,
        "detokenize": False,
    }
