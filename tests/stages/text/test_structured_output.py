"""Grammars, log-probabilities and biases on SmolLM2's real weights. `ci/lane vllm` uses vLLM."""

import json
from queue import Queue

import jsonschema
import pytest
import torch
import transformers

from omni_core.api import InputError
from omni_core.stages.text.engine import Sampling
from support.text import SMOL, answer, pieces, text_stage

BLOCK_BYTES = 16 * 30 * 2 * 3 * 64 * 4  # Tokens, layers, K and V, heads, head size, float32.
QUESTION = "What is the capital of France?"
CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "millions": {"type": "integer", "minimum": 1, "maximum": 20},
        "coastal": {"type": "boolean"},
    },
    "required": ["city", "millions", "coastal"],
}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY, "strict": True}}


@pytest.fixture(scope="module", params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def stage(request):
    # The cache holds one answer with ease, and not four.
    values = {"max_model_len": 144, "max_num_seqs": 4, "kv_cache_memory_bytes": 10 * BLOCK_BYTES}
    stage = text_stage(SMOL, engine=request.param, enable_prefix_caching=True, **values)
    yield stage
    stage.close()


@pytest.fixture(scope="module")
def stock():
    """Returns the greedy tokens of transformers' `generate`, and each step's log-probabilities."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def generate(input_ids=prompt["input_ids"], **options):
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=6,
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )
        tokens = output.sequences[0, input_ids.shape[1] :].tolist()
        return tokens, torch.cat(output.logits).log_softmax(1)

    return generate


def test_the_answer_fits_and_is_spaced_as_people_write(stage):
    text = answer(stage, QUESTION, response_format=AS_CITY, top_p=0, temperature=1.5)[1]
    jsonschema.validate(json.loads(text), CITY)
    assert text == json.dumps(json.loads(text))
    assert json.loads(text)["city"] == "Paris"


def test_samples_that_preempt_each_other_each_keep_their_place(stage):
    chunks = pieces(stage, QUESTION, n=4, response_format=AS_CITY, temperature=1.5)
    texts = ["".join(c.text for c in chunks if c.sample == sample) for sample in range(4)]
    for text in texts:
        jsonschema.validate(json.loads(text), CITY)
    assert len(set(texts)) > 1
    if stage.effective()["engine"] == "embedded":
        assert stage.engine.scheduler.preemptions


def test_a_bias_for_the_end_token_cannot_cut_an_answer_short(stage):
    chunks = pieces(stage, QUESTION, response_format=AS_CITY, logit_bias={2: 100}, max_tokens=4)
    assert chunks[-1].finish_reason == "length"


def test_a_grammar_may_name_control_tokens(stage):
    grammar = 'start: <[1]> "user" <[3]>\n'
    sampling = Sampling(seed=0, max_tokens=8, stop_token_ids=frozenset({2}), grammar=grammar)
    deliveries, tokens = Queue(), []
    stage.engine.submit([504, 3575], sampling, deliveries.put)
    while not (delivery := deliveries.get(timeout=300)).finish_reason:
        tokens += delivery.ids
    assert ([*tokens, *delivery.ids], delivery.finish_reason) == ([1, 4093, 3, 2], "stop")


@pytest.mark.parametrize("bias", [{}, {504: -100.0, 7042: 3.0, 28: 6.5}], ids=["plain", "biased"])
def test_tokens_and_logprobs_equal_transformers(stage, stock, bias):
    sequence_bias = [[[token], amount] for token, amount in bias.items()] or None
    tokens, expected = stock(sequence_bias=sequence_bias, repetition_penalty=1.2)
    options = {"logit_bias": bias, "repetition_penalty": 1.2, "logprobs": True, "top_logprobs": 5}
    found = [step for c in pieces(stage, QUESTION, max_tokens=6, **options) for step in c.logprobs]
    assert [step.token for step in found] == tokens
    assert (tokens[0] == 504) == (not bias)
    for step, logprobs in zip(found, expected, strict=True):
        values, likeliest = logprobs.topk(5)
        assert step.logprob == pytest.approx(float(logprobs[step.token]), abs=1e-3)
        assert [other.token for other in step.top] == likeliest.tolist()
        assert [other.logprob for other in step.top] == pytest.approx(values.tolist(), abs=1e-3)


def test_logprobs_under_a_grammar_are_the_models_own_or_refused(stage, stock):
    options = {"response_format": AS_CITY, "logprobs": True, "max_tokens": 1}
    if stage.effective()["engine"] == "vllm":
        with pytest.raises(InputError, match="`logprobs` cannot go with"):
            pieces(stage, QUESTION, **options)
        return
    (first,) = [step for chunk in pieces(stage, QUESTION, **options) for step in chunk.logprobs]
    (prompt,) = pieces(stage, QUESTION, response_format=AS_CITY, prompt_only=True)
    expected = stock(input_ids=torch.tensor([prompt.tokens]))[1]
    assert first.logprob == pytest.approx(float(expected[0, first.token]), abs=1e-3)
