"""Streamed text against whole text, on real tokenizers, and why `DecodeStream` cannot make it."""

import random
from functools import cache, partial

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.decoders import DecodeStream

from omni_core.stages.text.detokenizer import Detokenizer
from support.text import tokenizer

PIECES = ["a", " b", "the", " ", "\n", "é", "語", "🙂"]


@cache
def sentencepiece():
    """Llama's own tokenizer class, with a small vocabulary, so most characters become bytes."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", "a", "b", "▁a", "▁b"]
    vocabulary = {name: token for token, name in enumerate(names)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")])


def streamed(model_tokenizer, tokens, skips=False):
    decode = partial(model_tokenizer.decode, skip_special_tokens=skips)
    detokenizer = Detokenizer(decode, [])
    return [detokenizer.add(token) for token in tokens], detokenizer.finish()


def streamed_by_the_library(model_tokenizer, tokens, skips=False):
    stream = DecodeStream(skip_special_tokens=skips)
    return [stream.step(model_tokenizer.backend_tokenizer, token) or "" for token in tokens]


@given(
    st.text("ab é語🙂\n", max_size=12),
    st.lists(st.text("ab 語", min_size=1, max_size=3), max_size=2),
)
def test_streamed_text_is_the_whole_text_up_to_the_first_stop(text, stops):
    detokenizer, shown = Detokenizer(tokenizer().decode, stops), []
    for token in tokenizer().encode(text):
        if not detokenizer.stopped:
            shown.append(detokenizer.add(token))
    ends = [(text.find(stop) + len(stop), -len(stop)) for stop in stops if stop in text]
    assert "".join(shown) + detokenizer.finish() == text[: sum(min(ends)) if ends else None]
    assert "\ufffd" not in "".join(shown)


@pytest.mark.parametrize("load", [tokenizer, sentencepiece])
@pytest.mark.parametrize("skips", [True, False])
def test_well_formed_text_streams_as_the_library_streams_it(load, skips):
    draw = random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices([*PIECES, load().eos_token], k=12))
        tokens = load().encode(text, add_special_tokens=False)
        pieces, rest = streamed(load(), tokens, skips)
        assert pieces == streamed_by_the_library(load(), tokens, skips)
        assert "".join(pieces) + rest == load().decode(tokens, skip_special_tokens=skips)


def test_an_answer_that_ends_inside_a_character_keeps_its_last_token():
    tokens = tokenizer().encode("a 語")[:2]
    pieces, rest = streamed(tokenizer(), tokens)
    assert "".join(pieces) + rest == "a \ufffd"
    assert "".join(streamed_by_the_library(tokenizer(), tokens)) == "a"


def test_a_stray_byte_does_not_fail_the_answer():
    tokens = sentencepiece().convert_tokens_to_ids(["a", "<0x0A>", "<0xE8>", "▁b"])
    assert streamed(sentencepiece(), tokens) == (["a", "\n", "", "\ufffd b"], "")
    with pytest.raises(Exception, match="Invalid prefix"):
        streamed_by_the_library(sentencepiece(), tokens)
