"""Drawing under a grammar, with biases and log-probabilities, on both of the samplers."""

import json

import pytest
import torch

from omni_core.api import InputError
from omni_core.kernels.platforms import open_platform
from omni_core.stages.text.device_sampler import DeviceSampler
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.grammar import GrammarCompiler, json_expression
from omni_core.stages.text.sampler import Sampler, TokenDraw, sample_on_host
from support.grammars import ENDS, grammar_of, random_answer, small_compiler, small_tokenizer

PAIR = grammar_of(
    {"type": "array", "items": {"enum": ["a b", "é"]}, "minItems": 2, "maxItems": 2},
)
PADDING = 5
VOCABULARY = len(small_tokenizer()) + PADDING


@pytest.fixture(scope="module", params=["host", "device"])
def sample(request):
    if request.param == "host":
        return sample_on_host
    return DeviceSampler(open_platform("cpu").platform, VOCABULARY)


def new_draw(tokens=(), **options):
    sampler = Sampler(Sampling(seed=0, max_tokens=9, **options), small_compiler())
    return TokenDraw(sampler, list(tokens), len(tokens))


def assert_is_a_pair(tokens, kind="bytes"):
    first, second = json.loads(small_tokenizer(kind).decode(tokens))
    assert {first, second} <= {"a b", "é"}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.0},
        {"top_k": 1},
        {"top_p": 0.0},
        {"min_p": 1.0, "repetition_penalty": 5.0},
        {"logit_bias": {0: 100.0, 2: 100.0, small_tokenizer().vocab["["]: -100.0}},
        {"generation_config": {"typical_p": 0.1, "remove_invalid_values": True}, "top_k": 1},
        {"generation_config": {"no_repeat_ngram_size": 1}},
        {"generation_config": {"exponential_decay_length_penalty": (1, 2.0)}},
    ],
    ids=str,
)
def test_the_grammar_comes_before_every_other_setting(sample, options):
    assert_is_a_pair(random_answer(PAIR, 0, sample=sample, padding=PADDING, **options))


def test_a_greedy_draw_that_skips_the_mask_takes_the_masks_token():
    record = {"properties": {"99a": {"type": "number"}, "b": {"maxLength": 3}}, "required": ["99a"]}
    array = json_expression({"type": "array", "items": record, "minItems": 1}, strict=True)
    grammar = f'start: /[a-z]{{0,2}}/ <[2]> {array} ("!" | <[2]>)?'
    on_device = DeviceSampler(open_platform("cpu").platform, VOCABULARY)
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        samplers = [new_draw(grammar=grammar).sampler for _ in range(2)]
        tokens = []
        while len(tokens) < 40 and ENDS.isdisjoint(tokens):
            logits = torch.randn(1, VOCABULARY, generator=generator)
            logits[0, [0, 2, *small_tokenizer().convert_tokens_to_ids([*'"]}{9', '{"'])]] += 2
            first, second = ([TokenDraw(sampler, tokens, len(tokens))] for sampler in samplers)
            drawn = sample_on_host(logits.clone(), first)
            assert drawn == on_device(logits, second)
            tokens += drawn


def test_a_forced_end_token_does_not_break_the_grammar():
    forced = {"forced_eos_token_id": 0}
    assert random_answer(PAIR, 0, max_tokens=3, generation_config=forced) is None


@pytest.mark.parametrize("end", sorted(ENDS))
def test_each_end_token_may_end_an_answer_and_only_a_whole_one(sample, end):
    logits = torch.zeros(2, VOCABULARY).index_fill(1, torch.tensor(end), 9)
    letter = small_tokenizer().vocab["a"]
    draws = [new_draw(said, grammar='start: <[2]> "a"') for said in ([2], [2, letter])]
    assert sample(logits, draws) == [letter, end]


@pytest.mark.parametrize("kind", ["byte fallback", "metaspace"])
def test_sentencepiece_tokenizers(kind):
    for seed in range(4):
        assert_is_a_pair(random_answer(PAIR, seed, kind), kind)
    assert small_compiler(kind).token_bytes(small_tokenizer(kind).vocab['▁"']) == b' "'


def test_a_tokenizer_without_bytes_or_an_end_is_refused_only_for_grammars():
    endless = GrammarCompiler(small_tokenizer(), VOCABULARY, ())
    for compiler in (small_compiler("word pieces"), endless):
        with pytest.raises(InputError, match="tokenizer cannot follow a grammar"):
            compiler.check(PAIR)
        assert compiler.token_bytes(2) == b"<call>"


def test_a_matcher_that_fails_fails_its_row_and_does_not_end_the_answer(sample):
    logits = torch.arange(VOCABULARY).repeat(2, 1).float()
    failed, free = sample(logits, [new_draw([2], grammar=PAIR), new_draw()])
    assert isinstance(failed, InputError)
    assert free == VOCABULARY - 1


def test_logprobs_are_those_of_the_raw_logits(sample):
    logits = torch.randn(4, VOCABULARY)
    expected = logits.log_softmax(1)
    draws = [
        new_draw([7], logprobs=3, logit_bias={7: 100.0}, temperature=0.5, presence_penalty=2.0),
        new_draw(),
        new_draw(logprobs=0, grammar="start: <[2]>"),
        new_draw(logprobs=1, suppressed=(int(logits[3].argmax()),)),
    ]
    tokens = sample(logits.clone(), draws)
    assert tokens == [7, logits[1].argmax(), 2, logits[3].topk(2).indices[1]]
    assert draws[1].sampler.logprobs == ()
    for row, count in [(0, 3), (2, 0), (3, 1)]:
        ((chosen, top),) = draws[row].sampler.logprobs
        values, likeliest = expected[row].topk(count)
        assert chosen == pytest.approx(float(expected[row, tokens[row]]))
        assert [token for token, _ in top] == likeliest.tolist()
        assert [value for _, value in top] == pytest.approx(values.tolist())


def test_a_bias_comes_before_the_repetition_penalty(sample):
    logits = torch.zeros(1, VOCABULARY).index_fill(1, torch.tensor(8), 3)
    assert sample(logits, [new_draw([7], logit_bias={7: 4.0}, repetition_penalty=2.0)]) == [8]
