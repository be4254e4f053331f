"""Rewrites the money, dates, times and numerals of English, which CLDR has no spoken forms for."""

import re
from collections.abc import Callable
from functools import cache

from babel.dates import get_month_names
from roman_numerals import InvalidRomanNumeralError, RomanNumeral
from unicode_rbnf import FormatPurpose, RbnfEngine

_AMOUNT = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "€": ("euro", "euros", "cent", "cents"),
    "¥": ("yen", "yen", "sen", "sen"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
_SCALE = rf"(?i: (?:{'|'.join(_SCALES.values())})|{'|'.join(_SCALES)})\b"
_SYMBOL = f"[{''.join(_CURRENCIES)}]"
_MONEY = re.compile(
    rf"(?P<article>\b[Aa]n? )?(?P<country>\b[A-Z]{{1,2}})?(?P<symbol>{_SYMBOL}) ?"
    rf"(?:(?P<low>{_AMOUNT})(?P<low_scale>{_SCALE})?"
    rf"(?:[-\u2013]{_SYMBOL}?| ?[-\u2013] ?{_SYMBOL})(?=\d))?"
    rf"(?P<amount>{_AMOUNT})(?P<scale>{_SCALE})?(?: dollars\b)?(?P<per>/(?=[a-z]))?"
)

_MONTHS = list(get_month_names(locale="en").values())
_MONTH_BY_ABBREVIATION = {month[:3]: month for month in _MONTHS}
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)}|Sept|{'|'.join(_MONTH_BY_ABBREVIATION)})\b"
_DAY = r"(?P<day>3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?(?:[-\u2013](?P<last>\d\d?))?"
_YEAR = r"(?:1\d|20)\d\d"
_START = r"(?<![\w.,:/-])"
_END = r"(?![\w%]|[.,:/-]\d)"
_BEFORE_A_YEAR = re.compile(
    rf"\b(?:in|since|until|year|{'|'.join(_MONTHS)})(?: [\w-]+,)? $", re.IGNORECASE
)
_BEFORE_A_DECADE = "(?:[Tt]he|my|your|his|her|our|their|early|mid|late|and)[ -]"
_COUNTED_THINGS = re.compile(r" (?!(?:was|has|his|its|this)\b)(?:[a-z]{2,}s|people|men|feet)\b")
_RANGE_START = re.compile(r"(?<![\w.,:])(\d[\d.,]*) to $")
_RANGE_END = re.compile(r" to (\d{3,}|\d[\d.,]+\d)\b")
_SIDE_AFTER = re.compile(r" (?:by|x|\u00d7) \d{3}")
_SIDE_BEFORE = re.compile(r"\d{3} (?:x|\u00d7) $")
_BY_BEFORE = re.compile(r"\d{3} by $")
_FIRST_LIKELY_DEADLINE = 1800
"""From this number on, "500 by 2030" is taken for a deadline, and below it for a size."""

_NUMBERED_THINGS = (
    "act|annex|appendix|article|book|bowl|canto|chapter|class|episode|figure|grade|level|part|"
    "phase|scene|section|stage|table|title|type|volume|war"
)
_RULERS = (
    "Alexander|Alfonso|Benedict|Boniface|Carlos|Catherine|Charles|Christian|Clement|Constantine|"
    "Edward|Elizabeth|Felipe|Ferdinand|Francis|Frederick|George|Gregory|Gustav|Henry|Innocent|"
    "Isabella|Ivan|James|John|Joseph|Leo|Leopold|Louis|Mary|Mehmed|Napoleon|Nicholas|Otto|Paul|"
    "Peter|Philip|Pius|Ramesses|Richard|Robert|Urban|Victor|Wilhelm|William"
)
_TITLES = "King|Queen|Pope|Emperor|Empress|Tsar|Czar|Sultan|Pharaoh|Prince|Kaiser"
_AFTER_THING = re.compile(rf"\b(?:{_NUMBERED_THINGS}|vol\.)s? $", re.IGNORECASE)
_AFTER_TITLE = re.compile(rf"\b(?:{_TITLES}) (?:[A-Z]\w+ ){{1,2}}$")
_AFTER_RULER = re.compile(rf"\b(?:{_RULERS}) $")
_AFTER_FULL_NAME = re.compile(rf"\b(?:{_RULERS}) (?:[A-Z][\w.]* ){{1,2}}$")
_AFTER_NAME = re.compile(r"(?!An? |The )\b[A-Z][a-z]+ $")
_AFTER_DIVISION = re.compile(r"\b(?=[A-Z])(?i:act|book|canto|chapter|part|scene|volume) $")
_AFTER_CHAPTER = re.compile(r"\b(?:canto|chapter|psalm|sonnet) $", re.IGNORECASE)
_AFTER_ARTICLE = re.compile(r"\b(?:the|an?|this|that|every|my) (?:[a-z]+ )??\w+ $", re.IGNORECASE)
_NEVER_AFTER_THE_PRONOUN = re.compile(r"$|[.:;!?)]|['\u2019]s\b| (?:of [A-Z]|(?:is|has)\b)")
_SELDOM_AFTER_THE_PRONOUN = re.compile(r",| (?:\u2014|(?:of|in)\b)")


