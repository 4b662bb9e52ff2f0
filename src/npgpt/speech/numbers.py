"""Reads numbers, money, dates and times as each language writes them.

Numbers are worded by num2words, on which the model was trained. Babel names months, and the currencies that it lacks.
"""

import datetime
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial

from npgpt.errors import import_extra
from npgpt.speech.languages import CZECH_DAYS, ENGLISH_MONEY, HINDI_DIGITS, Language

ALONE = r"(?<![\w.,:/])"  # not the middle of a longer number

_MAX_DIGITS = 15  # a longer number is read digit by digit
_NUMBER = r"(?<!\d)\d+(?:[.,]\d+)?"
_UNRELIABLE = "ar", "tr"  # num2words misreads their decimals

_SIGNS = {"$": "USD", "£": "GBP", "€": "EUR", "¥": "JPY", "₹": "INR", "₺": "TRY", "₽": "RUB"}
_LETTERED_SIGNS = {"a$": "AUD", "c$": "CAD", "r$": "BRL", "us$": "USD", "kč": "CZK", "zł": "PLN"} | {
    code.lower(): code for code in ("BRL", "CHF", "CNY", "CZK", "EUR", "GBP", "HUF", "JPY", "PLN", "USD")
}
_SCALE = r" (?:[mb]il+[ijyh]?(?:[oóõã]|ar)\w*|mil|thousand|lakh|crore|bin|ml[nd]|млн|млрд|(?:mio|mrd|t[iy]s|тыс)\.?)"
_NO_CENTS = r"(?:,| con| et| und| e) (?:zero|zéro|cero|null|nul|nula|nulla|ноль) \w+$"

_END = r"(?![./-]?\d)"
_YEAR_FIRST = rf"{ALONE}([12]\d{{3}})(\.\s?|[/-])(\d\d?)\2(\d\d?){_END}(?:(?<!-\d\d)\.(?= \w))?"
_YEAR_LAST = (
    rf"{ALONE}(?<!\d-)(\d\d?)(\.\s?|[/-])(\d\d?)\2([12]\d{{3}}|(?<=/)\d\d|(?<=\d\d\.\d\d\.)\d\d){_END}(?: ?г\b)?"
)
_GERMAN_DAY = r"\b(ab|am|bis|de[mn]|vom|zum) (\d\d?)\.(\d\d?)\.(?!\d)"  # elsewhere, it may be a version


def substitute(pattern: str, spell: Callable[..., str | None], text: str) -> str:
    """Replace each match with `spell` of its groups, set apart from any letter or digit that it touches ("mp3").

    A match stays as it is if `spell` returns None.
    """

    def spaced(match: re.Match[str]) -> str:
        if (spoken := spell(*match.groups())) is None:
            return match[0]
        start, end = match.span()
        return " " * text[start - 1 : start].isalnum() + spoken + " " * text[end : end + 1].isalnum()

    return re.sub(pattern, spaced, text)


def spell_numbers(text: str, language: Language) -> str:
    """Replace every number in lower-case text with words. Dates should be gone by now."""
    text = " ".join(_drop_separators(text, language).split())
    text = _rewrite_times(text, language)
    text = re.sub(rf"(?<![^ (])[-−](?=(?:{_sign(language)} ?)?\d)", language.symbols["-"] + " ", text)
    text = _spell_money(text, language)
    if language.code in ("cs", "pl", "ru"):  # their nouns have several plurals
        text = substitute(rf"({_NUMBER}) ?([%°])", partial(_measure, language=language), text)
    listed = r"(?<!\d)\d+(?:,\d+)+" if language.code == "en" else r"(?<!\d)\d+(?:[.,]\d+){2,}"
    text = re.sub(listed, lambda match: ", ".join(re.split("," if "," in match[0] else r"\.", match[0])), text)
    ordinal = rf"(?<!\d)(?<!\d[.,])(\d{{1,9}})(?:{language.ordinal})(?!\w)"
    text = substitute(ordinal, partial(_ordinal, language=language), text)
    return substitute(f"({_NUMBER})", partial(_decimal, language=language), text)


