"""English forms that are not read as plain numbers: times, decades, fractions, versions, units and the like."""

import re
from collections.abc import Callable

from npgpt.speech.languages import LANGUAGES
from npgpt.speech.numbers import ENGLISH_MONEY, spell_digits, substitute, words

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
    return re.sub("y$", "ie", str(words(int(digits), _ENGLISH, to="year"))) + "s"


def _fraction(top: str, bottom: str) -> str:
    if int(top) >= int(bottom):
        return f"{top}/{bottom}"
    part = {"2": "half", "4": "quarter"}.get(bottom) or words(int(bottom), _ENGLISH, to="ordinal")
    return f"{top} {part}{'s' * (top != '1')}"


def _measure(number: str, unit: str) -> str:
    first, *rest = _UNITS[unit].split()
    return " ".join([number, first if number == "1" else {"foot": "feet"}.get(first, first + "s"), *rest])


_RULES: tuple[tuple[str, Callable[..., str]], ...] = (
    (r"(?<=\d) ?([ap])(?:m\b|\.m\.(?= \w)|\.m\b)", lambda half: f"{half} m"),
    (rf"{_ALONE}([01]?\d|2[0-4]):([0-5]\d)(?!\d|:\d)( [ap] m\b)?", _time),
    (rf"{_ALONE}'?((?:1\d|20)\d0|[2-9]0)'?s\b", _decade),
    ("([½¼¾])", lambda sign: {"½": "1/2", "¼": "1/4", "¾": "3/4"}[sign]),
    (rf"{_ALONE}(\d{{1,3}}) (?=[1-9]/[2-9]\b(?!/))", lambda whole: f"{whole} and"),
    (rf"{_ALONE}([1-9])/([2-9]|10|16)\b(?!/)", _fraction),
    (rf"{_ALONE}(\d{{3}}-\d{{3}}-\d{{4}})\b", lambda n: ", ".join(spell_digits(p, _ENGLISH) for p in n.split("-"))),
    (r"(?<![\d.])(\d+(?:\.\d+){2,})", lambda version: version.replace(".", " point ")),
    (r"(?<![^ ($£€-])\.(\d)", lambda digit: f"0.{digit}"),
    (r"(?<=\d)–(?=\d)", lambda: " to "),
    (
        r"([$£€])(\d[\d,.]*)(?:(k|m|bn|b)| (thousand|[mb]illion|trillion))\b",
        lambda sign, number, short, scale: f"{number} {scale or _SCALES[short]} {ENGLISH_MONEY[sign]}",
    ),
    (rf"(?<![\d,.])(\d[\d,.]*)(?<=\d) ?({'|'.join(sorted(_UNITS, key=len, reverse=True))})\b{_UNIT_STOP}", _measure),
)


def mark_streets(text: str) -> str:
    """Before the case is lost: "St." with no name after it is a street."""
    return re.sub(r"\bSt\.(?! ?[A-Z])", "street", text)


def rewrite_english(text: str) -> str:
    """Lower-case text with these forms in words, or in plain numbers."""
    for pattern, rewrite in _RULES:
        text = substitute(pattern, rewrite, text)
    return text
