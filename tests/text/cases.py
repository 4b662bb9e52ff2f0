"""Small tokenizers and chat templates. scripts/goldens/make_text_golden.py records what transformers makes of them."""

import json
from pathlib import Path

TEXTS = [
    "the cat",
    " the  hat\n\tthat ",
    "",
    "日本語 and 🙂, café\x00",
    "<|endoftext|>the<|sep|> cat    that</s>",
]

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = [chr(code) for code in (*_VISIBLE, *range(256, 324))]
_MERGES = ["t h", "th e", "a t", "Ġ c", "Ġc at", "Ġ the", "# #"]
_VOCAB = [*_BYTES, *(merge.replace(" ", "") for merge in _MERGES), "<|endoftext|>"]


def _numbered(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


LEGACY_FILES = {
    "vocab.json": json.dumps(_numbered(_VOCAB)).encode(),
    "merges.txt": "\n".join(["#version: 0.2", *_MERGES, ""]).encode(),
    "added_tokens.json": json.dumps({"<|sep|>": len(_VOCAB), "    ": len(_VOCAB) + 1}).encode(),
}

_SPECIAL = ["<unk>", "<s>", "</s>"]
_PIECES = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theca", "th", "the", "▁the", "at", "▁c", "▁cat"]
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_START, _TEXT = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}

_LLAMA = {
    "version": "1.0",
    "added_tokens": [{"id": index, "content": text, **_FLAGS} for index, text in enumerate(_SPECIAL)],
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
    "pre_tokenizer": None,
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [_START, _TEXT],
        "pair": [_START, _TEXT, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    },
    "decoder": {
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ],
    },
    "model": {
        "type": "BPE",
        "unk_token": "<unk>",
        "byte_fallback": True,
        "vocab": _numbered(_PIECES),
        "merges": ["t h", "th e", "▁ the", "a t", "▁ c", "▁c at"],
    },
}

DEFINITIONS = {
    "llama": _LLAMA,
    "llama_without_start": _LLAMA | {"post_processor": None},
    "metaspace": _LLAMA
    | {"normalizer": None, "pre_tokenizer": _METASPACE, "decoder": _METASPACE, "post_processor": None}
    | {"model": _LLAMA["model"] | {"byte_fallback": False}},
}

FOLDER_TEXTS = [*TEXTS, "<s>the</s>\ncat</s> the", "  that ### End <sep>the", "<sep> ﬁne 12345 the's"]
SENTENCEPIECE = Path(__file__).with_name("sentencepiece")  # trained by the same script


