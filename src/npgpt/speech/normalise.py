"""Text normalisation: writes numbers, abbreviations and symbols as the words that are said."""

import re
import unicodedata
from collections.abc import Callable

from npgpt.speech.languages import ENGLISH_MONEY, LANGUAGES, Language
from npgpt.speech.numbers import ALONE, number_words, spell_dates, spell_digits, spell_numbers, substitute

_ZEROS = 0x660, 0x6F0, 0x966, 0xFF10  # Arabic, Persian, Devanagari, full width
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys('"“”„«»\u00ad\u200b\ufeff', "") | {"‘": "'", "’": "'", "…": "...", "İ": "i"}
    | {"٫": ".", "٬": ",", "٪": "%"}
    | {chr(zero + digit): str(digit) for zero in _ZEROS for digit in range(10)}
    | {chr(code): " " for code in (*range(32), *range(127, 160))}
)  # fmt: skip
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")  # text piped from a terminal program has them


def normalise(text: str, language: Language) -> str:
    """Return the text as it is said: in lower case, with numbers, abbreviations and symbols in words."""
    text = re.sub(r"\S{1,256}", lambda word: unicodedata.normalize("NFC", word[0]), text)  # its cost is quadratic
    text = _ANSI_ESCAPE.sub("", text).translate(_TYPOGRAPHY)
    text = re.sub(r"(?<!\d)\s+|\s\s+|\s(?!\d{3}(?!\d))", " ", text)  # a no-break space stays only between thousands
    if language.code == "en":
        text = re.sub(r"\bSt\.(?! ?[A-Z])", "street", text)  # no name follows it, as only the original case shows
    text = spell_dates(text.lower(), language)
    for pattern, rewrite in _ENGLISH_RULES if language.code == "en" else ():
        text = substitute(pattern, rewrite, text)
    text = spell_numbers(text, language).replace("İ", "i").lower()  # the vocabulary has no capitals, as in "Euro"
    if language.abbreviations:
        short = "|".join(map(re.escape, language.abbreviations))
        text = re.sub(rf"\b({short})\.(\w?)", lambda m: language.abbreviations[m[1]] + (m[2] and " " + m[2]), text)
    for symbol, word in language.symbols.items():
        if symbol not in ".-":
            text = text.replace(symbol, f" {word} ")
    return " ".join(text.split())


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


def _time(hours: str, minutes: str, half: str | None) -> str:
    spoken = {"00": "" if half else " o'clock"}.get(minutes, f" oh {minutes[1]}" if minutes < "10" else f" {minutes}")
    return f"{int(hours)}{spoken}{half or ''}"


def _decade(digits: str) -> str:
    return re.sub("y$", "ie", str(number_words(int(digits), "en", to="year"))) + "s"


def _fraction(top: str, bottom: str) -> str:
    if int(top) >= int(bottom):
        return f"{top}/{bottom}"
    part = {"2": "half", "4": "quarter"}.get(bottom) or number_words(int(bottom), "en", to="ordinal")
    return f"{top} {part}{'s' * (top != '1')}"


def _measure(number: str, unit: str) -> str:
    first, *rest = _UNITS[unit].split()
    return " ".join([number, first if number == "1" else {"foot": "feet"}.get(first, first + "s"), *rest])


_ENGLISH_RULES: tuple[tuple[str, Callable[..., str]], ...] = (
    (r"(?<=\d) ?([ap])(?:m\b|\.m\.(?= \w)|\.m\b)", lambda half: f"{half} m"),
    (rf"{ALONE}([01]?\d|2[0-4]):([0-5]\d)(?!\d|:\d)( [ap] m\b)?", _time),
    (rf"{ALONE}'?((?:1\d|20)\d0|[2-9]0)'?s\b", _decade),
    ("([½¼¾])", lambda sign: {"½": "1/2", "¼": "1/4", "¾": "3/4"}[sign]),
    (rf"{ALONE}(\d{{1,3}}) (?=[1-9]/[2-9]\b(?!/))", lambda whole: f"{whole} and"),
    (rf"{ALONE}([1-9])/([2-9]|10|16)\b(?!/)", _fraction),
    (rf"{ALONE}(\d{{3}}-\d{{3}}-\d{{4}})\b", lambda n: ", ".join(spell_digits(p, _ENGLISH) for p in n.split("-"))),
    (r"(?<![\d.])(\d+(?:\.\d+){2,})", lambda version: version.replace(".", " point ")),
    (r"(?<![^ ($£€-])\.(\d)", lambda digit: f"0.{digit}"),
    (r"(?<=\d)–(?=\d)", lambda: " to "),
    (
        r"(?<![a-z])([$£€])(\d[\d,.]*)(?:(k|m|bn|b)| (thousand|[mb]illion|trillion))\b",
        lambda sign, number, short, scale: f"{number} {scale or _SCALES[short]} {ENGLISH_MONEY[sign]}",
    ),
    (rf"(?<![\d,.])(\d[\d,.]*)(?<=\d) ?({'|'.join(sorted(_UNITS, key=len, reverse=True))})\b{_UNIT_STOP}", _measure),
)
