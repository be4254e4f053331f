import random

import pytest

from omni_core.stages.speech.sentences import MAX_SENTENCE, SentenceSplitter
from support.streams import cut

SPLITS = [
    "One.| Two!| Three?!| Four",
    "Dr. Smith paid $3.50 to Mrs. Jones.| She left.",
    "J. R. R. Tolkien saw the U.S. Army, e.g. Patton.| It was 1944.| Then peace.",
    "So do I.| The rest is pears, figs, etc. and nuts, etc.| They keep.",
    "Steps:|\n1. Mix it.|\r\n2. Bake it.| 3. Eat|\n\n- Done",
    "Do this: 1. Mix.| Then rest.",
    'He said "Stop."| She ran.| "Why?" he asked.| (Nobody knew.)| **Fine.**| End',
    "Well... maybe...| No.| See No. 5 in main.py at 5 p.m. today.",
    "Use plan B.|\nGo",
    "你好。|他说「好。」|再见\uff01|好",
]


def split(pieces):
    splitter = SentenceSplitter()
    return [sentence for piece in pieces for sentence in splitter.feed(piece)] + splitter.finish()


@pytest.mark.parametrize("marked", SPLITS)
def test_sentences(marked):
    text, expected = marked.replace("|", ""), [part.strip() for part in marked.split("|")]
    assert split([text]) == split(text) == expected


def test_a_sentence_is_released_by_the_character_after_it():
    splitter = SentenceSplitter()
    assert [splitter.feed(piece) for piece in ("It is 3.", "5.", " ")] == [[], [], ["It is 3.5."]]


def test_the_cut_of_the_pieces_changes_nothing():
    generator = random.Random(0)
    parts = [*" ".join(SPLITS).replace("|", "").split(" "), *'.!"\n\u2028 ', "so " * 70, "x" * 290]
    for _ in range(300):
        chosen = generator.choices(parts, k=generator.randrange(40))
        text = "".join(part + generator.choice(["", " ", " "]) for part in chosen)
        whole = split([text])
        assert split(cut(text, generator)) == whole
        assert "".join("".join(whole).split()) == "".join(text.split())
        assert all(0 < len(sentence) <= MAX_SENTENCE for sentence in whole)


def test_an_endless_sentence_is_cut_at_a_clause_or_a_word():
    assert SentenceSplitter().feed("word " * 30 + "end, " + "word " * 40) == ["word " * 30 + "end,"]
    assert set(" ".join(split(["seven " * 200])).split()) == {"seven"}