def say_money(sentence: str) -> str:
    """Rewrites amounts such as $1.50, £3m and $5-10 million."""
    return _MONEY.sub(_say_amount, sentence)


def say_numerals(sentence: str) -> str:
    """Rewrites dates, times, ranges, Roman numerals, and the signs that stand beside numbers."""
    for pattern, replacement in _RULES:
        sentence = re.sub(pattern, replacement, sentence)
    return sentence


@cache
def _engine() -> RbnfEngine:
    return RbnfEngine.for_language("en")


def _spell(number: int | str, purpose: FormatPurpose = FormatPurpose.CARDINAL) -> str:
    return _engine().format_number(int(number), purpose).text


def _ordinal(number: int | str) -> str:
    return _spell(number, FormatPurpose.ORDINAL)


def _year(number: str) -> str:
    return _spell(number, FormatPurpose.YEAR)


def _with_scale(amount: str, scale: str | None) -> str:
    name = (scale or "").strip().lower()
    return f"{amount} {_SCALES.get(name, name)}".rstrip()


def _say_amount(match: re.Match[str]) -> str:
    one, many, one_cent, many_cents = _CURRENCIES[match["symbol"]]
    if match["article"]:  # As in "a five dollar bill".
        many, many_cents = one, one_cent
    country = f"{match['country']} " if match["country"] else ""
    amount = match["amount"]
    whole, _, cents = amount.partition(".")
    if len(cents) != 2 or match["scale"] or match["low"]:
        whole, cents = _with_scale(amount, match["scale"]), ""
    if match["low"]:
        whole = f"{_with_scale(match['low'], match['low_scale'])} to {whole}"
    cents = cents.lstrip("0")
    parts = []
    if whole.strip("0") or not cents:
        parts.append(f"{whole or 0} {country}{one if whole == '1' else many}")
    if cents:
        parts.append(f"{cents} {one_cent if cents == '1' else many_cents}")
    return (match["article"] or "") + " and ".join(parts) + (" per " if match["per"] else "")


def _say_slashed_date(match: re.Match[str]) -> str:
    first, second, year = int(match[1]), int(match[2]), match[3]
    if 1 <= first <= 12 < second <= 31:
        return f"{_MONTHS[first - 1]} {second}, {year}"
    if 1 <= second <= 12 < first <= 31:
        return f"{first} {_MONTHS[second - 1]} {year}"
    return f"{first}, {second}, {year}"  # Either may be the month, so the listener decides.


def _days(match: re.Match[str], article: str = "") -> str:
    days = [match["day"], match["last"]] if match["last"] else [match["day"]]
    return " to ".join(article + _ordinal(day) for day in days)


def _say_month_and_day(match: re.Match[str]) -> str:
    return f"{_MONTH_BY_ABBREVIATION[match['month'][:3]]} {_days(match)}"


def _say_day_and_month(match: re.Match[str]) -> str:
    return f"{_days(match, 'the ')} of {_MONTH_BY_ABBREVIATION[match['month'][:3]]}"


