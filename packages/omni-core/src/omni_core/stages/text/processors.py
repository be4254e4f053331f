"""Builds transformers' own logits processors for a model whose generation config needs them."""

from collections.abc import Sequence
from typing import Any

import torch

from omni_core.stages.text.engine import Sampling

_FILTER_FIELDS = frozenset({"top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"})
"""These fields narrow a random draw, and leave a greedy one alone."""
PROCESSED_FIELDS = _FILTER_FIELDS | {
    "sequence_bias",
    "encoder_repetition_penalty",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "remove_invalid_values",
    "exponential_decay_length_penalty",
    "suppress_tokens",
    "begin_suppress_tokens",
    "watermarking_config",
}
"""The fields of a generation config that `build_processors` and `build_filters` honour."""


def includes_filters(sampling: Sampling) -> bool:
    """Returns whether the processors also apply the temperature, `top_k`, `top_p` and `min_p`.

    They do only if a field must come between or after those, since our own sampler is quicker.
    """
    fields = sampling.generation_config.keys()
    return bool(sampling.temperature and fields & {*_FILTER_FIELDS, "watermarking_config"})


def bad_words(sampling: Sampling) -> list[list[int]]:
    """Returns the banned runs of tokens. As in transformers, a stop token cannot be banned."""
    stop_tokens = [[token] for token in sampling.stop_token_ids]
    listed = sampling.generation_config.get("bad_words_ids", ())
    return [word for word in listed if word not in stop_tokens]


def build_processors(sampling: Sampling, prompt: Sequence[int], vocabulary: int) -> Any:
    """Returns one sequence's `LogitsProcessorList`, in the order that `generate` uses.

    It includes the repetition penalty, which does not commute with a bias, and stops short of
    `build_filters`.
    """
    import transformers as hf

    fields = sampling.generation_config
    prompt_ids = torch.tensor([prompt])
    stop_tokens = sorted(sampling.stop_token_ids)
    max_length = len(prompt) + sampling.max_tokens
    forced_first = fields.get("forced_bos_token_id")
    forced_last = fields.get("forced_eos_token_id")
    decay = fields.get("exponential_decay_length_penalty")
    chain: list[Any] = []
    if bias := fields.get("sequence_bias"):
        chain.append(hf.SequenceBiasLogitsProcessor(bias))
    if penalty := fields.get("encoder_repetition_penalty"):
        chain.append(hf.EncoderRepetitionPenaltyLogitsProcessor(float(penalty), prompt_ids))
    if sampling.repetition_penalty != 1:
        chain.append(hf.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if size := fields.get("no_repeat_ngram_size"):
        chain.append(hf.NoRepeatNGramLogitsProcessor(size))
    if size := fields.get("encoder_no_repeat_ngram_size"):
        chain.append(hf.EncoderNoRepeatNGramLogitsProcessor(size, prompt_ids))
    if words := bad_words(sampling):
        chain.append(hf.NoBadWordsLogitsProcessor(words))
    if forced_first is not None and not sampling.grammar:
        chain.append(hf.ForcedBOSTokenLogitsProcessor(forced_first))
    if forced_last is not None and not sampling.grammar:
        chain.append(hf.ForcedEOSTokenLogitsProcessor(max_length, forced_last))
    if fields.get("remove_invalid_values"):
        chain.append(hf.InfNanRemoveLogitsProcessor())
    if stop_tokens and decay:
        chain.append(hf.ExponentialDecayLengthPenalty(decay, stop_tokens, len(prompt)))
    if tokens := fields.get("suppress_tokens"):
        chain.append(hf.SuppressTokensLogitsProcessor(tokens))
    if tokens := fields.get("begin_suppress_tokens"):
        is_first_forced = forced_first is not None and len(prompt) == 1
        begin_index = len(prompt) + 1 if is_first_forced else len(prompt)
        chain.append(hf.SuppressTokensAtBeginLogitsProcessor(tokens, begin_index))
    return hf.LogitsProcessorList(chain)


def build_filters(sampling: Sampling, vocabulary: int) -> Any:
    """Returns the processors that come last, and so choose among what a grammar allows."""
    import transformers as hf

    chain = _filters(sampling) if includes_filters(sampling) else []
    if watermark := sampling.generation_config.get("watermarking_config"):
        chain.append(watermark.construct_processor(vocabulary, "cpu"))
    return hf.LogitsProcessorList(chain)


def _filters(sampling: Sampling) -> list[Any]:
    import transformers as hf

    fields = sampling.generation_config
    chain: list[Any] = [hf.TemperatureLogitsWarper(float(sampling.temperature))]
    if "top_h" in fields:
        chain.append(hf.TopHLogitsWarper(fields["top_h"]))
    if sampling.top_k:
        chain.append(hf.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        chain.append(hf.TopPLogitsWarper(sampling.top_p))
    if sampling.min_p:
        chain.append(hf.MinPLogitsWarper(sampling.min_p))
    if fields.get("typical_p", 1) < 1:
        chain.append(hf.TypicalLogitsWarper(fields["typical_p"]))
    if 0 < fields.get("epsilon_cutoff", 0) < 1:
        chain.append(hf.EpsilonLogitsWarper(fields["epsilon_cutoff"]))
    if 0 < fields.get("eta_cutoff", 0) < 1:
        chain.append(hf.EtaLogitsWarper(fields["eta_cutoff"]))
    return chain
