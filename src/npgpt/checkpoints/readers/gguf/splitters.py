"""The rules that split a text into words for byte-level BPE, by their names in tokenizer.ggml.pre."""

from typing import NamedTuple

from npgpt.text.tokenizer_steps import CONTRACTION, LEAD, QWEN_WORDS, WORD, Step, byte_level, split, split_words


class Splitter(NamedTuple):
    steps: tuple[Step, ...]
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary needs no merges
    adds_start: bool = False  # unless the file says


def _cased_word(ending: str = "") -> str:
    """A word that ends where a capital follows a small letter."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"


def _in_turn(*patterns: str) -> tuple[Step, ...]:
    """Each pattern splits the pieces that those before it have left."""
    return *map(split, patterns), byte_level(use_regex=False)


_DIGITS = {"type": "Digits", "individual_digits": True}
_LLAMA3_WORDS = split_words(WORD, r"\p{N}{1,3}")
_MARKED = r"\p{L}\p{M}"  # letters, and the marks that combine with them
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LETTER = (  # one that has a case, but for some ranges, such as Georgian and the mathematical letters
    r"[^\P{L}\p{Lm}\p{Lo}"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68\U00010570-\U000105bc\U00016e40-\U0001df2a]"
)
_DEEPSEEK_SYMBOL = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"

_RULES = {
    "gpt-2 phi-2 jais mellum a.x-4.0 trillion roberta-bpe granite-docling": Splitter((byte_level(),)),
    "olmo mpt modern-bert": Splitter((byte_level(),), nfc=True),
    "starcoder refact smollm codeshell minerva-7b": Splitter((_DIGITS, byte_level())),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": Splitter(_LLAMA3_WORDS, whole_words=True, adds_start=True),
    "smaug-bpe": Splitter(_LLAMA3_WORDS, whole_words=True),  # also SmolLM3's
    "dbrx": Splitter(_LLAMA3_WORDS),  # also Phi-4's, OLMo 2's and Granite 4's
    "minicpm5": Splitter((split(r"\p{N}{1,3}"), *split_words(WORD, r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen f2llmv2": Splitter(QWEN_WORDS, nfc=True),
    "qwen35": Splitter(split_words(rf"{CONTRACTION}|{LEAD}[{_MARKED}]+", r"\p{N}", letters=_MARKED)),
    "kormo megrez": Splitter(QWEN_WORDS),
    "seed-coder": Splitter(_in_turn(rf"{WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|\s*[\r\n]+|\s+(?!\S)|\s+")),
    "tekken pixtral": Splitter(split_words(_cased_word(), r"\p{N}", r"\r\n/"), whole_words=True, adds_start=True),
    "gpt-4o": Splitter(split_words(_cased_word(f"{CONTRACTION}?"), r"\p{N}{1,3}", r"\r\n/"), whole_words=True),
    "deepseek-coder": Splitter(_in_turn(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")),
    "deepseek-llm": Splitter(
        _in_turn(r"[\r\n]", rf"\s?{_DEEPSEEK_LETTER}+", rf"\s?{_DEEPSEEK_SYMBOL}+", r"\s+$", _DEEPSEEK_CJK, r"\p{N}+")
    ),
    "bloom poro-chat gpt3-finnish": Splitter(_in_turn(r" ?[^(\s|.,!?…。，、।۔،)]+")),
    "falcon": Splitter(
        (
            {"type": "Punctuation", "behavior": "Contiguous"},
            byte_level(),
            {"type": "Digits", "individual_digits": False},
            split("[0-9][0-9][0-9]"),
        )
    ),
}
SPLITTERS = {name: splitter for names, splitter in _RULES.items() for name in names.split()}
