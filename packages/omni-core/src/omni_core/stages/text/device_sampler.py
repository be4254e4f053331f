"""Picks the next token of a whole batch on an accelerator, and reads back only those tokens.

A row's token depends on its own logits, settings and seed, and on nothing else in the batch. So the
noise comes from keys that each request's generator draws on the host, and probabilities are added
up as integers, whose sums do not depend on how a device splits them.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omni_core.api import OmniError, Platform
from omni_core.stages.text.engine import Sampling, StepLogprobs
from omni_core.stages.text.matcher import BIAS_OF_BYTE
from omni_core.stages.text.sampler import NOT_FINITE, TokenDraw, sample_on_host

NO_TOKEN = -1
"""What `DeviceSampler.draw` gives for a row whose best logit is not finite."""

_NOISE_WINDOWS = 2**20
_RANDOM_RANGE = 2**31
_LARGEST_BELOW_ONE = 1 - 2**-24
_MASS_OF_BEST = 2.0**40
_LEAST_TEMPERATURE = 1e-30


class BatchSampler:
    """A BatchSampler draws an engine's tokens where its logits are: on the host, or on a device."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._device_sampler: DeviceSampler | None = None

    def __call__(self, logits: Tensor, draws: Sequence[TokenDraw]) -> list[int | OmniError]:
        """Returns each row's token, or why it has none. `logits` may be changed in place."""
        if logits.is_cpu or not draws:
            return sample_on_host(logits, draws)
        if self._device_sampler is None:  # Only the logits tell the vocabulary's padded size.
            self._device_sampler = DeviceSampler(self._platform, logits.shape[1])
        return self._device_sampler(logits, draws)


