"""A prompt that cannot fit is refused at a small cost, and one that fits never is."""

import threading

import pytest
import transformers

from omni_core.plugin.errors import ContextLengthError
from omni_core.runtime.executors.serving import portable
from omni_core.stages.text.template import ChatTemplate
from support.text import SMOL

CONTEXT = 8192


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture
def tokenised(tokenizer, monkeypatch):
    """The length of each text that the tokenizer is given."""
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more)
    )
    return lengths


def chat(content, count):
    return [{"role": "user", "content": content}] * count


@pytest.mark.parametrize("word", ["word ", "<|im_end|>"])
def test_a_huge_chat_is_refused_before_it_is_tokenised(tokenizer, tokenised, word):
    with pytest.raises(ContextLengthError, match=r"at least \d+ tokens.*`max_model_len`"):
        ChatTemplate(tokenizer).tokens(chat(word * (98_800 // len(word)), 330), {}, CONTEXT)
    assert tokenised == []


@pytest.mark.parametrize(("word", "count"), [("a1", 6), ("\t \n", 330), ("語", 100)])
@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_a_chat_under_the_bound_is_tokenised_only_until_it_overflows(
    tokenizer, tokenised, monkeypatch, word, count, template
):
    if template:
        monkeypatch.setattr(tokenizer, "chat_template", template)
    with pytest.raises(ContextLengthError):
        ChatTemplate(tokenizer).tokens(chat(word * (98_800 // len(word)), count), {}, CONTEXT)
    assert 0 < sum(tokenised) < 200_000


def test_a_long_chat_that_just_fits_has_the_stock_tokens(tokenizer):
    messages = chat("-" * 30_000 + " And so on, 12345.\n", 6)
    stock = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ChatTemplate(tokenizer).tokens(messages, {}, len(stock) + 1) == stock
    with pytest.raises(ContextLengthError, match=f"has {len(stock)} tokens"):
        ChatTemplate(tokenizer).tokens(messages, {}, len(stock))


def test_text_that_the_template_leaves_out_does_not_count(tokenizer, monkeypatch):
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    assert (
        len(ChatTemplate(tokenizer).tokens(chat("hm" * 40_000 + "</think> Yes", 30), {}, 64)) == 30
    )


def test_the_refusal_keeps_its_type_on_its_way_from_a_worker():
    assert type(portable(ContextLengthError("Shorten it."))) is ContextLengthError


def test_one_chat_is_tokenised_while_another_is(tokenizer, monkeypatch):
    template, encode = ChatTemplate(tokenizer), tokenizer.encode
    expected, beside = template.tokens(chat("Hi", 1), {}, CONTEXT), []

    def encode_beside_another(text, **more):
        if "slow" in text:
            other = threading.Thread(
                target=lambda: beside.append(template.tokens(chat("Hi", 1), {}, CONTEXT))
            )
            other.start()
            other.join(60)
        return encode(text, **more)

    monkeypatch.setattr(tokenizer, "encode", encode_beside_another)
    template.tokens(chat("slow", 1), {}, CONTEXT)
    assert beside == [expected]