def spell_dates(text: str, language: Language) -> str:
    """Replace every date that is written in figures, and is in the calendar, with words."""
    date = partial(_date, language=language)

    def year_last(first: str, mark: str, second: str, year: str) -> str | None:
        if language.dates.month_first and mark == "." and len(year) == 2:  # a version
            return None
        day, month = (second, first) if language.dates.month_first and mark != "." else (first, second)
        return date(year, month, day) or date(year, day, month)

    text = substitute(_YEAR_FIRST, lambda year, _, month, day: date(year, month, day), text)
    text = substitute(_YEAR_LAST, year_last, text)
    if language.code == "de":
        text = substitute(_GERMAN_DAY, lambda word, day, month: (on := date("", month, day)) and f"{word} {on}", text)
    return text


def number_words(number: int | float, code: str, **form: str) -> str | None:
    """Spell a number, or return None if num2words has no such form in this language."""
    library = import_extra("num2words", "speech")
    try:
        return library.num2words(number, lang=code, **form)
    except Exception:  # each language fails in its own way
        return None


def spell_digits(digits: str, language: Language) -> str:
    names = {digit: number_words(int(digit), language.code) or HINDI_DIGITS[int(digit)] for digit in set(digits)}
    return " ".join(names[digit] for digit in digits)


def _drop_separators(text: str, language: Language) -> str:
    """Drop the thousands separators: the language's own, and another's where they can mean nothing else."""
    own = language.thousands + "'\u00a0\u2009\u202f"

    def joined(match: re.Match[str]) -> str:
        whole, mark, cents = match.groups()
        if mark not in own and whole.count(mark) == 1 and not cents:
            return match[0]
        return whole.replace(mark, "") + (f".{cents}" if cents else "")

    start = r"(?<!\d)(?<!\d[.,])"
    if "," in own:  # India's lakhs and crores
        text = re.sub(rf"{start}[1-9]\d?(?:,\d\d){{1,6}},\d{{3}}(?!,?\d)", lambda m: m[0].replace(",", ""), text)
    whole = rf"[1-9]\d{{0,2}}([.,{own}])\d{{3}}(?:\2\d{{3}}){{0,7}}(?!\d|(?!\s)\2\d)"
    return re.sub(rf"{start}({whole})(?:[.,](\d\d?)(?![.,]?\d))?", joined, text)


def _cardinal(digits: str, language: Language) -> str:
    is_quantity = len(digits) <= _MAX_DIGITS and int(digits[0]) > 0
    return (is_quantity and number_words(int(digits), language.code)) or spell_digits(digits, language)


def _ordinal(digits: str, language: Language) -> str:
    return number_words(int(digits), language.code, to="ordinal") or _cardinal(digits, language)


def _decimal(written: str, language: Language) -> str:
    whole, _, fraction = written.replace(",", ".").partition(".")
    if not fraction:
        return _cardinal(whole, language)
    fits_a_float = len(whole) <= 6 and len(fraction) <= 3 and language.code not in _UNRELIABLE
    if fits_a_float and (spoken := number_words(float(f"{whole}.{fraction}"), language.code)):
        return spoken
    return f"{_cardinal(whole, language)} {language.symbols['.']} {spell_digits(fraction, language)}"


def _plural_count(written: str) -> Decimal:
    """A number that takes the same plural as this one, and is short."""
    whole, _, fraction = written.replace(",", ".").partition(".")
    return Decimal(f"{whole[-_MAX_DIGITS:]}.{fraction[:3]}")


def _measure(written: str, sign: str, language: Language) -> str:
    unit = "percent" if sign == "%" else "angle-degree"
    measure = import_extra("babel.units", "speech").format_unit(_plural_count(written), unit, locale=language.code)
    return f"{_decimal(written, language)} {measure.split()[-1]}"


def _sign(language: Language) -> str:
    """A pattern for a currency's sign or code."""
    lettered = "|".join(map(re.escape, _LETTERED_SIGNS | dict(language.signs)))
    return rf"(?:(?<![^\W\d])(?:{lettered})(?![^\W\d])|[{''.join(_SIGNS)}])"