def _say_time(match: re.Match[str]) -> str:
    hour, minute = int(match["hour"]), int(match["minute"])
    if minute:
        return f"{hour} oh {minute}" if minute < 10 else f"{hour} {minute}"
    if re.match(r" ?[ap]\.?m\b", match.string[match.end() :], re.IGNORECASE):
        return f"{hour}"
    return f"{hour} o'clock" if 1 <= hour <= 12 else f"{hour} hundred"


def _say_decade(match: re.Match[str]) -> str:
    return (match[1] or "") + re.sub("y$", "ie", _year(match[2])) + "s"


def _say_year(match: re.Match[str]) -> str:
    before, after = match.string[: match.start()], match.string[match.end() :]
    return _year(match[0]) if _is_year(before, int(match[0]), after) else match[0]


def _is_year(before: str, number: int, after: str) -> bool:
    """Returns whether a number is a year, rather than a count, a size or the end of their range."""
    if _BEFORE_A_YEAR.search(before):
        return True
    if _SIDE_AFTER.match(after) or _SIDE_BEFORE.search(before):
        return False
    if _BY_BEFORE.search(before) and number < _FIRST_LIKELY_DEADLINE:
        return False
    range_end = _RANGE_END.match(after)
    other_end = range_end or _RANGE_START.search(before)
    if other_end and not re.fullmatch(_YEAR, other_end[1]):
        return False
    return not _COUNTED_THINGS.match(after, range_end.end() if range_end else 0)


def _say_fraction(match: re.Match[str]) -> str:
    count, parts = int(match["count"]), int(match["parts"])
    if count >= parts:
        return match[0]
    name = {2: "half", 4: "quarter"}.get(parts) or _ordinal(parts)
    whole = f"{match['whole']} and " if match["whole"] else ""
    return f"{whole}{_spell(count)} {name}{'s' if count > 1 else ''}"


def _say_digits(match: re.Match[str]) -> str:
    return ", ".join(" ".join(group) for group in re.findall(r"\d+", match[0]))


def _say_roman(match: re.Match[str]) -> str:
    """Says a Roman numeral, if the words around it show that it is one."""
    numeral = match[0]
    try:
        value = int(RomanNumeral.from_string(numeral))
    except InvalidRomanNumeralError:
        return numeral
    before, after = match.string[: match.start()], match.string[match.end() :]
    if _AFTER_CHAPTER.search(before) and numeral != "I":
        return _spell(value)
    if re.search("[CDM]", numeral):  # Elsewhere these are letters or words: Part C, CD, MIX.
        return numeral
    if not before and after.startswith((".", ")")) and numeral[0] in "IVX":
        return _spell(value)  # It numbers a heading or an item.
    may_be_initial = len(numeral) == 1 and re.match(r"\.? [A-Z]|\.\w|-", after)
    is_division = _AFTER_DIVISION.search(before) or before.lower().endswith("world war ")
    if numeral == "L" or (may_be_initial and not is_division):
        return numeral
    if numeral == "I" and not _is_numeral_one(before, after):
        return numeral
    if _AFTER_THING.search(before) or _AFTER_CHAPTER.search(before):
        return _spell(value)
    is_heir = numeral in ("II", "III", "IV") and _AFTER_FULL_NAME.search(before)
    if _AFTER_TITLE.search(before) or _AFTER_RULER.search(before) or is_heir:
        return f"the {_ordinal(value)}"
    if len(numeral) == 1 or numeral[0] == "L" or "L" in numeral[:2]:
        return numeral
    if numeral in ("IV", "XX", "XXX") and not _AFTER_NAME.search(before):
        return "-".join(numeral)  # As in "an IV drip".
    return _spell(value)


def _say_lowercase_roman(match: re.Match[str]) -> str:
    return _spell(int(RomanNumeral.from_string(match[0].upper())))


