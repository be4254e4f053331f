"""Picks one request's tokens, on the host, with a generator of its own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from omni_core.api import OmniError
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.processors import build_processors, includes_filters

_NUCLEUS_CANDIDATES = 512
"""This many likeliest tokens usually hold `top_p`, and finding them is far quicker than a sort."""


class Sampler:
    """A Sampler draws the tokens of one sequence.

    It applies the penalties and filters in transformers' order, and draws as transformers does, so
    one seed gives the same tokens in both.
    """

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.generator = torch.Generator("cpu").manual_seed(sampling.seed)
        self._suppressed = torch.tensor(sampling.suppressed, dtype=torch.long)
        self._processors: Any = None

    def __call__(self, logits: Tensor, tokens: Sequence[int], generated: int) -> int:
        """Returns the token that follows `tokens`, whose last `generated` are the answer so far.

        `logits` must be float32, and are changed in place.
        """
        sampling = self.sampling
        self._apply_penalties(logits, tokens, generated)
        if sampling.generation_config:
            logits = self._apply_processors(logits, tokens)
        scores = logits.numpy()
        best = int(scores.argmax())  # A NaN wins, so that it is noticed below.
        if scores[best] == -math.inf and sampling.generation_config:
            raise OmniError(
                "The model's generation config bans every token here. Relax it with the stage's "
                "`override_generation_config`."
            )
        if not math.isfinite(scores[best]):
            raise OmniError("The model's output has NaNs or infinities. Try --dtype float32.")
        if not sampling.temperature:
            return best
        if includes_filters(sampling):
            probabilities = logits.softmax(0)
        else:
            probabilities = self._filtered_probabilities(logits - float(scores[best]), best)
        return int(torch.multinomial(probabilities, 1, generator=self.generator))

    def _apply_penalties(self, logits: Tensor, tokens: Sequence[int], generated: int) -> None:
        sampling = self.sampling
        # With a generation config, the repetition penalty is one of transformers' processors.
        if sampling.repetition_penalty != 1 and not sampling.generation_config:
            seen = torch.tensor([token for token in set(tokens) if token >= 0], dtype=torch.long)
            scores = logits[seen]
            penalty = sampling.repetition_penalty
            logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
        if generated and (sampling.presence_penalty or sampling.frequency_penalty):
            in_answer, counts = torch.tensor(tokens[-generated:]).unique(return_counts=True)
            logits[in_answer] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if generated < sampling.min_tokens:
            logits[list(sampling.stop_token_ids)] = -math.inf
        if sampling.suppressed:
            logits[self._suppressed] = -math.inf

    def _apply_processors(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        if self._processors is None:  # At the first draw, the tokens are the prompt.
            self._processors = build_processors(self.sampling, tokens, len(logits))
        processed: Tensor = self._processors(torch.tensor([tokens]), logits[None])
        return processed[0]

    def _filtered_probabilities(self, logits: Tensor, best: int) -> Tensor:
        """Applies the temperature, `top_k`, `top_p` and `min_p`. The result is not normalised."""
        sampling = self.sampling
        logits = logits / sampling.temperature
        if 0 < sampling.top_k < len(logits):
            logits[logits < logits.topk(sampling.top_k).values[-1]] = -math.inf
        probabilities = logits.softmax(0)
        if sampling.top_p < 1:
            probabilities[probabilities < _nucleus_floor(probabilities, sampling.top_p)] = 0
        if sampling.min_p:
            probabilities[probabilities < sampling.min_p * probabilities[best]] = 0
        return probabilities


def _nucleus_floor(probabilities: Tensor, top_p: float) -> Tensor:
    """Returns the lowest probability among the fewest tokens that add up to `top_p`."""
    likeliest = probabilities.topk(min(_NUCLEUS_CANDIDATES, len(probabilities))).values
    if likeliest.sum() < top_p:
        likeliest = probabilities.sort(descending=True).values
    last_kept = int((likeliest.cumsum(0) < top_p).sum())
    return likeliest[min(last_kept, len(likeliest) - 1)]
