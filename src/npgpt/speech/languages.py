"""What differs between the languages that npgpt can speak."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from npgpt.errors import InvalidRequest


@dataclass(frozen=True)
class Language:
    code: str
    max_piece: int  # characters that the model can say in one go
    ordinal: str  # a pattern for what follows the digits of an ordinal
    symbols: Mapping[str, str]  # "." is the decimal point, and "-" the sign of a negative number
    abbreviations: Mapping[str, str] = field(default_factory=dict)  # each is written with a full stop

    @property
    def thousands(self) -> str:
        return "," if self.code in ("en", "hi", "ru") else "."


def _symbols(words: str) -> dict[str, str]:
    return dict(zip(".-%&°$£€", words.split(", "), strict=True))


_NEVER = "(?!)"
_DOT = r"(?<!\d{4})\.(?= \w)"  # a year that ends a sentence is no ordinal

_ENGLISH_ABBREVIATIONS = {
    "approx": "approximately",
    "ave": "avenue",
    "blvd": "boulevard",
    "capt": "captain",
    "co": "company",
    "col": "colonel",
    "corp": "corporation",
    "dept": "department",
    "dr": "doctor",
    "drs": "doctors",
    "e.g": "for example",
    "esq": "esquire",
    "etc": "et cetera",
    "ft": "fort",
    "gen": "general",
    "gov": "governor",
    "hon": "honorable",
    "i.e": "that is",
    "inc": "incorporated",
    "jr": "junior",
    "lt": "lieutenant",
    "ltd": "limited",
    "maj": "major",
    "mr": "mister",
    "mrs": "misess",  # the spelling that the model was trained on
    "ms": "miz",
    "mt": "mount",
    "prof": "professor",
    "rev": "reverend",
    "sgt": "sergeant",
    "sr": "senior",
    "st": "saint",
    "vs": "versus",
}
_ENGLISH_SYMBOLS = _symbols("point, minus, percent, and, degree, dollar, pound, euro") | {
    "#": "hash",
    "+": "plus",
    "=": "equals",
    "@": "at",
    "²": "squared",
    "×": "times",
}

LANGUAGES = {
    each.code: each
    for each in (
        Language("en", 250, "st|nd|rd|th", _ENGLISH_SYMBOLS, _ENGLISH_ABBREVIATIONS),
        Language("ar", 166, _NEVER, _symbols("فاصلة, سالب, في المئة, و, درجة, دولار, جنيه, يورو")),
        Language(
            "cs", 186, _NEVER, _symbols("celá, mínus, procento, a, stupňů, dolarů, liber, euro"), {"dr": "doktor"}
        ),
        Language(
            "de",
            253,
            _DOT,
            _symbols("komma, minus, prozent, und, grad, dollar, pfund, euro"),
            {"dr": "doktor", "prof": "professor"},
        ),
        Language(
            "es",
            239,
            "[ºª]|er",
            _symbols("punto, menos, por ciento, y, grados, dólares, libras, euros"),
            {"dr": "doctor", "dra": "doctora", "sr": "señor", "sra": "señora"},
        ),
        Language(
            "fr",
            273,
            "ème|ère|er|re|e",
            _symbols("virgule, moins, pour cent, et, degrés, dollars, livres, euros"),
            {"dr": "docteur", "mme": "madame"},
        ),
        Language("hi", 150, _NEVER, _symbols("दशमलव, ऋण, प्रतिशत, और, डिग्री, डॉलर, पाउंड, यूरो")),
        Language("hu", 224, _DOT, _symbols("egész, mínusz, százalék, és, fok, dollár, font, euró"), {"dr": "doktor"}),
        Language(
            "it",
            213,
            r"[ºª]|°(?! ?[cf]\b)",
            _symbols("virgola, meno, per cento, e, gradi, dollari, sterline, euro"),
            {"dott": "dottore", "sig": "signore"},
        ),
        Language(
            "nl",
            251,
            "ste|de|e",
            _symbols("komma, min, procent, en, graden, dollar, pond, euro"),
            {"dhr": "de heer", "mevr": "mevrouw"},
        ),
        Language(
            "pl", 224, _NEVER, _symbols("przecinek, minus, procent, i, stopni, dolarów, funtów, euro"), {"dr": "doktor"}
        ),
        Language(
            "pt",
            203,
            "[ºª]",
            _symbols("vírgula, menos, por cento, e, graus, dólares, libras, euros"),
            {"dr": "doutor", "dra": "doutora", "sr": "senhor", "sra": "senhora"},
        ),
        Language(
            "ru", 182, "-(?:й|я|е|ое|го)", _symbols("запятая, минус, процентов, и, градусов, долларов, фунтов, евро")
        ),
        Language("tr", 226, _DOT, _symbols("virgül, eksi, yüzde, ve, derece, dolar, sterlin, euro"), {"dr": "doktor"}),
    )
}
_ROMANISED = {"ja": "Japanese", "ko": "Korean", "zh": "Chinese"}


def find_language(name: object) -> Language:
    """Look up a language by its code. A region, as in "en-GB", is ignored."""
    code = name.lower().replace("_", "-").partition("-")[0] if isinstance(name, str) else ""
    if code in LANGUAGES:
        return LANGUAGES[code]
    if code in _ROMANISED:
        cause = f"{_ROMANISED[code]} ({name!s:.20}) is not supported: XTTS reads it romanised, which npgpt can't do"
    else:
        cause = f"unknown language {name!r:.40}"
    raise InvalidRequest(f"{cause}; choose one of {', '.join(LANGUAGES)}")
