"""What is said for Markdown, amounts, dates and numerals. No voice is needed."""

import random

import pytest

from omni_core.stages.speech.script import ScriptWriter
from omni_core.stages.speech.verbalize import verbalize
from support.streams import cut

MARKS = {"NONE": "", "CLAUSE": "~", "SENTENCE": "|", "LINE": "/", "PARAGRAPH": "¶", "HEADING": "§"}
MARKDOWN = {
    "## Shopping ##\n**Apples** and _pears_": "Shopping.§Apples and pears.",
    "Title\n=====\nOne line\nwraps. Next.\n\nNew one.": "Title.§One line wraps.|Next.¶New one.",
    "\ufeff# A\r\n\r\nb\r\nc  \r\nd\r\r***\re": "A.§b c./d.§e.",
    "- one\n* [x] two\n  wrapped\n  1. inner\n  2. next": "one./two wrapped./1. inner./2. next.",
    "He was\n12. Then he left.": "He was 12.|Then he left.",
    "> **Stop. Now** go\n> on": "Stop.|Now go on.",
    '[A. Link](http://a.b/c_d "Its title") ![a cat](c.png) <https://a.b>': "A. Link a cat https://a.b.",
    "See [this][1] too[^a].\n\n[1]: http://a.b\n[^a]: A note.": "See this too.¶A note.",
    "Run `a_b *c*` now\n```sh\n# *x*\n\nls\n```\nDone": "Run a_b *c* now.¶# *x*/ls.¶Done.",
    "| A | B |\n|---|--:|\n| x | **y** |\n\nA | B\n--|--\nx | y": "A, B./x, y.¶A, B./x, y.",
    "---\ntitle: Hidden\ntags:\n  - a\n---\nText": "Text.",
    "---\nA rule, not front matter\n---\nText": "A rule, not front matter.§Text.",
    "<!-- a\n\nb -->\nAT&amp;T <b>is</b><br>big <img src=a alt='a dog'>": "AT&T is./big a dog.",
    "<!-- never closed\nmore": "never closed more.",
    "~~old~~ \\*new\\* \\\nline": "old *new*/line.",
    "你好。**再见**。": "你好。|再见。",
    "\x1b[1;32mGreen\x1b[0m at 9 \u2103": "Green at 9 degrees Celsius",
    "1. Go\n2. ``` sh\n   pip x\n   ```\n3. **Run**\n\n## Next": "1. Go./2.¶pip x.¶3. Run.§Next.",
    "End.\n\n~~~\n\n**A**\nb\n~~~~~~~\n~~~sh\n# c\n~~~\n# D": "End.§A b.§# c.§D.",
    '**Big note:**Text, *so:*it, a**"b"**': 'Big note:Text, so:it, a"b"',
    "**注意\uff1a**这是**好。**对": "注意\uff1a这是好。|对.",
    "_" + "It goes *on*. " * 80 + "End._ Next": "It goes on.|" * 80 + "End.|Next.",
    "**" + "It goes on. " * 90 + "End.** Next": "It goes on.|" * 90 + "End.|Next.",
    "> [!NOTE]\n> Careful.\n\n> [!tip] A title\n> Go": "Note./Careful.¶A title./Go.",
    "# A {.b #c}\n![](a.png){width=50%}![A cat](a.png){ .b height=2 } sat": "A.§A cat sat.",
    '<video controls src="a.mp4">A</video> <input type="x" checked><audio loop>b': "A b.",
    # These only look like Markdown.
    "2 * 3 * 4 and 2*3*4": "2 times 3 times 4 and 2 times 3 times 4.",
    "#1 is snake_case_name, f[i](x), a[i][j]": "number 1 is snake_case_name, f[i](x), a[i][j]",
    "If a < b, a <b and c> d, List<String>": "If a less than b, a b and c d, List String.",
    "    An indented\n    *paragraph*.": "An indented paragraph.",
    "[Alice]: Hello\n\nA *lone star. And [bracket": "[Alice]: Hello.¶A *lone star.|And [bracket.",
}
ENGLISH = {
    "$500, $1, $1.50, $0.05": "500 dollars, 1 dollar, 1 dollar and 50 cents, 5 cents",
    "$2.5 million, £3m, 5 €": "2.5 million dollars, 3 million pounds, 5 euros",
    "a $5 bill, $5-10, $9/month": "a 5 dollar bill, 5 to 10 dollars, 9 dollars per month",
    "$1,200.00 or $1999": "1,200 dollars or 1999 dollars",
    "1 kg, 5-10km, -2.50 °C": "1 kilogram, 5 to 10 kilometers, -2.50 degrees Celsius",
    "2026-12-29": "December twenty-ninth, twenty twenty-six",
    "March 3, 1984": "March third, nineteen eighty-four",
    "on 3 Sept. 1905": "on the third of September nineteen oh-five",
    "12/29/2005, 1/2/2005": "December twenty-ninth, two thousand five, 1, 2, two thousand five",
    "the mid-1990s, the '80s": "the mid-nineteen nineties, the eighties",
    "1914\u20131918": "nineteen fourteen to nineteen eighteen",
    "10:05, 12:00, 9:00 a.m. to 5pm": "10 oh 5, 12 o'clock, 9 A-M to 5 P-M",
    "2 3/4 cups, 555-1234": "2 and three quarters cups, 5 5 5, 1 2 3 4",
    "World War II, World War I began": "World War two, World War one began",
    "Henry VIII, Elizabeth I of England": "Henry the eighth, Elizabeth the first of England",
    "Chapter IV, Part I, an IV drip": "Chapter four, Part one, an I-V drip",
    "CHAPTER I. Down, CHAPTER V. THE END": "CHAPTER one. Down, CHAPTER five. THE END",
    "Chapter L, Chapter XCII": "Chapter fifty, Chapter ninety-two",
    "Act I Scene V": "Act one Scene five",
    "Type I, King Charles I, too": "Type one, King Charles the first, too",
    "$x^2$ and $2n$, $$2 + y$$": "x to the power of 2 and 2n, 2 + y",
    "$5 and $10, $5-$10": "5 dollars and 10 dollars, 5 to 10 dollars",
    "250-1250, 1500-3000, 1000-2000 feet": "250 to 1250, 1500 to 3000, 1000 to 2000 feet",
    "1939-45, 500 by 2030": "nineteen thirty-nine to 45, 500 by twenty thirty",
    "90210-1234, 1-800-FLOWERS": "9 0 2 1 0, 1 2 3 4, 1, 8 0 0, FLOWERS",
    "Dr. J. Smith vs. the U.S. Army... no": "Dr J Smith versus the U-S Army, no",
}
LEFT_ALONE = [
    "Tell Peter I, too, agree with the best part I, for one, read in THE BOOK I WROTE",
    "After the American Civil War I left Part C, a CD, 1024 by 768, 1920 by 1080",
    "I told Henry I was late, and so did I.",
    "the chapter I read, the King I met, Malcolm X, size XL, MIX, an X-ray",
    "1234 items, 50%, the 3rd, 5G, 24/7, COVID-19, v1.2.3, 3.1984, 978-3-16, C#, 2026-13-45",
]


