import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npgpt import NpgptError
from npgpt.speech.languages import LANGUAGES, find_language
from npgpt.speech.normalise import normalise
from npgpt.speech.tokenizer import MAX_CHARACTERS, SpeechTokenizer, split
from npgpt.text.tokenizer import Tokenizer
from tests.speech.stages import GOLDEN

ENGLISH = LANGUAGES["en"]
REFERENCE = json.loads((GOLDEN / "texts.json").read_text("utf-8"))
TOKENIZER = Tokenizer((GOLDEN / "vocab.json").read_text("utf-8"))
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@pytest.mark.parametrize(("code", "text", "spoken", "ids"), REFERENCE, ids=[row[0] for row in REFERENCE])
def test_ordinary_text_reads_as_in_the_reference(code, text, spoken, ids):
    assert normalise(text, LANGUAGES[code]) == spoken
    assert SpeechTokenizer(TOKENIZER, 402).encode(text, LANGUAGES[code]) == [ids]


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("10:30, 3:05pm, 7:00 or 7:00 a.m. today", "ten thirty, three oh five p m, seven o'clock or seven a m today"),
        ("the 1980s and '90s", "the nineteen eighties and nineties"),
        ("2 1/2 cups, 3/4 and 1½", "two and one half cups, three quarters and one and one half"),
        ("555-123-4567", "five five five, one two three, four five six seven"),
        ("v1.2.3, mp3, 007", "v one point two point three, mp three, zero zero seven"),
        ("-5°C, .5, 10–20", "minus five degrees celsius, zero point five, ten to twenty"),
        ("$1.5 million or $3k", "one point five million dollars or three thousand dollars"),
        ("$2.505", "two point five zero five dollars"),
        ("5 ft. tall, 1 kg, Ft. Worth", "five feet tall, one kilogram, fort worth"),
        ("Main St. is near St. Paul, e.g. here", "main street is near saint paul, for example here"),
        ("1/2/00 or 1/2/05", "january second, two thousand or january second, two thousand and five"),
        ("St.\u00a0Paul, 3:05\u202fPM", "saint paul, three oh five p m"),
        ("2\u00a01/2 or 5\u00a0kg or 1\u202f500", "two and one half or five kilograms or one thousand, five hundred"),
        ("３:０５", "three oh five"),
        ("3.14159", "three point one four one five nine"),
        ("1,2,3", "one, two, three"),
        ("“It’s”\r\n\tfine…", "it's fine..."),
    ],
)
def test_english_forms(text, spoken):
    assert normalise(text, ENGLISH) == spoken


@pytest.mark.parametrize(
    ("code", "text", "spoken"),
    [
        ("tr", "2,05", "iki virgül sıfır beş"),
        ("ar", "20€", "عشرون يورو"),
        ("cs", "5$", "pět dolarů"),
        ("hi", "28", "दो आठ"),
        ("fr", "10 000", "dix mille"),
        ("de", "Seit 2001. Ja", "seit zweitausendeins. ja"),
    ],
)
def test_what_num2words_lacks_or_misreads(code, text, spoken):
    assert normalise(text, LANGUAGES[code]) == spoken


