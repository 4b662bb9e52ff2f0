"""Text normalisation: writes numbers, abbreviations and symbols as the words that are said.

Numbers are worded by num2words, on which the model was trained.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import partial

from npgpt.errors import import_extra
from npgpt.speech.languages import LANGUAGES, Language

_MAX_DIGITS = 15  # a longer number is read digit by digit
_ENGLISH_MONEY = {"$": "dollars", "£": "pounds", "€": "euro"}

_TYPOGRAPHY = str.maketrans(
    dict.fromkeys('"“”„«»\u00ad\u200b\ufeff', "") | {"‘": "'", "’": "'", "…": "...", "İ": "i"}
    | {chr(code): " " for code in (*range(32), *range(127, 160))}
)  # fmt: skip
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")  # text piped from a terminal program has them
_CURRENCIES = {"$": "USD", "£": "GBP", "€": "EUR"}
_NUMBER = r"(?<!\d)\d+(?:[.,]\d+)?"
_CENTS = r"(?:,| con| et| und| e) (?:zero|zéro|cero|null|nul|nula|nulla|ноль) \w+$"
_HINDI_DIGITS = "शून्य", "एक", "दो", "तीन", "चार", "पाँच", "छह", "सात", "आठ", "नौ"  # num2words has no Hindi
_UNRELIABLE = "ar", "tr"  # num2words misreads their decimals and currencies


def normalise(text: str, language: Language) -> str:
    """Return the text as it is said: in lower case, with numbers, abbreviations and symbols in words."""
    text = re.sub(r"\S{1,256}", lambda word: unicodedata.normalize("NFC", word[0]), text)  # its cost is quadratic
    text = re.sub(" +", " ", _ANSI_ESCAPE.sub("", text).translate(_TYPOGRAPHY))
    text = _rewrite_english(_expand_streets(text).lower()) if language.code == "en" else text.lower()
    text = _spell_numbers(text, language)
    if language.abbreviations:
        short = "|".join(map(re.escape, language.abbreviations))
        text = re.sub(rf"\b({short})\.(\w?)", lambda m: language.abbreviations[m[1]] + (m[2] and " " + m[2]), text)
    for symbol, word in language.symbols.items():
        if symbol not in ".-":
            text = text.replace(symbol, f" {word} ")
    return " ".join(text.split())


def _substitute(pattern: str, spell: Callable[..., str], text: str) -> str:
    """Replace each match with `spell` of its groups, set apart from any letter or digit that it touches ("mp3")."""

    def spaced(match: re.Match[str]) -> str:
        start, end = match.span()
        return " " * text[start - 1 : start].isalnum() + spell(*match.groups()) + " " * text[end : end + 1].isalnum()

    return re.sub(pattern, spaced, text)


def _num2words(number: int | float, language: Language, **form: str) -> str | None:
    """Spell a number, or return None if num2words has no such form in this language."""
    library = import_extra("num2words", "speech")
    try:
        return library.num2words(number, lang=language.code, **form)
    except Exception:  # each language fails in its own way
        return None


def _spell_digits(digits: str, language: Language) -> str:
    names = {digit: _num2words(int(digit), language) or _HINDI_DIGITS[int(digit)] for digit in set(digits)}
    return " ".join(names[digit] for digit in digits)


def _cardinal(digits: str, language: Language) -> str:
    is_quantity = len(digits) <= _MAX_DIGITS and int(digits[0]) > 0
    return (is_quantity and _num2words(int(digits), language)) or _spell_digits(digits, language)


def _ordinal(digits: str, language: Language) -> str:
    return _num2words(int(digits), language, to="ordinal") or _cardinal(digits, language)


def _decimal(written: str, language: Language) -> str:
    whole, _, fraction = written.replace(",", ".").partition(".")
    if not fraction:
        return _cardinal(whole, language)
    fits_a_float = len(whole) <= 6 and len(fraction) <= 3 and language.code not in _UNRELIABLE
    if fits_a_float and (spoken := _num2words(float(f"{whole}.{fraction}"), language)):
        return spoken
    return f"{_cardinal(whole, language)} {language.symbols['.']} {_spell_digits(fraction, language)}"


def _money(sign: str, written: str, language: Language) -> str:
    whole, _, cents = written.replace(",", ".").partition(".")
    fits_a_float = len(whole) <= 12 and len(cents) <= 2 and language.code not in _UNRELIABLE
    form = {"to": "currency", "currency": _CURRENCIES[sign]}
    if fits_a_float and (spoken := _num2words(float(f"{whole}.{cents}0"), language, **form)):
        return re.sub(_CENTS, "", spoken)
    return f"{_decimal(written, language)} {(_ENGLISH_MONEY if language.code == 'en' else language.symbols)[sign]}"


def _drop_separators(text: str, language: Language) -> str:
    """Drop the thousands separators."""
    mark = f"[{language.thousands}\u00a0\u202f{' ' * (language.code in ('cs', 'fr', 'pl', 'ru'))}]"
    grouped = rf"(?<!\d)(?<!\d[.,])[1-9]\d{{0,2}}(?:{mark}\d{{3}}){{1,8}}(?!\d|{re.escape(language.thousands)}\d)"
    return re.sub(grouped, lambda match: re.sub(r"\D", "", match[0]), text)


def _spell_numbers(text: str, language: Language) -> str:
    """Replace every number in lower-case text with words."""
    text = " ".join(_drop_separators(text, language).split())
    text = re.sub(r"(?<![^ (])[-−](?=[$£€]?\d)", language.symbols["-"] + " ", text)
    text = _substitute(rf"([$£€])({_NUMBER})", partial(_money, language=language), text)
    text = _substitute(rf"({_NUMBER}) ?([$£€])", lambda number, sign: _money(sign, number, language), text)
    if language.code == "en":  # a comma that is left parts the items of a list
        text = re.sub(r"(?<=\d),(?=\d)", ", ", text)
    ordinal = rf"(?<!\d)(?<!\d[.,])(\d{{1,9}})(?:{language.ordinal})(?!\w)"
    text = _substitute(ordinal, partial(_ordinal, language=language), text)
    return _substitute(f"({_NUMBER})", partial(_decimal, language=language), text)


# English forms that are not read as plain numbers: times, decades, fractions, versions, units and the like.

_ENGLISH = LANGUAGES["en"]
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_UNITS = {
    "cm": "centimeter",
    "ft": "foot",
    "gb": "gigabyte",
    "kg": "kilogram",
    "km": "kilometer",
    "km/h": "kilometer per hour",
    "lb": "pound",
    "lbs": "pound",
    "mb": "megabyte",
    "mg": "milligram",
    "ml": "milliliter",
    "mm": "millimeter",
    "mph": "mile per hour",
    "ms": "millisecond",
    "oz": "ounce",
    "°c": "degree celsius",
    "°f": "degree fahrenheit",
}
_UNIT_STOP = r"(?:(?<=ft|lb|bs|oz)\.(?= \w))?"  # of "5 ft. tall"
_ALONE = r"(?<![\w.,:/])"  # not the middle of a longer number


def _time(hours: str, minutes: str, half: str | None) -> str:
    spoken = {"00": "" if half else " o'clock"}.get(minutes, f" oh {minutes[1]}" if minutes < "10" else f" {minutes}")
    return f"{int(hours)}{spoken}{half or ''}"


def _decade(digits: str) -> str:
    return re.sub("y$", "ie", str(_num2words(int(digits), _ENGLISH, to="year"))) + "s"


def _fraction(top: str, bottom: str) -> str:
    if int(top) >= int(bottom):
        return f"{top}/{bottom}"
    part = {"2": "half", "4": "quarter"}.get(bottom) or _num2words(int(bottom), _ENGLISH, to="ordinal")
    return f"{top} {part}{'s' * (top != '1')}"


def _measure(number: str, unit: str) -> str:
    first, *rest = _UNITS[unit].split()
    return " ".join([number, first if number == "1" else {"foot": "feet"}.get(first, first + "s"), *rest])


_ENGLISH_RULES: tuple[tuple[str, Callable[..., str]], ...] = (
    (r"(?<=\d) ?([ap])(?:m\b|\.m\.(?= \w)|\.m\b)", lambda half: f"{half} m"),
    (rf"{_ALONE}([01]?\d|2[0-4]):([0-5]\d)(?!\d|:\d)( [ap] m\b)?", _time),
    (rf"{_ALONE}'?((?:1\d|20)\d0|[2-9]0)'?s\b", _decade),
    ("([½¼¾])", lambda sign: {"½": "1/2", "¼": "1/4", "¾": "3/4"}[sign]),
    (rf"{_ALONE}(\d{{1,3}}) (?=[1-9]/[2-9]\b(?!/))", lambda whole: f"{whole} and"),
    (rf"{_ALONE}([1-9])/([2-9]|10|16)\b(?!/)", _fraction),
    (rf"{_ALONE}(\d{{3}}-\d{{3}}-\d{{4}})\b", lambda n: ", ".join(_spell_digits(p, _ENGLISH) for p in n.split("-"))),
    (r"(?<![\d.])(\d+(?:\.\d+){2,})", lambda version: version.replace(".", " point ")),
    (r"(?<![^ ($£€-])\.(\d)", lambda digit: f"0.{digit}"),
    (r"(?<=\d)–(?=\d)", lambda: " to "),
    (
        r"([$£€])(\d[\d,.]*)(?:(k|m|bn|b)| (thousand|[mb]illion|trillion))\b",
        lambda sign, number, short, scale: f"{number} {scale or _SCALES[short]} {_ENGLISH_MONEY[sign]}",
    ),
    (rf"(?<![\d,.])(\d[\d,.]*)(?<=\d) ?({'|'.join(sorted(_UNITS, key=len, reverse=True))})\b{_UNIT_STOP}", _measure),
)


def _expand_streets(text: str) -> str:
    """Write "St." as "street" where no name follows it. This needs the text's original case."""
    return re.sub(r"\bSt\.(?! ?[A-Z])", "street", text)


def _rewrite_english(text: str) -> str:
    """Rewrite the English forms in lower-case text as words, or as plain numbers."""
    for pattern, rewrite in _ENGLISH_RULES:
        text = _substitute(pattern, rewrite, text)
    return text