_LINES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "<pad>", "<mask>"]
_LINES += ["the", "cat", "The", "café", "##本", *"日本.,'[]A"]
_LINES += ["\u2028", *(start + letter for start in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz")]
WORD_PIECES = {"vocab.txt": "".join(f"{piece}\n" for piece in _LINES).encode()}
_SIDES = ["", "The café, 日本.", "a [SEP] b [sep] </s>", "a b c d e f g h", "the cat " * 4]
BATCH = [*_SIDES, *((first, second) for first in _SIDES for second in _SIDES)]
BATCH_CASES = [("bert", None), ("bert", 10), ("bert, cased", 11), ("bert, with accents", None), ("mpnet", 11)]


def folders():
    """Tokenizers whose side files matter, and those that are only SentencePiece's: the files of each, by name."""

    def folder(main, model_type, **config):
        sides = {"config.json": {"model_type": model_type}, "tokenizer_config.json": config}
        return main | {name: json.dumps(content).encode() for name, content in sides.items()}

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": _numbered(_VOCAB), "merges": _MERGES}
    steps = {"pre_tokenizer": byte_level, "decoder": byte_level, "normalizer": None, "post_processor": None}
    gpt2 = {"tokenizer.json": json.dumps({"version": "1.0", "added_tokens": [], **steps, "model": model}).encode()}
    llama = {"tokenizer.json": json.dumps(_LLAMA).encode()}
    bpe, unigram = ({"tokenizer.model": (SENTENCEPIECE / f"{kind}.model").read_bytes()} for kind in ("bpe", "unigram"))
    as_gpt2 = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}
    as_llama = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    generic = as_llama | {"tokenizer_class": "PreTrainedTokenizerFast"}
    added = {str(len(_VOCAB)): {"content": "### End", "special": True, "lstrip": True}}
    as_bert, cased = {"tokenizer_class": "BertTokenizer"}, {"do_lower_case": False, "tokenize_chinese_chars": False}
    return {
        "bert": folder(WORD_PIECES, "gpt2", **as_bert),
        "bert, cased": folder(WORD_PIECES, "bert", **as_bert, **cased),
        "bert, with accents": folder(WORD_PIECES, "bert", **as_bert, strip_accents=False),
        "mpnet": folder(WORD_PIECES, "mpnet", tokenizer_class="MPNetTokenizer"),
        "add_bos_token": folder(LEGACY_FILES, "gpt2", **as_gpt2, add_bos_token=True),
        "add_eos_token": folder(LEGACY_FILES, "gpt2", **as_gpt2, add_eos_token=True, add_prefix_space=True),
        "qwen's vocab.json": folder(LEGACY_FILES, "qwen3", **as_gpt2 | {"tokenizer_class": "Qwen2Tokenizer"}),
        "add_prefix_space": folder(gpt2, "gpt2", **as_gpt2, add_prefix_space=True, add_bos_token=True),
        "added_tokens_decoder": folder(gpt2, "gpt2", **as_gpt2, added_tokens_decoder=added),
        "added_tokens.json": folder(gpt2 | {"added_tokens.json": LEGACY_FILES["added_tokens.json"]}, "gpt2", **as_gpt2),
        "llama": folder(llama, "llama", **as_llama),
        "llama, legacy": folder(llama, "llama", **as_llama, legacy=True),
        "llama, no space": folder(llama, "llama", **as_llama, legacy=False, add_prefix_space=False),
        "llama, generic class": folder(llama, "llama", **generic, legacy=False),
        "mistral": folder(llama, "mistral", **as_llama, legacy=False),
        "phi3": folder(llama, "phi3", **as_llama, legacy=False),
        "bpe as llama": folder(bpe, "llama", **as_llama, add_bos_token=True),
        "bpe as mistral": folder(bpe, "mistral", **as_llama, add_bos_token=True, legacy=False),
        "bpe": folder(bpe, "llama", **generic),
        "unigram": folder(unigram, "llama", **generic),
    }


MESSAGES = [
    {"role": "system", "content": "  Be brief. "},
    {"role": "user", "content": 'Is {{ 1 < 2 }} "true" in 日本?\n\nSay so.'},
    {"role": "assistant", "content": "<think>hm</think> Yes."},
    {"role": "user", "content": "Why?", "name": "second"},
]

TEMPLATES = {
    "white space": """{{ bos_token }}
{% for message in messages %}
    {% if loop.first %}
        first
    {% endif %}
  {{- '[' + message['role'] | upper + '] ' ~ message.content | trim }}
    {% if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}[ASSISTANT]{% endif %}
""",
    "state": """{%- set ns = namespace(last=-1, text='', seen=[]) -%}
{%- for message in messages[::-1] -%}
  {%- if message.role != 'user' %}{% continue %}{% endif -%}
  {%- set ns.last = (messages | length - 1) - loop.index0 %}{% break -%}
{%- endfor -%}
{%- for message in messages[1:] if message.content is string -%}
  {%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif -%}
  {%- set ns.text = ns.text + message.content.split('</think>')[-1].lstrip() + ('.' if loop.last else ';') -%}
  {%- set ns.seen = ns.seen + [loop.length - loop.index] -%}
{%- endfor -%}
{{ ns.last }} {{ ns.text }} {{ ns.seen }} {{ tools is none }} {{ unknown is defined }} {{ '=' * 2 ** 2 }}""",
    "filters": """{% macro line(m) %}{{ '%s: %s' % (m.role.title(), m.content.replace('\\n\\n', '\\n')) }}{% endmacro %}
{% for m in messages | rejectattr('role', 'equalto', 'system') %}{{ line(m) | indent(2) }}|{% endfor %}
{{ messages | map(attribute='role') | unique | join(', ') }} {{ '-'.join(['a', 'b']) }} {{ '{}!'.format(3) }}
{{ messages[1] | tojson }} {{ messages[3] | tojson(indent=2) }} {{ messages[0].get('name', 'none') }}
{% for key, value in messages[3].items() %}{{ key }}={{ value | replace('?', '!') }} {% endfor %}
{% set kept %}{% generation %}{{ (messages | last).content }}{% endgeneration %}{% endset %}{{ kept | length }}
{{ {'a': 1}['a'] + 1 }} {{ messages[0].role in ('system', 'developer') }} {{ missing | default('no') }}""",
}
