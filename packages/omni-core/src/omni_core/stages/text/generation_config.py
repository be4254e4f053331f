"""Sorts the fields of a model's generation config into honoured, without effect and refused."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch

from omni_core.api import InputError
from omni_core.plugin.errors import summarize, unknown
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.processors import PROCESSED_FIELDS, build_filters, build_processors
from omni_core.stages.text.vllm_arguments import VLLM_FIELDS, check_banned_words

_OPTION_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
"""The fields that give a request's option its default, and that option's name."""
_OPTION_FIELDS = {*_OPTION_NAMES, "do_sample", "min_length"}
"""All the fields that `GenerationDefaults.options` reads."""
_WITHOUT_EFFECT = {
    # These say how to compute the answer, or what to return beside it.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "num_return_sequences"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version"),
    # It counts the prompt, so Llama 3's 4,096 would leave a long one a few tokens of its 8,192.
    "max_length",
    # Only beam search reads these, and `num_beams` is refused.
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
    # Speculative decoding draws from the same distribution as ordinary decoding.
    *("use_mtp", "is_assistant", "speculation_type", "prompt_lookup_num_tokens"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "max_matching_ngram_size"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight"),
    *("assistant_lookbehind", "target_lookbehind"),
}
_NEUTRAL_VALUES = {
    **dict.fromkeys(("num_beams", "guidance_scale", "typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("remove_invalid_values", "token_healing"), False),
}
"""The values at which these fields do nothing. For any field, so do None and an empty list."""
_DEFAULT_TOP_K = 50  # What transformers uses when the config names none.


class GenerationDefaults:
    """GenerationDefaults are a model's generation config, after `override_generation_config`."""

    def __init__(self, config: Any, overrides: Mapping[str, Any]) -> None:
        check_override_names(overrides)
        self._config = copy.copy(config)
        for name, value in overrides.items():
            setattr(self._config, name, value)
        self.active: dict[str, Any] = {}
        """The fields that change the tokens, and that no request option stands for."""
        # transformers reads only the fields that it declares, so a model's additions do nothing.
        for name in _declared_fields() - _OPTION_FIELDS - _WITHOUT_EFFECT:
            value = getattr(self._config, name, None)
            if value not in (None, [], _NEUTRAL_VALUES.get(name)):
                self.active[name] = value
        # `penalty_alpha` asks for contrastive search, which needs greedy decoding and candidates.
        has_candidates = self._config.top_k is None or self._config.top_k > 1
        if self._config.do_sample or not has_candidates:
            self.active.pop("penalty_alpha", None)

    def options(self, prompt_length: int) -> dict[str, Any]:
        """Returns the defaults of a request's options, for a prompt of this many tokens."""
        config = self._config
        defaults: dict[str, Any] = {"temperature": 1}
        if config.min_length:
            defaults["min_tokens"] = max(config.min_length - prompt_length, 0)
        if config.do_sample:
            defaults["top_k"] = _DEFAULT_TOP_K
        for field, option in _OPTION_NAMES.items():
            value = getattr(config, field, None)
            if value is not None:
                defaults[option] = value
        if not config.do_sample:
            defaults["temperature"] = 0
        return defaults

    def check(self, model: str, engine: str, vocabulary: int) -> None:
        """Refuses fields that the engine cannot honour, and values that transformers refuses."""
        honoured = VLLM_FIELDS if engine == "vllm" else PROCESSED_FIELDS
        refused = sorted(self.active.keys() - honoured)
        if refused:
            listing = ", ".join(f"`{name}: {self.active[name]!r:.60}`" for name in refused)
            remedy = "Set `engine: embedded`, or run" if set(refused) <= PROCESSED_FIELDS else "Run"
            override = json.dumps({"override_generation_config": dict.fromkeys(refused)})
            raise InputError(
                f"The generation config of {model!r} has {listing}, which the {engine} engine "
                f"cannot honour. {remedy} without it by giving the stage {override}, in its "
                "deploy file or --stage-overrides."
            )
        if self.active:
            self._try_processors(model, vocabulary)
        if engine == "vllm":
            check_banned_words(self.active, vocabulary)

    def _try_processors(self, model: str, vocabulary: int) -> None:
        sampling = Sampling(seed=0, max_tokens=1, temperature=1, generation_config=self.active)
        try:
            processors = build_processors(sampling, [0], vocabulary)
            processors += build_filters(sampling, vocabulary)
            processors(torch.tensor([[0]]), torch.zeros(1, vocabulary))
        except Exception as error:
            raise InputError(
                f"The generation config of {model!r} has a bad value ({summarize(error)}). Correct "
                "it with the stage's `override_generation_config`."
            ) from error


def check_override_names(overrides: Mapping[str, Any]) -> None:
    """Refuses an override of a field that no generation config has."""
    if not overrides:
        return
    known = _declared_fields() | _OPTION_FIELDS
    unknown_names = overrides.keys() - known
    if unknown_names:
        raise unknown("field in `override_generation_config`:", min(unknown_names), known)


def _declared_fields() -> set[str]:
    """Returns transformers' fields, so that one from a later release is refused, not dropped."""
    from transformers import GenerationConfig

    public = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    return public - {"eos_token_id"}  # It is read with the tokenizer's, when the model is opened.
