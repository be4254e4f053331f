"""Translates omni's settings into vLLM's terms, and back. Nothing here imports vLLM."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any

from omni_core.api import InputError
from omni_core.config.deploy.devices import devices_per_replica
from omni_core.internals.vllm import banned_token_arguments
from omni_core.stages.text.engine import Sampling, StepLogprobs
from omni_core.stages.text.processors import bad_words

VLLM_FIELDS = frozenset({"bad_words_ids", "suppress_tokens"})
"""The fields of a generation config that vLLM's own sampler can honour. transformers' processors
cannot stand in for the rest, since its sampler for CPUs skips custom processors without a word."""
# vLLM's core crashes above 128 banned words or 1,024 tokens. These leave room for a request's few.
_MAX_BANNED_WORDS = 120
_MAX_BANNED_TOKENS = 1000
_LONG_PROMPT_SHARE = 7 / 8  # Of each step's tokens.
GRAMMAR_BACKEND = "guidance"
"""vLLM's name for llguidance, the only one of its backends that reads our grammars."""

_CONFIG_SECTIONS = {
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
    """Returns the arguments of `AsyncEngineArgs` for a stage's keys. None leaves a key to vLLM."""
    keys = (*_CONFIG_SECTIONS, "attention_backend", "mm_processor_kwargs")
    from_keys = {key: values[key] for key in keys if values.get(key) is not None}
    from_keys["model"] = str(folder)
    if from_keys.get("distributed_executor_backend") == "ray":
        # The actor has all of its devices. vLLM's own Ray executor would reserve as many again.
        from_keys["distributed_executor_backend"] = (
            "mp" if devices_per_replica(values) > 1 else "uni"
        )
    engine_args = dict(values.get("engine_args") or {})
    _refuse_other_revisions(engine_args, values.get("revision") or "main")
    for key in sorted(from_keys.keys() & engine_args.keys()):
        if from_keys[key] != engine_args[key]:
            raise InputError(f"`{key}` is a key of the stage. Take it out of `engine_args`.")
    if values.get("replayable") is False and engine_args.get("disable_log_stats"):
        raise InputError(
            "`replayable: false` needs vLLM's statistics, which tell when a request is preempted. "
            "Remove `disable_log_stats`."
        )
    defaults: dict[str, Any] = {"generation_config": "vllm"}
    if values.get("lora") or (values.get("default_sampling_params") or {}).get("lora"):
        defaults["enable_lora"] = True
    return defaults | from_keys | engine_args


def _refuse_other_revisions(engine_args: Mapping[str, Any], revision: str) -> None:
    """Refuses a revision in `engine_args`, which vLLM would ignore since it is given a folder."""
    keys = ["code_revision", "revision"]
    if "tokenizer" not in engine_args:
        keys.append("tokenizer_revision")
    for key in keys:
        if engine_args.get(key) not in (None, revision):
            raise InputError(f"`{key}` cannot be given to vLLM. Use the stage's own `revision`.")


def refuse_unknown(arguments: Collection[str], known: Collection[str], version: str) -> None:
    """Refuses an engine argument that the installed vLLM lacks."""
    for name in arguments:
        if name not in known:
            matches = get_close_matches(name, known, n=1)
            guess = f" Did you mean {matches[0]!r}?" if matches else ""
            raise InputError(
                f"vLLM {version} has no argument {name!r}.{guess} Remove it, or install a vLLM "
                "that has it."
            )


def effective_settings(vllm_config: Any) -> dict[str, Any]:
    """Returns the values that vLLM has settled on, under the stage's keys."""
    settings = {
        key: getattr(getattr(vllm_config, section), key)
        for key, section in _CONFIG_SECTIONS.items()
    }
    attention = vllm_config.attention_config.backend
    return settings | {
        "engine": "vllm",
        "dtype": str(settings["dtype"]).removeprefix("torch."),
        "attention_backend": attention.name if attention else None,
        "max_lora_rank": vllm_config.lora_config and vllm_config.lora_config.max_lora_rank,
    }


def leave_room_beside_long_prompts(vllm_config: Any) -> None:
    """Keeps part of each step for short prompts.

    By default, a long prompt takes the whole of each step, and a short one waits for its end.
    """
    scheduler = vllm_config.scheduler_config
    share = int(scheduler.max_num_batched_tokens * _LONG_PROMPT_SHARE)
    if scheduler.enable_chunked_prefill and share < vllm_config.model_config.max_model_len:
        scheduler.long_prefill_token_threshold = share


def check_banned_words(generation_config: Mapping[str, Any], vocabulary: int) -> None:
    """Refuses the lists that would end vLLM's core, which gets these ids unchecked."""
    words = _banned_words(Sampling(seed=0, max_tokens=1, generation_config=generation_config))
    tokens = list(chain.from_iterable(words))
    strays = [token for token in tokens if token not in range(vocabulary)]
    if strays:
        raise InputError(
            f"The model's generation config bans token {strays[0]}, which the model lacks. Correct "
            "it with the stage's `override_generation_config`."
        )
    if len(words) > _MAX_BANNED_WORDS or len(tokens) > _MAX_BANNED_TOKENS:
        raise InputError(
            f"The model's `bad_words_ids` and `suppress_tokens` ban {len(words)} words, and vLLM "
            f"takes {_MAX_BANNED_WORDS}, with {_MAX_BANNED_TOKENS} tokens in all. Set `engine: "
            "embedded`, or shorten them with the stage's `override_generation_config`."
        )


def _banned_words(sampling: Sampling) -> list[list[int]]:
    tokens = [*sampling.suppressed, *sampling.generation_config.get("suppress_tokens", ())]
    return bad_words(sampling) + [[token] for token in tokens]


def check_sampling(sampling: Sampling, vllm_config: Any) -> None:
    """Refuses a request that this vLLM would answer otherwise than the embedded engine does."""
    backend = vllm_config.structured_outputs_config.backend
    if sampling.grammar and backend != GRAMMAR_BACKEND:
        raise InputError(
            f"A response format or a forced tool call needs vLLM's {GRAMMAR_BACKEND!r} backend, "
            f"and this stage has {backend!r}. Take `backend` out of `structured_outputs_config`."
        )
    if sampling.logprobs is None:
        return
    if sampling.grammar:
        raise InputError(
            "On vLLM, `logprobs` cannot go with a response format, or with a forced or strict tool "
            "call: it would report the probabilities that the grammar leaves, not the model's. "
            "Leave `logprobs` out, or set `engine: embedded`."
        )
    mode = vllm_config.model_config.logprobs_mode
    if mode != "raw_logprobs":
        raise InputError(
            f"`logprobs` are the model's own, and this stage's vLLM reports {mode!r}. Take "
            "`logprobs_mode` out of the stage's settings."
        )


def step_logprobs(token: int, reported: Mapping[int, Any], alternatives: int) -> StepLogprobs:
    """Converts what vLLM reports for one token: its own entry, among the likeliest tokens'."""
    ranked = sorted(reported.items(), key=lambda entry: -entry[1].logprob)[:alternatives]
    top = tuple((other, entry.logprob) for other, entry in ranked)
    return StepLogprobs(reported[token].logprob, top)


def sampling_arguments(sampling: Sampling) -> dict[str, Any]:
    """Returns the arguments of vLLM's `SamplingParams` that draw tokens in this way.

    The grammar and the LoRA are left out, since vLLM takes them in classes of its own.
    """
    arguments = asdict(sampling)
    for name in ("suppressed", "generation_config", "grammar", "lora"):
        del arguments[name]
    words = _banned_words(sampling)
    if words:
        arguments |= banned_token_arguments(words)
    if not sampling.top_p:  # vLLM refuses 0, which keeps only the likeliest token.
        arguments |= {"top_p": 1.0, "temperature": 0.0}
    return arguments | {
        "seed": sampling.seed % 2**63,  # It keeps an int64, and reads -1 as no seed.
        "stop_token_ids": sorted(sampling.stop_token_ids),
        "logit_bias": dict(sampling.logit_bias) or None,
        "ignore_eos": True,  # Otherwise it adds the model's own stop tokens.
        # Even with `ignore_eos`, vLLM would ban those tokens until `min_tokens` is reached.
        "min_tokens": sampling.min_tokens if sampling.stop_token_ids else 0,
        "detokenize": False,
    }