class DeviceSampler:
    """A DeviceSampler draws for every row at once, in a number of launches that no row adds to."""

    def __init__(self, platform: Platform, vocabulary: int) -> None:
        self._platform = platform
        self._vocabulary = vocabulary
        generator = torch.Generator("cpu").manual_seed(0)
        table_size = _NOISE_WINDOWS + vocabulary
        bits = torch.randint(
            _RANDOM_RANGE, [2 * table_size], generator=generator, dtype=torch.int32
        )
        self._random_bits = bits.to(platform.device())
        """Two tables, end to end. A window of either has a random number for every token."""
        window = torch.arange(vocabulary, dtype=torch.int32)
        self._first_windows = torch.stack([window, window + table_size]).to(platform.device())
        self._bias_of_byte = torch.from_numpy(BIAS_OF_BYTE).to(platform.device())

    def __call__(self, logits: Tensor, draws: Sequence[TokenDraw]) -> list[int | OmniError]:
        """Returns each row's token, or why it has none. `logits` may be changed in place.

        A model whose generation config needs transformers' own processors is sampled on the host.
        """
        if any(draw.sampler.sampling.generation_config for draw in draws):
            return sample_on_host(logits, draws)
        logits = logits.float().contiguous()
        samplings = [draw.sampler.sampling for draw in draws]
        wants_logprobs = any(sampling.logprobs is not None for sampling in samplings)
        logprobs = logits.log_softmax(1) if wants_logprobs else None
        self._add_biases(logits.view(-1), draws)
        self._penalize(logits.view(-1), draws)
        self._ban(logits.view(-1), draws)
        failures = self._follow_grammars(logits, draws)
        if any(sampling.temperature for sampling in samplings):
            upload = self._platform.upload
            keys = torch.cat([self.keys(draw.sampler.generator) for draw in draws])
            filters = upload(self.filters(samplings))
            tokens = self.draw(logits, filters, upload(keys), self.candidates(samplings))
        else:
            best, likeliest = logits.max(1)
            tokens = likeliest.where(best.isfinite(), NO_TOKEN)
        drawn = (
            tokens.tolist() if logprobs is None else _read_with_logprobs(tokens, logprobs, draws)
        )
        return [
            failures.get(row, OmniError(NOT_FINITE) if token == NO_TOKEN else token)
            for row, token in enumerate(drawn)
        ]

    def filters(self, samplings: Sequence[Sampling]) -> Tensor:
        """Returns each row's temperature, `top_k`, `top_p` and `min_p`, on the host."""
        rows = [
            (
                sampling.temperature and max(sampling.temperature, _LEAST_TEMPERATURE),
                self._top_k(sampling),
                sampling.top_p,
                sampling.min_p,
            )
            for sampling in samplings
        ]
        return torch.tensor(rows, dtype=torch.float32)

    def keys(self, generator: torch.Generator, draws: int = 1) -> Tensor:
        """Returns the keys to the noise of a request's next draws, as [draws, 3] on the host."""
        return torch.randint(_RANDOM_RANGE, (draws, 3), generator=generator, dtype=torch.int32)

    def candidates(self, samplings: Sequence[Sampling]) -> int:
        """Returns how many of the likeliest tokens must be put in order for these rows' filters."""
        most = 0
        for sampling in samplings:
            if sampling.temperature:
                nucleus = self._vocabulary if sampling.top_p < 1 else 0
                most = max(most, self._top_k(sampling) or nucleus)
        return most

    def draw(self, logits: Tensor, filters: Tensor, keys: Tensor, candidates: int) -> Tensor:
        """Returns a token, or `NO_TOKEN`, for each row of float32 logits.

        All three tensors are on the device. It never waits for the device, so it can be captured.
        """
        temperature, top_k, top_p, min_p = filters.split(1, dim=1)
        best, likeliest = logits.max(1, keepdim=True)
        is_random = temperature > 0
        # These are proportional to the probabilities, and the likeliest token's is 1.
        weights = ((logits - best) / temperature.where(is_random, 1)).exp()
        floor = min_p
        if candidates:
            floor = torch.maximum(floor, _least_kept(weights, top_k, top_p, candidates))
        # Of waiting times with these rates, each is the shortest with its token's probability.
        speeds = weights.where(weights >= floor, 0) / self._exponential_noise(keys)
        tokens: Tensor = speeds.argmax(1, keepdim=True).where(is_random, likeliest)
        return tokens.where(best.isfinite(), NO_TOKEN)[:, 0]

    def _top_k(self, sampling: Sampling) -> int:
        return sampling.top_k if sampling.top_k < self._vocabulary else 0

    def _exponential_noise(self, keys: Tensor) -> Tensor:
        """Returns [rows, vocabulary] by tabulation: a window of each table and a key, combined."""
        places = self._first_windows + keys[:, :2, None] % _NOISE_WINDOWS
        windows = self._random_bits.index_select(0, places.flatten()).view_as(places)
        bits = windows[:, 0] ^ windows[:, 1] ^ keys[:, 2:]
        # The largest numbers would round to 1, and an infinite wait would tie with a banned token.
        uniform = ((bits + 0.5) / _RANDOM_RANGE).clamp(max=_LARGEST_BELOW_ONE)
        return -torch.log1p(-uniform)

    def _add_biases(self, scores: Tensor, draws: Sequence[TokenDraw]) -> None:
        """Adds `logit_bias` to the flattened logits."""
        indices, amounts = [], []
        for row, (sampler, _, _) in enumerate(draws):
            if sampler.sampling.logit_bias:
                biased, biases = sampler.biases(self._vocabulary)
                indices.append(biased + row * self._vocabulary)
                amounts.append(biases)
        if indices:
            index = self._platform.upload(torch.from_numpy(np.concatenate(indices)))
            scores[index] += self._platform.upload(torch.from_numpy(np.concatenate(amounts)))

    def _penalize(self, scores: Tensor, draws: Sequence[TokenDraw]) -> None:
        """Applies the repetition, presence and frequency penalties to the flattened logits."""
        indices, amounts = [], []
        for row, (sampler, tokens, generated) in enumerate(draws):
            if sampler.has_penalties:
                seen, deductions = sampler.penalties(tokens, generated, self._vocabulary)
                indices.append(seen + row * self._vocabulary)
                factors = np.full_like(deductions, sampler.sampling.repetition_penalty)
                amounts.append(np.stack([factors, deductions]))
        if not indices:
            return
        index = self._platform.upload(torch.from_numpy(np.concatenate(indices)))
        factor, deduction = self._platform.upload(torch.from_numpy(np.concatenate(amounts, 1)))
        before = scores[index]
        scores[index] = torch.where(before < 0, before * factor, before / factor) - deduction

    def _ban(self, scores: Tensor, draws: Sequence[TokenDraw]) -> None:
        indices = [
            sampler.banned(generated, self._vocabulary) + row * self._vocabulary
            for row, (sampler, _, generated) in enumerate(draws)
            if sampler.has_bans(generated)
        ]
        if indices:
            index = self._platform.upload(torch.from_numpy(np.concatenate(indices)))
            scores.index_fill_(0, index, -math.inf)

    def _follow_grammars(self, logits: Tensor, draws: Sequence[TokenDraw]) -> dict[int, OmniError]:
        """Bans what each row's grammar does, and returns the error of each row whose has failed.

        The host works these masks out while the device is still running the model.
        """
        failures: dict[int, OmniError] = {}
        if not any(draw.sampler.matcher for draw in draws):
            return failures
        bitmasks = np.full((len(draws), math.ceil(self._vocabulary / 8)), 0xFF, np.uint8)
        for row, (sampler, tokens, generated) in enumerate(draws):
            if sampler.matcher:
                try:
                    bitmasks[row] = sampler.matcher.bitmask(tokens, generated, self._vocabulary)
                except OmniError as error:
                    failures[row] = error
        mask_bytes = self._platform.upload(torch.from_numpy(bitmasks)).int().flatten()
        bias = self._bias_of_byte.index_select(0, mask_bytes).view(len(draws), -1)
        logits += bias[:, : self._vocabulary]
        return failures


