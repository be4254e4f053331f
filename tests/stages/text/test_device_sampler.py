"""The accelerators' sampler, run on host tensors, against transformers' own filters."""

import pytest
import torch
import transformers

from omni_core.api import OmniError
from omni_core.kernels.platforms import open_platform
from omni_core.stages.text.device_sampler import DeviceSampler
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.sampler import Sampler, TokenDraw, sample_on_host

VOCABULARY = 60
FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 1.2, "top_k": 20, "top_p": 0.8},
    {"temperature": 2.0, "min_p": 0.2, "top_k": 1000},
    {"temperature": 1.0, "top_p": 1e-9},
]


@pytest.fixture(scope="module")
def sample():
    return DeviceSampler(open_platform("cpu").platform, VOCABULARY)


def new_draw(seed=0, tokens=(), generated=0, **options):
    return TokenDraw(Sampler(Sampling(seed=seed, max_tokens=99, **options)), tokens, generated)


def probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits[None] / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    return transformers.MinPLogitsWarper(min_p)(None, scores).softmax(1)[0]


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_tokens_are_as_frequent_as_transformers_probabilities(sample, options):
    count, logits = 20_000, 2 * torch.randn(VOCABULARY)
    sampler = new_draw(**options).sampler
    filters = sample.filters([sampler.sampling]).expand(count, -1)
    keys, candidates = sample.keys(sampler.generator, count), sample.candidates([sampler.sampling])
    tokens = sample.draw(logits.expand(count, -1), filters, keys, candidates)
    found, expected = (
        tokens.bincount(minlength=VOCABULARY),
        count * probabilities(logits, **options),
    )
    assert not found[expected == 0].any()
    assert ((found - expected).abs() <= 4.5 * expected.sqrt() + 1).all()


def test_a_seed_gives_the_same_tokens_alone_and_in_any_batch(sample):
    settings = [*FILTERS, {"temperature": 0.0}]
    # In bfloat16, many logits are tied.
    steps = (torch.randn(40, len(settings), VOCABULARY) + 32).bfloat16()
    draws = [new_draw(seed, **options) for seed, options in enumerate(settings)]
    together = torch.tensor([sample(logits, draws) for logits in steps])
    for row, options in enumerate(settings):
        draw = new_draw(row, **options)
        assert [sample(logits[row, None], [draw])[0] for logits in steps] == together[
            :, row
        ].tolist()
    other_seed = new_draw(99, **settings[0])
    assert [sample(logits[:1], [other_seed])[0] for logits in steps] != together[:, 0].tolist()
    assert torch.equal(together[:, -1], steps[:, -1].argmax(1))


def test_penalties_and_bans_give_the_hosts_tokens(sample):
    settings = [
        {"repetition_penalty": 3.0},
        {},
        {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 0.8},
        {"min_tokens": 10, "stop_token_ids": frozenset({0, 1, VOCABULARY})},
        {"suppressed": (0, 2)},
    ]
    logits = torch.linspace(3, -3, VOCABULARY).repeat(len(settings), 1)

    def answers(sample):
        draws = [new_draw(tokens=[1, -1, 3, VOCABULARY], **options) for options in settings]
        for generated in range(30):
            draws = [draw._replace(generated=generated) for draw in draws]
            for draw, token in zip(draws, sample(logits.clone(), draws), strict=True):
                draw.tokens.append(token)
        return [draw.tokens[4:] for draw in draws]

    found = answers(sample)
    assert found == answers(sample_on_host)
    assert found[0][:4] == [0, 2, 4, 5]
    assert found[1] == [0] * 30
    assert found[2][:3] == [1, 3, 0]
    assert found[3][9:11] == [2, 0]
    assert found[4] == [1] * 30


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_fails_only_its_own_row(sample, temperature, bad):
    logits = torch.full((2, VOCABULARY), -torch.inf)
    logits[:, 5] = 1
    logits[0, 9] = bad
    failure, token = sample(logits, [new_draw(temperature=temperature, top_p=0.9)] * 2)
    assert isinstance(failure, OmniError)
    assert "NaNs" in str(failure)
    assert token == 5


def test_the_only_token_left_is_drawn_even_with_the_largest_noise(sample):
    logits = torch.full((1, VOCABULARY), -torch.inf)
    logits[0, 5] = 0
    windows = sample._random_bits[sample._first_windows[:, 5].long()]
    keys = torch.tensor([[0, 0, windows[0] ^ windows[1] ^ (2**31 - 1)]], dtype=torch.int32)
    filters = sample.filters([Sampling(seed=0, max_tokens=1, temperature=1.0)])
    assert sample._exponential_noise(keys)[0, 5] > 16
    assert sample.draw(logits, filters, keys, candidates=0).tolist() == [5]
