"""Picks one request's tokens, on the host, with a generator of its own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_core.api import OmniError
from omni_core.stages.text.engine import Sampling, StepLogprobs, TokenDelivery
from omni_core.stages.text.grammar import GrammarCompiler
from omni_core.stages.text.history import TokenHistory
from omni_core.stages.text.matcher import GrammarMatcher
from omni_core.stages.text.processors import build_filters, build_processors, includes_filters

NOT_FINITE = "The model's output has NaNs or infinities. Try --dtype float32."

_NUCLEUS_CANDIDATES = 512
"""This many likeliest tokens usually hold `top_p`, and finding them is far quicker than a sort."""


class Sampler:
    """A Sampler draws the tokens of one sequence.

    It applies the penalties and filters in transformers' order, and draws as transformers does, so
    one seed gives the same tokens in both.
    """

    def __init__(self, sampling: Sampling, grammars: GrammarCompiler | None = None) -> None:
        """Compiles the grammar if there is one, so an engine's own thread should not call this."""
        self.sampling = sampling
        self.matcher: GrammarMatcher | None = None
        if sampling.grammar is not None:
            if grammars is None:
                raise OmniError("This engine was started without a tokenizer for grammars.")
            self.matcher = grammars.matcher(sampling.grammar)
        self.logprobs: tuple[StepLogprobs, ...] = ()
        """Those of the token that was drawn last, if they are wanted."""
        self.generator = torch.Generator("cpu").manual_seed(sampling.seed)
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        self.has_penalties = sampling.repetition_penalty != 1 or any(penalties)
        self._history = TokenHistory()
        self._suppressed = np.array(sampling.suppressed, np.int64)
        self._biased = np.fromiter(sampling.logit_bias.keys(), np.int64)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._processors: Any = None
        self._filters: Any = None

    def __call__(self, logits: Tensor, tokens: Sequence[int], generated: int) -> int:
        """Returns the token that follows `tokens`, whose last `generated` are the answer so far.

        `logits` must be float32, and are changed in place.
        """
        if self.sampling.logprobs is None:
            return self._draw(logits, tokens, generated)
        logprobs = logits.log_softmax(0)
        token = self._draw(logits, tokens, generated)
        values, likeliest = logprobs.topk(min(self.sampling.logprobs, len(logprobs)))
        top = tuple(zip(likeliest.tolist(), values.tolist(), strict=True))
        self.logprobs = (StepLogprobs(float(logprobs[token]), top),)
        return token

    def _draw(self, logits: Tensor, tokens: Sequence[int], generated: int) -> int:
        sampling = self.sampling
        self._apply_penalties(logits, tokens, generated)
        if sampling.generation_config:
            logits = self._apply_processors(logits, tokens, generated)
        scores = logits.numpy()
        best = int(scores.argmax())  # A NaN wins, so that it is noticed below.
        matcher = None if sampling.generation_config else self.matcher  # Processors include it.
        # A greedy draw needs no mask if the grammar allows the best token, as it mostly does.
        if matcher and (sampling.temperature or not matcher.surely_allows(best, tokens, generated)):
            scores += matcher.bias(tokens, generated, len(scores))
            best = int(scores.argmax())
        if scores[best] == -math.inf and sampling.generation_config:
            raise OmniError(
                "The model's generation config bans every token here. Relax it with the stage's "
                "`override_generation_config`."
            )
        if not math.isfinite(scores[best]):
            raise OmniError(NOT_FINITE)
        if not sampling.temperature:
            return best
        if includes_filters(sampling):
            probabilities = logits.softmax(0)
        else:
            probabilities = self._filtered_probabilities(logits - float(scores[best]), best)
        return int(torch.multinomial(probabilities, 1, generator=self.generator))

    def penalties(
        self, tokens: Sequence[int], generated: int, vocabulary: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Returns the tokens that have occurred, and what presence and frequency take from each."""
        seen, counts = self._history.update(tokens, generated)
        sampling = self.sampling
        deductions = (sampling.presence_penalty + sampling.frequency_penalty * counts) * (
            counts > 0
        )
        can_be_drawn = seen < vocabulary
        return seen[can_be_drawn], deductions[can_be_drawn].astype(np.float32)

    def biases(self, vocabulary: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Returns the tokens of `logit_bias`, and what is added to each one's logit."""
        can_be_drawn = self._biased < vocabulary
        return self._biased[can_be_drawn], self._biases[can_be_drawn]

    def has_bans(self, generated: int) -> bool:
        """Returns whether `banned` may list any token."""
        return generated < self.sampling.min_tokens or bool(self.sampling.suppressed)

    def banned(self, generated: int, vocabulary: int) -> NDArray[np.int64]:
        """Returns the tokens that may not be drawn next."""
        banned = self._suppressed
        if generated < self.sampling.min_tokens:
            banned = np.append(banned, np.fromiter(self.sampling.stop_token_ids, np.int64))
        return banned[(banned >= 0) & (banned < vocabulary)]

    def _apply_penalties(self, logits: Tensor, tokens: Sequence[int], generated: int) -> None:
        sampling = self.sampling
        if sampling.logit_bias:
            biased, biases = self.biases(len(logits))
            logits.numpy()[biased] += biases
        if self.has_penalties:
            seen, deductions = map(torch.from_numpy, self.penalties(tokens, generated, len(logits)))
            # With a generation config, the repetition penalty is one of transformers' processors.
            factor = 1.0 if sampling.generation_config else sampling.repetition_penalty
            scores = logits[seen]
            logits[seen] = torch.where(scores < 0, scores * factor, scores / factor) - deductions
        if self.has_bans(generated):
            logits[torch.from_numpy(self.banned(generated, len(logits)))] = -math.inf

    def _apply_processors(self, logits: Tensor, tokens: Sequence[int], generated: int) -> Tensor:
        if self._processors is None:  # At the first draw, the tokens are the prompt.
            self._processors = build_processors(self.sampling, tokens, len(logits))
            self._filters = build_filters(self.sampling, len(logits))
        input_ids = torch.tensor([tokens])
        processed: Tensor = self._processors(input_ids, logits[None])
        if self.matcher:
            bias = torch.from_numpy(self.matcher.bias(tokens, generated, len(logits)))
            processed = processed + bias
            # A config may ban all that a grammar needs, as `no_repeat_ngram_size` does JSON's
            # punctuation. The request's grammar then wins.
            if processed.max() <= torch.finfo(processed.dtype).min:
                processed = (logits + bias)[None]
        filtered: Tensor = self._filters(input_ids, processed)
        return filtered[0]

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


class TokenDraw(NamedTuple):
    """A TokenDraw asks for the token after `tokens`, whose last `generated` are the answer."""

    sampler: Sampler
    tokens: Sequence[int]
    generated: int


def sample_on_host(logits: Tensor, draws: Sequence[TokenDraw]) -> list[int | OmniError]:
    """Returns each row's token, or why it has none. `logits` may be changed in place."""
    outcomes: list[int | OmniError] = []
    for row, (sampler, tokens, generated) in zip(logits.float().cpu(), draws, strict=True):
        try:
            outcomes.append(sampler(row, tokens, generated))
        except OmniError as error:
            outcomes.append(error)
        except Exception as error:
            outcomes.append(OmniError(f"Sampling failed: {error}"))
    return outcomes


def delivery_of(
    token: int, sampler: Sampler, generated: int, cached: int = 0, hidden: Tensor | None = None
) -> TokenDelivery:
    """Returns the delivery of the token that was just drawn, which `generated` counts."""
    sampling = sampler.sampling
    is_stop = token in sampling.stop_token_ids
    is_full = generated >= sampling.max_tokens
    if is_full and "forced_eos_token_id" in sampling.generation_config:
        is_stop = False  # That token was forced on an answer that had not ended.
    if not is_stop and not is_full:
        return TokenDelivery((token,), hidden=hidden, logprobs=sampler.logprobs)
    return TokenDelivery(
        (token,), "stop" if is_stop else "length", cached, hidden, sampler.logprobs
    )


def _nucleus_floor(probabilities: Tensor, top_p: float) -> Tensor:
    """Returns the lowest probability among the fewest tokens that add up to `top_p`."""
    likeliest = probabilities.topk(min(_NUCLEUS_CANDIDATES, len(probabilities))).values
    if likeliest.sum() < top_p:
        likeliest = probabilities.sort(descending=True).values
    last_kept = int((likeliest.cumsum(0) < top_p).sum())
    return likeliest[min(last_kept, len(likeliest) - 1)]
