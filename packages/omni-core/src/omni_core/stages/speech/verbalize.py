"""Rewrites the amounts, units and dates that espeak would misread, in the voice's own language.

The words come from Unicode's CLDR, through Babel. Plain numbers, "3rd" and "50%" are left as they
are, since espeak reads those well.
"""

import datetime
import re
from decimal import Decimal
from functools import cache, partial

from babel import Locale, UnknownLocaleError
from babel.dates import format_date
from babel.numbers import (
    NumberFormatError,
    format_decimal,
    get_currency_name,
    get_currency_symbol,
    get_decimal_symbol,
    get_territory_currencies,
    parse_decimal,
)
from babel.units import format_unit
from roman_numerals import RomanNumeral

from omni_core.stages.speech import english

_NUMBER = r"\d{1,15}(?:[.,]\d{1,15}){0,5}"
_CURRENCIES = {"$": "USD", "£": "GBP", "€": "EUR", "¥": "JPY", "₹": "INR", "₩": "KRW", "₽": "RUB"}
_SYMBOL = f"[{''.join(_CURRENCIES)}]"
_SCALE = r" (?i:mil|bil|tril|mio|mrd)\w*"  # As "million" starts in most European languages.
_MONEY = re.compile(
    rf"(?<![A-Z])(?P<before>{_SYMBOL}) ?(?P<amount>{_NUMBER})(?!\d)(?P<scale>{_SCALE})?"
    rf"|(?<![\d.,])(?P<leading_amount>{_NUMBER}) ?(?P<after>{_SYMBOL})(?!\d)"
)
_UNITS = {
    "µm": "micrometer",
    "mm": "millimeter",
    "cm": "centimeter",
    "m": "meter",
    "km": "kilometer",
    "m²": "square-meter",
    "\u33a1": "square-meter",
    "km²": "square-kilometer",
    "m³": "cubic-meter",
    "ft": "foot",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "lbs": "pound",
    "oz": "ounce",
    "ml": "milliliter",
    "mL": "milliliter",
    "L": "liter",
    "tsp": "teaspoon",
    "tbsp": "tablespoon",
    "ms": "millisecond",
    "sec": "second",
    "min": "minute",
    "hr": "hour",
    "hrs": "hour",
    "mph": "mile-per-hour",
    "km/h": "kilometer-per-hour",
    "m/s": "meter-per-second",
    "°C": "celsius",
    "\u2103": "celsius",
    "°F": "fahrenheit",
    "\u2109": "fahrenheit",
    "kB": "kilobyte",
    "KB": "kilobyte",
    "MB": "megabyte",
    "GB": "gigabyte",
    "TB": "terabyte",
    "Hz": "hertz",
    "kHz": "kilohertz",
    "MHz": "megahertz",
    "GHz": "gigahertz",
    "kW": "kilowatt",
    "kWh": "kilowatt-hour",
    "kcal": "kilocalorie",
}
# "5m" may be five million, and "5L" a seat, so these two are units only after a space.
_MEASURE = re.compile(
    rf"(?<![\w.,])(?P<amount>{_NUMBER})(?: |(?![mL]\b))"
    rf"(?P<unit>{'|'.join(_UNITS)})(?![\w/'\u2019])(?:\.(?= [a-z]))?"
)
_ISO_DATE = re.compile(r"(?<![\w/-])(\d{4})-(\d\d)-(\d\d)(?![\w/-])")
_ROMAN = re.compile(r"\b(?=[IVX]{2})X{0,3}(?:I[XV]|V?I{0,3})(?<=[IVX])(?=e?\b)")
# As in Pandoc, a formula's dollar signs touch it, and no digit follows the last: "$5 and $10".
_FORMULA = re.compile(
    r"(?<![\w$])(?P<signs>\$\$?)(?!\d[^$]* [^\W\d]{2,} )"  # An amount, then words, is money.
    r"(?P<formula>[^\s$][^$]*)(?<![\s(])(?P=signs)(?![\w$]|\.\d)"
)
_ELLIPSIS = re.compile(r" ?(?:\.{3,}|\u2026) ?(?=\w)")
_SPACED_DASH = re.compile(r"(?<=\D) (?:--?|\u2013) (?=\D)|(?<=[^\W\d])--(?=[^\W\d])")


def verbalize(sentence: str, language: str) -> str:
    """Returns a sentence as it should be said in a language, which is a code such as "en_US"."""
    # espeak would join the words around an ellipsis, and hurry past these dashes and bars.
    sentence = _ELLIPSIS.sub(", ", sentence).removeprefix(", ").replace(" | ", ", ")
    sentence = _SPACED_DASH.sub(" \u2014 ", sentence)
    sentence = _FORMULA.sub(r"\g<formula>", sentence)
    locale = _locale(language)
    if locale is None:
        return sentence
    is_english = locale.language == "en"
    sentence = _ISO_DATE.sub(partial(_say_date, locale), sentence)
    if is_english:
        sentence = english.say_money(sentence)
    sentence = _MONEY.sub(partial(_say_money, locale), sentence)
    sentence = _MEASURE.sub(partial(_say_measure, locale), sentence)
    if locale.language == "fr":  # espeak would say "quatorze romain".
        sentence = _ROMAN.sub(_as_digits, sentence)
    return english.say_numerals(sentence) if is_english else sentence


@cache
def _locale(language: str) -> Locale | None:
    """Returns the locale of a code such as "pt_BR" or espeak's "en-gb-x-rp", if CLDR has one."""
    parts = re.split("[-_]", language)
    for length in (2, 1):
        try:
            return Locale.parse("_".join(parts[:length]))
        except (ValueError, UnknownLocaleError):
            continue
    return None


def _value_of(amount: str, locale: Locale) -> Decimal | None:
    try:
        return parse_decimal(amount, locale)
    except NumberFormatError:
        return None


def _as_digits(match: re.Match[str]) -> str:
    return str(int(RomanNumeral.from_string(match[0])))


def _say_date(locale: Locale, match: re.Match[str]) -> str:
    try:
        date = datetime.date(*map(int, match.groups()))
    except ValueError:
        return match[0]
    # espeak would end the sentence at the stop in "29. Dezember".
    return " ".join(format_date(date, "long", locale).replace(".", " ").split())


def _say_money(locale: Locale, match: re.Match[str]) -> str:
    symbol = match["before"] or match["after"]
    amount = match["amount"] or match["leading_amount"]
    currency = _CURRENCIES[symbol]
    for local_currency in get_territory_currencies(locale.territory or "ZZ"):
        if get_currency_symbol(local_currency, locale) == symbol:  # In Mexico, $ is a peso.
            currency = local_currency
    if match["scale"]:
        return f"{amount}{match['scale']} {get_currency_name(currency, 10**6, locale)}"
    whole, _, cents = amount.partition(get_decimal_symbol(locale))
    if len(cents) != 2:
        whole, cents = amount, ""
    name = get_currency_name(currency, _value_of(whole, locale), locale)
    return f"{whole} {name} {cents.lstrip('0')}".rstrip()


def _say_measure(locale: Locale, match: re.Match[str]) -> str:
    value = _value_of(match["amount"], locale)
    if value is None:
        return match[0]
    words = format_unit(value, _UNITS[match["unit"]], "long", locale=locale)
    # Babel rounds the number and regroups it, so the writer's own is put back.
    return words.replace(format_decimal(value, locale=locale), match["amount"], 1)
