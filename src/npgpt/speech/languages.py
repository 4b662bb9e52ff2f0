"""What differs between the languages that npgpt can speak."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from npgpt.errors import InvalidRequest


@dataclass(frozen=True)
class DateStyle:
    """How a date is said. The forms are keywords of num2words."""

    order: str = "{day} {month} {year}"
    ordinal_days: int = 0  # the last day of a month that is said as an ordinal
    day_form: Mapping[str, str] = field(default_factory=dict)
    year_form: Mapping[str, str] = field(default_factory=lambda: {"to": "year"})
    month_first: bool = False  # in figures


@dataclass(frozen=True)
class Language:
    code: str
    max_piece: int  # characters that the model can say in one go
    ordinal: str  # a pattern for what follows the digits of an ordinal
    symbols: Mapping[str, str]  # "." is the decimal point, and "-" the sign of a negative number
    abbreviations: Mapping[str, str] = field(default_factory=dict)  # each is written with a full stop
    thousands: str = ". "  # the marks that part groups of three digits
    currencies: tuple[str, ...] = ("EUR", "GBP", "USD")  # those that num2words says well, with their cents
    signs: Mapping[str, str] = field(default_factory=dict)  # of currencies, which mean something else elsewhere
    dates: DateStyle = DateStyle()
    hour: str = ""  # the word between a time's hours and minutes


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
ENGLISH_MONEY = {"$": "dollars", "£": "pounds", "€": "euro"}
_ENGLISH_SYMBOLS = _symbols("point, minus, percent, and, degree, dollar, pound, euro") | {
    "#": "hash",
    "+": "plus",
    "=": "equals",
    "@": "at",
    "²": "squared",
    "×": "times",
}

# num2words has no Hindi, and no Czech ordinals.
HINDI_DIGITS = "शून्य", "एक", "दो", "तीन", "चार", "पाँच", "छह", "सात", "आठ", "नौ"
_CZECH_UNITS = "prvního", "druhého", "třetího", "čtvrtého", "pátého", "šestého", "sedmého", "osmého", "devátého"
CZECH_DAYS = (
    *_CZECH_UNITS,
    "desátého",
    *(f"{stem}náctého" for stem in ("jede", "dva", "tři", "čtr", "pat", "šest", "sedm", "osm", "devate")),
    "dvacátého",
    *(f"dvacátého {unit}" for unit in _CZECH_UNITS),
    "třicátého",
    "třicátého prvního",
)

_IBERIAN_DATES = DateStyle("{day} de {month} de {year}", ordinal_days=1)

LANGUAGES = {
    each.code: each
    for each in (
        Language(
            "en",
            250,
            "st|nd|rd|th",
            _ENGLISH_SYMBOLS,
            _ENGLISH_ABBREVIATIONS,
            thousands=",",
            currencies=("EUR", "GBP", "INR", "RUB", "USD"),
            dates=DateStyle("{month} {day}, {year}", ordinal_days=31, month_first=True),
        ),
        Language(
            "ar",
            166,
            _NEVER,
            _symbols("فاصلة, سالب, في المئة, و, درجة, دولار, جنيه, يورو"),
            thousands=",",
            currencies=(),
        ),
        Language(
            "cs",
            186,
            _NEVER,
            _symbols("celá, mínus, procento, a, stupňů, dolarů, liber, euro"),
            {"dr": "doktor"},
            currencies=("CZK", "EUR"),
        ),
        Language(
            "de",
            253,
            _DOT,
            _symbols("komma, minus, prozent, und, grad, dollar, pfund, euro"),
            {"dr": "doktor", "mio": "millionen", "mrd": "milliarden", "prof": "professor"},
            dates=DateStyle(ordinal_days=31),
            hour="uhr",
        ),
        Language(
            "es",
            239,
            "[ºª]|er",
            _symbols("punto, menos, por ciento, y, grados, dólares, libras, euros"),
            {"dr": "doctor", "dra": "doctora", "sr": "señor", "sra": "señora"},
            dates=_IBERIAN_DATES,
        ),
        Language(
            "fr",
            273,
            "ème|ère|er|re|e",
            _symbols("virgule, moins, pour cent, et, degrés, dollars, livres, euros"),
            {"dr": "docteur", "mme": "madame"},
            dates=DateStyle(ordinal_days=1),
            hour="heures",
        ),
        Language(
            "hi", 150, _NEVER, _symbols("दशमलव, ऋण, प्रतिशत, और, डिग्री, डॉलर, पाउंड, यूरो"), thousands=",", currencies=()
        ),
        Language(
            "hu",
            224,
            _DOT,
            _symbols("egész, mínusz, százalék, és, fok, dollár, font, euró"),
            {"dr": "doktor"},
            currencies=("HUF",),
            signs={"ft": "HUF"},
            dates=DateStyle("{year} {month} {day}", ordinal_days=31),
            hour="óra",
        ),
        Language(
            "it",
            213,
            r"[ºª]|°(?! ?[cf]\b)",
            _symbols("virgola, meno, per cento, e, gradi, dollari, sterline, euro"),
            {"dott": "dottore", "sig": "signore"},
            dates=DateStyle(ordinal_days=1),
        ),
        Language(
            "nl",
            251,
            "ste|de|e",
            _symbols("komma, min, procent, en, graden, dollar, pond, euro"),
            {"dhr": "de heer", "mevr": "mevrouw"},
            hour="uur",
        ),
        Language(
            "pl",
            224,
            _NEVER,
            _symbols("przecinek, minus, procent, i, stopni, dolarów, funtów, euro"),
            {"dr": "doktor"},
            currencies=("EUR", "PLN", "USD"),
            dates=DateStyle(ordinal_days=31, year_form={"to": "ordinal"}),
        ),
        Language(
            "pt",
            203,
            "[ºª]",
            _symbols("vírgula, menos, por cento, e, graus, dólares, libras, euros"),
            {"dr": "doutor", "dra": "doutora", "sr": "senhor", "sra": "senhora"},
            currencies=("BRL", "EUR", "GBP", "USD"),
            dates=_IBERIAN_DATES,
            hour="horas",
        ),
        Language(
            "ru",
            182,
            "-(?:й|я|е|ое|го)",
            _symbols("запятая, минус, процентов, и, градусов, долларов, фунтов, евро"),
            thousands=" ",
            currencies=("EUR", "RUB", "USD"),
            signs={"rub": "RUB", "руб": "RUB"},
            dates=DateStyle("{day} {month} {year} года", 31, {"gender": "n"}, {"to": "ordinal", "case": "g"}),
        ),
        Language(
            "tr",
            226,
            _DOT,
            _symbols("virgül, eksi, yüzde, ve, derece, dolar, sterlin, euro"),
            {"dr": "doktor"},
            currencies=(),
            signs={"tl": "TRY"},
        ),
    )
}
_DAY_FIRST_ENGLISH = replace(LANGUAGES["en"], dates=DateStyle("{day} of {month} {year}", ordinal_days=31))
_REGIONAL = {
    **dict.fromkeys(("en-au", "en-gb", "en-ie", "en-in", "en-nz"), _DAY_FIRST_ENGLISH),
    **dict.fromkeys(("es-mx", "es-us"), replace(LANGUAGES["es"], thousands=",")),
}
_ROMANISED = {"ja": "Japanese", "ko": "Korean", "zh": "Chinese"}


def find_language(name: object) -> Language:
    """Look up a language by its code. A region, as in "en-GB", changes only how figures are read."""
    tag = name.lower().replace("_", "-") if isinstance(name, str) else ""
    if (code := tag.partition("-")[0]) in LANGUAGES:
        return _REGIONAL.get(tag, LANGUAGES[code])
    if code in _ROMANISED:
        cause = f"{_ROMANISED[code]} ({name!s:.20}) is not supported: XTTS reads it romanised, which npgpt can't do"
    else:
        cause = f"unknown language {name!r:.40}"
    raise InvalidRequest(f"{cause}; choose one of {', '.join(LANGUAGES)}")