def _spell_money(text: str, language: Language) -> str:
    """A sign with a number on each side, as in "2024 € 25", goes with the one that the language puts it by."""
    money = partial(_money, language=language)
    sign, amount = f"({_sign(language)})", rf"({_NUMBER})(?:[.,][-–—]+(?!\d))?({_SCALE}(?!\w))?"  # "5,-" has no cents
    text = substitute(sign + amount, money, text)
    forms: list[tuple[str, Callable[..., str]]] = [
        (f"{sign} {amount}", money),
        (f"{amount} ?{sign}", lambda written, scale, sign: money(sign, written, scale)),
    ]
    for pattern, spell in forms if language.code in ("en", "hi", "nl", "pt") else reversed(forms):
        text = substitute(pattern, spell, text)
    return text


def _money(sign: str, written: str, scale: str | None, language: Language) -> str:
    currency = (_SIGNS | _LETTERED_SIGNS | dict(language.signs))[sign]
    if scale:
        return f"{_decimal(written, language)}{scale} {_currency_name(currency, '1000', language)}"
    whole, _, cents = written.replace(",", ".").partition(".")
    if currency in language.currencies and len(whole) <= 12 and len(cents) <= 2:
        # For num2words, the real is the one currency of another language.
        code, form = ("pt_BR", {}) if currency == "BRL" else (language.code, {"currency": currency})
        if spoken := number_words(float(f"{whole}.{cents}0"), code, to="currency", **form):
            return re.sub(_NO_CENTS, "", spoken)
    if not cents.strip("0"):
        return f"{_cardinal(whole, language)} {_currency_name(currency, whole, language)}"
    fraction = _cardinal(cents, language) if len(cents) == 2 else spell_digits(cents, language)
    name = _currency_name(currency, written, language)
    return f"{_cardinal(whole, language)} {language.symbols['.']} {fraction} {name}"


def _currency_name(currency: str, written: str, language: Language) -> str:
    short_names = ENGLISH_MONEY if language.code == "en" else language.symbols
    for sign in ENGLISH_MONEY:
        if _SIGNS[sign] == currency:
            return short_names[sign]
    return import_extra("babel.numbers", "speech").get_currency_name(currency, _plural_count(written), language.code)


def _date(year: str, month: str, day: str, language: Language) -> str | None:
    year = f"20{year}" if year.startswith("0") else year  # "05" is not read as "five"
    try:
        date = datetime.date(int(year) if len(year) == 4 else 2000, int(month), int(day))
    except ValueError:
        return None
    style, code = language.dates, language.code
    nth = date.day <= style.ordinal_days and number_words(date.day, code, to="ordinal", **style.day_form)
    return style.order.format(
        day=CZECH_DAYS[date.day - 1] if code == "cs" else nth or _cardinal(str(date.day), language),
        month=import_extra("babel.dates", "speech").get_month_names(locale=code)[date.month],
        year=year and (number_words(int(year), code, **style.year_form) or _cardinal(year, language)),
    ).strip()


def _rewrite_times(text: str, language: Language) -> str:
    """Rewrite "14:30", "14h30" and "14.30 uhr" as plain numbers. English has rules of its own."""

    def time(hours: str, minutes: str) -> str:
        if minutes == "00":
            minutes = ""
        elif language.code in ("es", "it", "pt"):
            minutes = f"{language.symbols['&']} {int(minutes)}"
        elif language.hour:
            minutes = str(int(minutes))
        return " ".join(filter(None, [str(int(hours)), language.hour, minutes]))

    if language.code == "en":
        return text
    hour = rf" {language.hour}\b" if language.hour else "(?!)"
    mark = rf"(?::|h| h |\.(?=\d\d{hour}))"
    return substitute(rf"{ALONE}([01]?\d|2[0-4]){mark}([0-5]\d)(?!\d|:\d)(?:{hour})?", time, text)