def _read_with_logprobs(tokens: Tensor, logprobs: Tensor, draws: Sequence[TokenDraw]) -> list[int]:
    """Returns the tokens, and gives each sampler its log-probabilities, all in one read."""
    most = min(max(draw.sampler.sampling.logprobs or 0 for draw in draws), logprobs.shape[1])
    column = tokens[:, None]
    values, likeliest = logprobs.topk(most)
    # float32 holds the id of any token exactly.
    columns = [column.float(), logprobs.gather(1, column.clamp(min=0)), likeliest.float(), values]
    drawn = []
    for row, (sampler, _, _) in zip(torch.cat(columns, 1).tolist(), draws, strict=True):
        token, chosen, *alternatives = row
        drawn.append(int(token))
        if sampler.sampling.logprobs is not None:
            top = tuple(zip(map(int, alternatives[:most]), alternatives[most:], strict=True))
            sampler.logprobs = (StepLogprobs(chosen, top[: sampler.sampling.logprobs]),)
    return drawn


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """Returns each row's lowest weight that both `top_k` and `top_p` keep. Ties with it stay."""
    if candidates < weights.shape[1]:
        ranked = weights.topk(candidates).values
    else:
        ranked = weights.sort(descending=True).values
    last = candidates - 1
    kth = ranked.gather(1, (top_k.long() - 1).clamp(0, last)).where(top_k > 0, 0)
    mass = (weights.where(weights >= kth, 0) * _MASS_OF_BEST).long().sum(1, keepdim=True)
    running_mass = (ranked * _MASS_OF_BEST).long().cumsum(1)
    last_in_nucleus = (running_mass < top_p * mass).sum(1, keepdim=True).clamp(max=last)
    return torch.maximum(kth, ranked.gather(1, last_in_nucleus).where(top_p < 1, 0))
