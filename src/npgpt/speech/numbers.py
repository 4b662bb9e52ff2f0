"""Numbers as words. The wording is that of num2words, on which the model was trained."""

import re
from collections.abc import Callable
from functools import partial

from npgpt.errors import import_extra
from npgpt.speech.languages import Language

MAX_DIGITS = 15  # a longer number is read digit by digit
ENGLISH_MONEY = {"$": "dollars", "£": "pounds", "€": "euro"}

_CURRENCIES = {"$": "USD", "£": "GBP", "€": "EUR"}
_NUMBER = r"(?<!\d)\d+(?:[.,]\d+)?"
_CENTS = r"(?:,| con| et| und| e) (?:zero|zéro|cero|null|nul|nula|nulla|ноль) \w+$"
_HINDI_DIGITS = "शून्य", "एक", "दो", "तीन", "चार", "पाँच", "छह", "सात", "आठ", "नौ"  # num2words has no Hindi
_UNRELIABLE = "ar", "tr"  # num2words misreads their decimals and currencies


def substitute(pattern: str, spell: Callable[..., str], text: str) -> str:
    """Replace each match with `spell` of its groups, set apart from any letter or digit that it touches ("mp3")."""

    def spaced(match: re.Match[str]) -> str:
        start, end = match.span()
        return " " * text[start - 1 : start].isalnum() + spell(*match.groups()) + " " * text[end : end + 1].isalnum()

    return re.sub(pattern, spaced, text)


def words(number: int | float, language: Language, **form: str) -> str | None:
    """None if num2words has no such form in this language."""
    library = import_extra("num2words", "speech")
    try:
        return library.num2words(number, lang=language.code, **form)
    except Exception:  # each language fails in its own way
        return None


def spell_digits(digits: str, language: Language) -> str:
    names = {digit: words(int(digit), language) or _HINDI_DIGITS[int(digit)] for digit in set(digits)}
    return " ".join(names[digit] for digit in digits)


def _whole(digits: str, language: Language) -> str:
    is_quantity = len(digits) <= MAX_DIGITS and int(digits[0]) > 0
    return (is_quantity and words(int(digits), language)) or spell_digits(digits, language)


def _ordinal(digits: str, language: Language) -> str:
    return words(int(digits), language, to="ordinal") or _whole(digits, language)


def _decimal(written: str, language: Language) -> str:
    whole, _, fraction = written.replace(",", ".").partition(".")
    if not fraction:
        return _whole(whole, language)
    fits_a_float = len(whole) <= 6 and len(fraction) <= 3 and language.code not in _UNRELIABLE
    if fits_a_float and (spoken := words(float(f"{whole}.{fraction}"), language)):
        return spoken
    return f"{_whole(whole, language)} {language.symbols['.']} {spell_digits(fraction, language)}"


def _money(sign: str, written: str, language: Language) -> str:
    whole, _, cents = written.replace(",", ".").partition(".")
    fits_a_float = len(whole) <= 12 and len(cents) <= 2 and language.code not in _UNRELIABLE
    form = {"to": "currency", "currency": _CURRENCIES[sign]}
    if fits_a_float and (spoken := words(float(f"{whole}.{cents}0"), language, **form)):
        return re.sub(_CENTS, "", spoken)
    return f"{_decimal(written, language)} {(ENGLISH_MONEY if language.code == 'en' else language.symbols)[sign]}"


def _ungroup(text: str, language: Language) -> str:
    """Drop the thousands separators."""
    mark = f"[{language.thousands}\u00a0\u202f{' ' * (language.code in ('cs', 'fr', 'pl', 'ru'))}]"
    grouped = rf"(?<!\d)(?<!\d[.,])[1-9]\d{{0,2}}(?:{mark}\d{{3}}){{1,8}}(?!\d|{re.escape(language.thousands)}\d)"
    return re.sub(grouped, lambda match: re.sub(r"\D", "", match[0]), text)


def spell_numbers(text: str, language: Language) -> str:
    """Lower-case text, without its digits."""
    text = " ".join(_ungroup(text, language).split())
    text = re.sub(r"(?<![^ (])[-−](?=[$£€]?\d)", language.symbols["-"] + " ", text)
    text = substitute(rf"([$£€])({_NUMBER})", partial(_money, language=language), text)
    text = substitute(rf"({_NUMBER}) ?([$£€])", lambda number, sign: _money(sign, number, language), text)
    if language.code == "en":  # a comma that is left parts the items of a list
        text = re.sub(r"(?<=\d),(?=\d)", ", ", text)
    ordinal = rf"(?<!\d)(?<!\d[.,])(\d{{1,9}})(?:{language.ordinal})(?!\w)"
    text = substitute(ordinal, partial(_ordinal, language=language), text)
    return substitute(f"({_NUMBER})", partial(_decimal, language=language), text)
