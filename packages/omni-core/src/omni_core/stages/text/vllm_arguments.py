"""Our settings in vLLM's terms, and back. Nothing here imports vLLM."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from omni_core.api import InputError
from omni_core.config.deploy.devices import width_of
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.processors import bad_words

BANNING = frozenset({"bad_words_ids", "suppress_tokens"})
"""The fields of a generation config that vLLM's own sampler can honour. transformers' processors
cannot stand in for the rest, since its sampler for CPUs skips custom processors without a word."""
# vLLM's core dies of more than 128 words or 1,024 tokens. A request may add a few of its own.
_MAX_BANNED_WORDS = 120
_MAX_BANNED_TOKENS = 1000
_LONG_PROMPT_SHARE = 7 / 8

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
    # vLLM is given a folder, for which it would ignore a revision.
    revisions = {"revision", "code_revision"}
    if "tokenizer" not in theirs:
        revisions.add("tokenizer_revision")
    for key in sorted(revisions & theirs.keys()):
        if theirs[key] not in (None, values.get("revision") or "main"):
            raise InputError(f"`{key}` cannot be given to vLLM. Use the stage's own `revision`.")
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


def leave_room_beside_long_prompts(vllm_config: Any) -> None:
    """By default, a long prompt takes the whole of each step, and a short one waits for its end."""
    scheduler = vllm_config.scheduler_config
    share = int(scheduler.max_num_batched_tokens * _LONG_PROMPT_SHARE)
    if scheduler.enable_chunked_prefill and share < vllm_config.model_config.max_model_len:
        scheduler.long_prefill_token_threshold = share


def check_banned_words(generation_config: Mapping[str, Any], vocabulary: int) -> None:
    """Refuses the lists that would end vLLM's core, which gets these ids unchecked."""
    words = _banned_words(Sampling(seed=0, max_tokens=1, generation_config=generation_config))
    if strays := [token for word in words for token in word if token not in range(vocabulary)]:
        raise InputError(
            f"The model's generation config bans token {strays[0]}, which the model lacks. Correct "
            "it with the stage's `override_generation_config`."
        )
    if len(words) > _MAX_BANNED_WORDS or sum(map(len, words)) > _MAX_BANNED_TOKENS:
        raise InputError(
            f"The model's `bad_words_ids` and `suppress_tokens` ban {len(words)} words, and vLLM "
            f"takes {_MAX_BANNED_WORDS}, with {_MAX_BANNED_TOKENS} tokens in all. Set `engine: "
            "embedded`, or shorten them with the stage's `override_generation_config`."
        )


def _banned_words(sampling: Sampling) -> list[list[int]]:
    tokens = [*sampling.suppressed, *sampling.generation_config.get("suppress_tokens", ())]
    return bad_words(sampling) + [[token] for token in tokens]


def sampling_arguments(sampling: Sampling) -> dict[str, Any]:
    """For `SamplingParams`."""
    shared = asdict(sampling)
    del shared["suppressed"], shared["generation_config"]
    if words := _banned_words(sampling):
        shared["_bad_words_token_ids"] = words  # Its `bad_words` takes text, and tokenises it anew.
    if not sampling.top_p:  # vLLM refuses 0, which keeps only the likeliest token.
        shared |= {"top_p": 1.0, "top_k": 1}
    return shared | {
        "seed": sampling.seed % 2**63,  # It keeps an int64, and reads -1 as no seed.
        "stop_token_ids": sorted(sampling.stop_token_ids),
        "ignore_eos": True,  # Otherwise it adds the model's own stop tokens.
        # It would hold those back until min_tokens even so.
        "min_tokens": sampling.min_tokens if sampling.stop_token_ids else 0,
        "detokenize": False,
    }
