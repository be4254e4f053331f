"""Picks one request's tokens, on the host, with a generator of its own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from omni_core.api import OmniError
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.processors import build_processors, includes_filters

_LIKELY = 512  # These usually hold `top_p`, and finding them is far quicker than a sort.


class Sampler:
    """The order and the draw are transformers', so one seed gives the same tokens in both."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.generator = torch.Generator("cpu").manual_seed(sampling.seed)
        self._suppressed = torch.tensor(sampling.suppressed, dtype=torch.long)
        self._processors: Any = None

    def __call__(self, logits: Tensor, tokens: Sequence[int], generated: int) -> int:
        """It changes `logits`, which are float32."""
        sampling = self.sampling
        # With a generation config, the repetition penalty is one of transformers' processors.
        if sampling.repetition_penalty != 1 and not sampling.generation_config:
            seen = torch.tensor([token for token in set(tokens) if token >= 0], dtype=torch.long)
            scores, penalty = logits[seen], sampling.repetition_penalty
            logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
        if generated and (sampling.presence_penalty or sampling.frequency_penalty):
            said, counts = torch.tensor(tokens[-generated:]).unique(return_counts=True)
            logits[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if generated < sampling.min_tokens:
            logits[list(sampling.stop_token_ids)] = -math.inf
        if sampling.suppressed:
            logits[self._suppressed] = -math.inf
        if sampling.generation_config:
            logits = self._processed(logits, tokens)
        values = logits.numpy()
        best = int(values.argmax())  # A NaN wins.
        if values[best] == -math.inf and sampling.generation_config:
            raise OmniError(
                "The model's generation config bans every token here. Relax it with the stage's "
                "`override_generation_config`."
            )
        if not math.isfinite(values[best]):
            raise OmniError("The model's output has NaNs or infinities. Try --dtype float32.")
        if not sampling.temperature:
            return best
        if includes_filters(sampling):
            return int(torch.multinomial(logits.softmax(0), 1, generator=self.generator))
        logits = (logits - float(values[best])) / sampling.temperature
        if 0 < sampling.top_k < len(logits):
            logits[logits < logits.topk(sampling.top_k).values[-1]] = -math.inf
        chances = logits.softmax(0)
        if sampling.top_p < 1:
            chances[chances < _nucleus_floor(chances, sampling.top_p)] = 0
        if sampling.min_p:
            chances[chances < sampling.min_p * chances[best]] = 0
        return int(torch.multinomial(chances, 1, generator=self.generator))

    def _processed(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        if self._processors is None:  # At the first draw, the tokens are the prompt.
            self._processors = build_processors(self.sampling, tokens, len(logits))
        processed: Tensor = self._processors(torch.tensor([tokens]), logits[None])
        return processed[0]


def _nucleus_floor(chances: Tensor, share: float) -> Tensor:
    likeliest = chances.topk(min(_LIKELY, len(chances))).values
    if likeliest.sum() < share:
        likeliest = chances.sort(descending=True).values
    return likeliest[min(int((likeliest.cumsum(0) < share).sum()), len(likeliest) - 1)]
