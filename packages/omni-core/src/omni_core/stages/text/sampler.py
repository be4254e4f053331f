"""Picks one request's tokens, on the host, with a generator of its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from omni_core.api import OmniError
from omni_core.stages.text.engine import Sampling

_LIKELY = 512  # These usually hold `top_p`, and finding them is far quicker than a sort.


class Sampler:
    """The order and the draw are transformers', so one seed gives the same tokens in both."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.generator = torch.Generator("cpu").manual_seed(sampling.seed)
        self._suppressed = torch.tensor(sampling.suppressed, dtype=torch.long)

    def __call__(self, logits: Tensor, tokens: Sequence[int], generated: int) -> int:
        """It changes `logits`, which are float32."""
        own = self.sampling
        if own.repetition_penalty != 1:
            seen = torch.tensor([token for token in set(tokens) if token >= 0], dtype=torch.long)
            scores, penalty = logits[seen], own.repetition_penalty
            logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
        if generated and (own.presence_penalty or own.frequency_penalty):
            said, counts = torch.tensor(tokens[-generated:]).unique(return_counts=True)
            logits[said] -= own.presence_penalty + own.frequency_penalty * counts
        if generated < own.min_tokens:
            logits[list(own.stop_token_ids)] = -math.inf
        if own.suppressed:
            logits[self._suppressed] = -math.inf
        values = logits.numpy()
        best = int(values.argmax())  # A NaN wins.
        if not math.isfinite(values[best]):
            raise OmniError("The model's output has NaNs or infinities. Try --dtype float32.")
        if not own.temperature:
            return best
        logits = (logits - float(values[best])) / own.temperature
        if 0 < own.top_k < len(logits):
            logits[logits < logits.topk(own.top_k).values[-1]] = -math.inf
        chances = logits.softmax(0)
        if own.top_p < 1:
            chances[chances < _nucleus_floor(chances, own.top_p)] = 0
        if own.min_p:
            chances[chances < own.min_p * chances[best]] = 0
        return int(torch.multinomial(chances, 1, generator=self.generator))


def _nucleus_floor(chances: Tensor, share: float) -> Tensor:
    likeliest = chances.topk(min(_LIKELY, len(chances))).values
    if likeliest.sum() < share:
        likeliest = chances.sort(descending=True).values
    return likeliest[min(int((likeliest.cumsum(0) < share).sum()), len(likeliest) - 1)]