@pytest.mark.parametrize(
    ("code", "text", "spoken"),
    [
        ("de", "27 €, 2,5, 1000000", "siebenundzwanzig euro, zwei komma fünf, eine million"),
        ("de", "10 000 oder 1'000", "zehntausend oder eintausend"),
        ("de", "1,000,000 oder 1.2.3", "eine million oder eins, zwei, drei"),
        ("ru", "3,141", "три целых сто сорок одна тысячная"),
        ("ru", "3\u00a0000, 1%, 2%, 5°", "три тысячи, один процент, два процента, пять градусов"),
        ("hu", "10 000", "tízezer"),
        ("es", "1.500 o 1,500.5", "mil quinientos o mil quinientos punto cinco"),
        ("es-MX", "1,500", "mil quinientos"),
        ("ar", "١٬٠٠٠ ٣٫٥", "ألف ثلاثة فاصلة خمسة"),
        ("en", "5 100,000", "five one hundred thousand"),
        ("pt", "R$25,90", "vinte e cinco reais e noventa centavos"),
        ("pt", "em 3 R$ 1,00, -US$ 2", "em três um real, menos dois dólares"),
        ("nl", "€ 25,90 of € 2 miljoen", "vijfentwintig euro, negentig cent of twee miljoen euro"),
        ("de", "5 € 10 Leute, 5,- EUR, 2 Mio. €", "fünf euro zehn leute, fünf euro, zwei millionen euro"),
        ("ru", "21 ₽ и 2,50 руб", "двадцать один рубль и два рубля, пятьдесят копеек"),
        ("pl", "2,50 zł", "dwa złote, pięćdziesiąt groszy"),
        ("cs", "100,- Kč", "sto korun"),
        ("hu", "500 Ft, 5 $", "ötszáz forint, öt dollár"),
        ("tr", "25,90 TL, CHF 3", "yirmibeş virgül doksan türk lirası, üç isviçre frangı"),
        ("en", "₹1,50,000 or R$2 million", "one hundred and fifty thousand rupees or two million brazilian reals"),
        (
            "en",
            "03/04/1984, 25/12/2001",
            "march fourth, nineteen eighty-four, december twenty-fifth, two thousand and one",
        ),
        ("en", "2020-05-03. Get 10.12.14", "may third, twenty twenty. get ten point twelve point fourteen"),
        ("en-GB", "03/04/1984", "third of april nineteen eighty-four"),
        ("de", "3.5.1984, am 24.12.", "dritte mai neunzehnhundertvierundachtzig, am vierundzwanzigste dezember"),
        ("de", "31.02.2000", "einunddreißig, null zwei, zweitausend"),
        ("fr", "01/05/2000, 02/05/2000", "premier mai deux mille, deux mai deux mille"),
        ("es", "03/05/2000", "tres de mayo de dos mil"),
        ("pt", "03/05/2000", "três de maio de dois mil"),
        ("it", "01/05/2000", "primo maggio duemila"),
        ("nl", "3-5-2000", "drie mei tweeduizend"),
        ("ru", "03.05.2001 г.", "третье мая две тысячи первого года."),
        ("pl", "03.05.2001", "trzeci maja dwa tysiące pierwszy"),
        ("cs", "31. 5. 2000, 19. 5. 2000", "třicátého prvního května dva tisíce, devatenáctého května dva tisíce"),
        ("hu", "2000. 05. 03. este", "kétezer május harmadik este"),
        ("tr", "03.05.2000", "üç mayıs ikibin"),
        ("ar", "3/5/2000", "ثلاثة مايو ألفا"),
        ("hi", "3/5/2000", "तीन मई दो शून्य शून्य शून्य"),
        ("de", "14.30 Uhr, 9:00 Uhr, 9:05", "vierzehn uhr dreißig, neun uhr, neun uhr fünf"),
        ("fr", "14h30", "quatorze heures trente"),
        ("it", "9:05", "nove e cinque"),
    ],
)
def test_numbers_money_and_dates_as_each_language_writes_them(code, text, spoken):
    assert normalise(text, find_language(code)) == spoken


@seeded
@given(st.text("0011259٣ .,:/-–$€£₽%°'sthekmr½"), st.sampled_from(sorted(LANGUAGES)))
def test_no_digit_or_capital_is_left(text, code):
    spoken = normalise(text, LANGUAGES[code])
    assert not re.search(r"\d", spoken) and spoken == spoken.lower()


@pytest.mark.parametrize("unit", ["9", "1,", "1.", "$1", "a", " ", ".", "[", "1:"])
def test_long_runs_of_one_thing_are_read(unit):
    text = "a " + unit * (MAX_CHARACTERS // 10 // len(unit))
    assert all(len(ids) < 402 for ids in SpeechTokenizer(TOKENIZER, 402).encode(text, ENGLISH))


@seeded
@given(st.text("ab .,!", max_size=200), st.integers(1, 40))
def test_splitting_drops_nothing(text, limit):
    pieces = list(split(" ".join(text.split()), limit))
    assert "".join(pieces).replace(" ", "") == text.replace(" ", "")
    assert all(0 < len(piece) <= limit for piece in pieces)


def test_splitting_prefers_sentences_then_clauses():
    text = "one two. three, four. five six seven, eight nine ten eleven."
    assert list(split(text, 24)) == ["one two. three, four.", "five six seven,", "eight nine ten eleven."]


def test_a_piece_of_too_many_tokens_is_split_again():
    pieces = SpeechTokenizer(TOKENIZER, 12).encode("abc def. " * 5, ENGLISH)
    assert [TOKENIZER.decode(ids).replace(" ", "") for ids in pieces] == ["[en]abc[SPACE]def."] * 5


def test_characters_outside_the_vocabulary_are_reported(caplog):
    SpeechTokenizer(TOKENIZER, 402).encode("paye\u0301 au lait", ENGLISH)
    assert not caplog.text
    SpeechTokenizer(TOKENIZER, 402).encode("say 你好", ENGLISH)
    assert "can't read 2 of" in caplog.text


def test_a_tag_in_the_text_is_text():
    (ids,) = SpeechTokenizer(TOKENIZER, 402).encode("a [fr] b [STOP]", ENGLISH)
    assert not {TOKENIZER.token_id("[fr]"), TOKENIZER.token_id("[STOP]")} & set(ids)


@pytest.mark.parametrize(
    ("name", "cause"), [("zh-cn", "Chinese"), ("ja", "Japanese"), ("ko", "Korean"), (3, "unknown")]
)
def test_languages_that_are_refused(name, cause):
    with pytest.raises(NpgptError, match=cause):
        find_language(name)


def test_a_region_names_its_language():
    assert find_language("pt_BR").code == "pt"


def test_colour_codes_are_not_read_out():
    assert normalise("It \x1b[1;31mfailed\x1b[0m.", find_language("en")) == "it failed."