def script(pieces):
    writer = ScriptWriter("en_US")
    return [utterance for piece in pieces for utterance in writer.feed(piece)] + writer.finish()


@pytest.mark.parametrize("markdown", MARKDOWN)
def test_markdown(markdown):
    sentences = [utterance for utterance in script([markdown]) if not utterance.is_draft]
    assert "".join(MARKS[said.pause.name] + said.text for said in sentences) == MARKDOWN[markdown]


def test_the_cut_of_the_pieces_changes_nothing():
    generator = random.Random(0)
    parts = [*MARKDOWN, *ENGLISH, *"*[]`<>#|\r\n", "so " * 120, "x" * 1100]
    for _ in range(150):
        chosen = generator.choices(parts, k=generator.randrange(6))
        text = "".join(part + generator.choice(["", " ", "\n", "\n\n"]) for part in chosen)
        assert script(cut(text, generator)) == script([text])


@pytest.mark.parametrize("start", ["", "**Yes**, ", "1. ", "- ", "> ", "[Yes](a.b), "])
def test_a_sentence_is_released_before_its_line_ends(start):
    [utterance] = ScriptWriter("en_US").feed(f"{start}it rains. It")
    assert utterance.text.endswith("it rains.")


@pytest.mark.parametrize("text", [*ENGLISH, *LEFT_ALONE])
def test_english(text):
    assert verbalize(text, "en_US") == ENGLISH.get(text, text)


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("de_DE", "$500, 1,50 €, 5 km, 1984", "500 US-Dollar, 1 Euro 50, 5 Kilometer, 1984"),
        ("de", "€2,5 Millionen, a < b, #1", "2,5 Millionen Euro, a < b, #1"),
        ("fr_FR", "2026-12-29, Louis XIV, le XIXe", "29 décembre 2026, Louis 14, le 19e"),
        ("es_MX", "$500", "500 pesos mexicanos"),
        ("en-gb-x-rp", "2005-12-29", "the twenty-ninth of December two thousand five"),
        ("unheard-of", "$500, 5 km", "$500, 5 km"),
    ],
)
def test_a_voice_gets_the_words_of_its_own_language(language, text, expected):
    assert verbalize(text, language) == expected