def _is_numeral_one(before: str, after: str) -> bool:
    """Returns whether an "I" is a numeral, rather than the pronoun."""
    if before.lower().endswith("world war ") or _NEVER_AFTER_THE_PRONOUN.match(after):
        return True
    if after.startswith(("'", "\u2019")):
        return False
    if re.search(rf"(?<![Tt]he )(?:{_TITLES}) \w+ $", before):
        return True
    if _AFTER_ARTICLE.search(before):  # As in "the chapter I read".
        return False
    if _SELDOM_AFTER_THE_PRONOUN.match(after):  # A name is too little: "Tell Peter I, too, agree".
        return bool(_AFTER_THING.search(before))
    return bool(_AFTER_DIVISION.search(before))


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (rf"{_START}(?:1-)?(?:\(\d{{3}}\) |\d{{3}}-)\d{{3}}-\d{{4}}{_END}", _say_digits),
    (rf"{_START}(?:555-|\d{{3}}-(?!\d\d00|{_YEAR}))\d{{4}}{_END}", _say_digits),
    (rf"{_START}\d{{5}}-\d{{4}}{_END}", _say_digits),  # A ZIP+4 code.
    (rf"{_START}1-[89]\d\d-(?:\d+-?)?(?=[A-Z]{{2}})", lambda match: f"{_say_digits(match)}, "),
    (rf"{_START}(\d\d?)/(\d\d?)/({_YEAR}){_END}", _say_slashed_date),
    (
        rf"\b{_MONTH}\.? {_DAY}{_END}",
        _say_month_and_day,
    ),
    (
        rf"(?:\b[Tt]he )?{_START}{_DAY} (?:of )?{_MONTH}(?:\.(?= \d))?",
        _say_day_and_month,
    ),
    (rf"{_START}(\d[\d.,:]*(?:%|s| ?[ap]m)?)(?:-| ?\u2013 ?)(?=\d[\d.,:]*+(?!-\d))", r"\1 to "),
    (r"(?<![\d.:])(?P<hour>2[0-3]|[01]?\d):(?P<minute>[0-5]\d)(?!:?\d)", _say_time),
    (r"(?i)(?<=\d) ?([ap])(?:\.m\.(?= \w)|\.?m\b)", lambda match: f" {match[1].upper()}-M"),
    (r"\b()((?:1\d|20)\d0)['\u2019]?s\b", _say_decade),
    (rf"(?:['\u2019]|\b({_BEFORE_A_DECADE})(?=\d))([2-9]0)['\u2019]?s\b", _say_decade),
    (rf"(?:{_START}|(?<=[a-z]-)){_YEAR}{_END}", _say_year),
    (rf"{_START}(?:(?P<whole>\d+) )?(?P<count>[1-9])/(?P<parts>[2-8]|10|16){_END}", _say_fraction),
    (r"\bWW ?(?:II|2)\b", "World War two"),
    (r"\bWW ?(?:I|1)\b", "World War one"),
    (r"(?<![\w-])[IVXLCDM]+\b", _say_roman),
    (r"(?<![\w.-])(?:ii|iii|iv|vii|viii)(?=[.)])", _say_lowercase_roman),
    (r"(?:(?<!\w)#|\bNo\. |\u2116 ?)(?=\d+\b)", "number "),
    (r"(?<![\w~])~ ?(?=\d)", "about "),
    (r"(?<=\d) ?(?:\*\*|\^) ?(?=\d)|(?<=\w)\^(?=\w)", " to the power of "),
    (r"(?<=[\d)]) ?\* ?(?=[\d(])|(?<=\d) x (?=\d)|(?<=\b\w) \* (?=\w\b)", " times "),
    (r"(?<=\d) - (?=\d[\d.,]* ?=)", " minus "),
    (r" ?(?:<=|\u2264) ?", " less than or equal to "),
    (r" ?(?:>=|\u2265) ?", " greater than or equal to "),
    (r"(?<=\w) ?< ?(?=\w)|<(?=\d)", " less than "),
    (r"(?<=\w) ?> ?(?=\w)|(?<![-=])>(?=\d)", " greater than "),
    (r"\bvs\b\.?", "versus"),
    # espeak ends a sentence at these stops, and says "Doctor. Smith".
    (r"\b(Mrs?|Ms|Dr|St|Mt)\.(?= [A-Z])", r"\1"),
    (r"\be\.g\.", "for example"),
    (r"\bi\.e\.", "that is"),
    (r"\b(?:[A-Z]\.){2,}(?= \w)", lambda match: "-".join(match[0][::2])),
    (r"\bProf\.(?= [A-Z])", "Professor"),
    (r"(?<![\w.])([B-HJ-Z])\.(?= [A-Z])", r"\1"),
]
