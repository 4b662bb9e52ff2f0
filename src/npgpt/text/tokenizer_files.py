"""Makes one tokenizer.json of a model's tokenizer files, in any of their forms, as transformers reads them."""

import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

from npgpt.errors import BadCheckpoint
from npgpt.system.checks import short_repr
from npgpt.system.files import decode_json, decode_model_file
from npgpt.text.tokenizer_steps import (
    QWEN_WORDS,
    SPACE,
    add_encoder_tokens,
    add_special_tokens,
    bert_normalizer,
    byte_level,
    metaspace,
    piece_decoder,
    word_piece,
)

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
POOLING = "pooling_config.json"  # what 1_Pooling/config.json is called among the metadata files
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")

_MATCH_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")  # classes that take tokenizer.json as it is
_CLASS_IGNORED = ("mistral", "mixtral", "phi3", "qwen2")  # model types that keep tokenizer.json's own steps
_WORD_PIECE = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MPNetTokenizer")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
_MPNET_TOKENS = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}


def tokenizer_origin(files: Collection[str]) -> str | None:
    """Choose the file that defines the tokenizer, if there is one."""
    usable = ("tokenizer.json", *(["vocab.json"] if "merges.txt" in files else []), *SENTENCEPIECE_FILES)
    return next((name for name in (*usable, "vocab.txt") if name in files), None)


def tokenizer_definition(files: Mapping[str, bytes], origin: str) -> str | None:
    """Return the text of a tokenizer.json: the file `origin`, with the settings and tokens of the files beside it."""
    config = json_object(files, "tokenizer_config.json")
    if origin == "vocab.txt":
        config = json_object(files, "config.json") | config  # either may name the class
        if not config.get("tokenizer_class") or _has_class(config, *_WORD_PIECE):
            return json.dumps(_word_piece(files, config))
        logger.warning("vocab.txt is not read: npgpt does not implement %s", short_repr(config["tokenizer_class"]))
        return None
    if origin != "tokenizer.json":
        definition = _byte_level_bpe(files, config) if origin == "vocab.json" else _sentencepiece(files, origin, config)
        _apply_settings(definition, files, config)
        return json.dumps(definition | {"post_processor": _post_processor(definition, files, config)})
    text = decode_model_file(files[origin], origin)
    if not config.keys() & {"tokenizer_class", "added_tokens_decoder"} and "added_tokens.json" not in files:
        return text
    try:
        definition = json.loads(text)
        before = {key: json.dumps(value) for key, value in definition.items() if key != "model"}
        _apply_settings(definition, files, config)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return text  # the library will say what is wrong with it
    changed = any(json.dumps(value) != before.get(key) for key, value in definition.items() if key != "model")
    return json.dumps(definition) if changed else text


def named_tokens(files: Mapping[str, bytes]) -> dict[str, str]:
    """Return the text of `bos_token`, `eos_token` and their like."""
    entries = json_object(files, "special_tokens_map.json") | json_object(files, "tokenizer_config.json")
    texts = {key: _token_text(value) for key, value in entries.items() if key.endswith("_token")}
    return {key: text for key, text in texts.items() if text}


def _token_text(entry: object) -> str | None:
    """Return the text of a token that is written as a string, or as an object with a `content`."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    if not isinstance(text, str):
        return None
    if any("\ud800" <= character <= "\udfff" for character in text):  # JSON can spell half of a character
        raise BadCheckpoint(f"the tokenizer's special token {text!r:.60} is not valid Unicode")
    return text


def json_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Parse the JSON object in a file. It is empty if there is no such file."""
    if name not in files:
        return {}
    value = decode_json(files[name], name)
    if not isinstance(value, dict):
        raise BadCheckpoint(f"{name} must hold a JSON object, not a {type(value).__name__}")
    return value


def _byte_level_bpe(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, Any]:
    """Describe GPT-2's vocab.json and merges.txt."""
    vocab = _ids_by_token(files, "vocab.json")
    end = [{"id": vocab[END_OF_TEXT], "content": END_OF_TEXT, "special": True}] if END_OF_TEXT in vocab else []
    is_qwen = _has_class(config, "Qwen2")
    qwen = {"type": "Sequence", "pretokenizers": QWEN_WORDS}
    return {
        "version": "1.0",
        "added_tokens": end,
        "normalizer": {"type": "NFC"} if is_qwen or _has_class(config, "GPTNeoX") else None,
        "pre_tokenizer": qwen if is_qwen else byte_level(),
        "decoder": byte_level(),
        "model": {"type": "BPE", "vocab": vocab, "merges": _merges(files["merges.txt"])},
    }


def _merges(data: bytes) -> list[list[str]]:
    merges = []
    for number, line in enumerate(decode_model_file(data, "merges.txt").split("\n"), start=1):
        pair = line.split()
        if not pair or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2:
            raise BadCheckpoint(f"merges.txt, line {number}: expected two tokens, found {line!r:.60}")
        merges.append(pair)
    return merges


def _word_piece(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, Any]:
    """Describe BERT's vocab.txt, which has a token on each line. Some are characters at which `splitlines` splits."""
    lines = decode_model_file(files["vocab.txt"], "vocab.txt").removesuffix("\n").split("\n")
    vocab = {line: index for index, line in enumerate(lines)}
    names = _BERT_TOKENS | (_MPNET_TOKENS if _has_class(config, "MPNet") else {}) | named_tokens(files)
    if missing := [key for key in ("unk_token", "cls_token", "sep_token") if names[key] not in vocab]:
        raise BadCheckpoint(f"vocab.txt lacks its {missing[0]}, {names[missing[0]]!r:.60}")
    special = [{"id": vocab[name], "content": name, "special": True} for name in names.values() if name in vocab]
    definition = {
        "version": "1.0",
        "added_tokens": special,
        "post_processor": add_encoder_tokens(names["cls_token"], names["sep_token"], vocab),
        **word_piece(vocab, names["unk_token"], _bert_normalizer(config)),
    }
    return definition | {"added_tokens": _added_tokens(definition, files, config)}


def _bert_normalizer(config: Mapping[str, Any]) -> dict[str, Any]:
    lowercase, splits_chinese = config.get("do_lower_case", True), config.get("tokenize_chinese_chars", True)
    return bert_normalizer(lowercase, config.get("strip_accents"), splits_chinese)


def _sentencepiece(files: Mapping[str, bytes], origin: str, config: Mapping[str, Any]) -> dict[str, Any]:
    from npgpt.text.sentencepiece import read_sentencepiece

    definition, whole = read_sentencepiece(files[origin], origin, legacy=bool(config.get("legacy", True)))
    if _takes_llama_steps(definition, files, config):  # which leave out the step that keeps these pieces whole
        vocab = definition["model"]["vocab"]
        definition["added_tokens"] += [{"id": vocab[piece], "content": piece} for piece in whole]
    return definition


def _apply_settings(definition: dict[str, Any], files: Mapping[str, bytes], config: Mapping[str, Any]) -> None:
    """Add the tokens that only the side files have, and follow the settings that transformers' classes take."""
    definition["added_tokens"] = _added_tokens(definition, files, config)
    prefix_space, splitter = config.get("add_prefix_space"), definition.get("pre_tokenizer") or {}
    if _takes_llama_steps(definition, files, config):
        prefix_space = prefix_space is not False
        definition["normalizer"] = None
        definition["pre_tokenizer"] = metaspace(prefix_space, legacy=bool(config.get("legacy")))
        definition["decoder"] = piece_decoder(prefix_space)
    elif splitter.get("type") == "BertPreTokenizer" and _has_class(config, *_WORD_PIECE):
        definition["normalizer"] = (definition.get("normalizer") or {}) | _bert_normalizer(config)
    elif _has_class(config, "XLMRobertaTokenizer"):
        words = [{"type": "WhitespaceSplit"}, metaspace(prefix_space is not False, legacy=True) | {"split": True}]
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": words}
    elif splitter.get("type") == "ByteLevel" and isinstance(prefix_space, bool) and not _has_class(config, *_GENERIC):
        definition["pre_tokenizer"] = splitter | {"add_prefix_space": prefix_space}


def _has_class(config: Mapping[str, Any], *prefixes: str) -> bool:
    return str(config.get("tokenizer_class")).startswith(prefixes)


def _takes_llama_steps(definition: Mapping[str, Any], files: Mapping[str, bytes], config: Mapping[str, Any]) -> bool:
    """Whether transformers' LlamaTokenizer reads it, which makes its own steps. Byte-level ones misuse that name."""
    return (
        _has_class(config, "LlamaTokenizer")
        and definition["model"].get("type") == "BPE"
        and SPACE in definition["model"]["vocab"]
        and json_object(files, "config.json").get("model_type") not in _CLASS_IGNORED
    )


def _added_tokens(
    definition: Mapping[str, Any], files: Mapping[str, bytes], config: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Collect the added tokens from the four places where transformers has written them. The newest wins."""
    added = _ids_by_token(files, "added_tokens.json")
    entries = {index: {"content": text, "normalized": True} for text, index in added.items()}
    own = {entry["id"]: entry for entry in definition.get("added_tokens") or ()}

    special = list(named_tokens(files).values())
    for source in (config, json_object(files, "special_tokens_map.json")):
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(more := source.get(key), list):
                special += filter(None, map(_token_text, more))
    ids = _vocabulary(definition) | added
    entries |= {ids[text]: {"content": text, "special": True} for text in special if text in ids} | own

    try:
        entries |= {int(index): dict(entry) for index, entry in (config.get("added_tokens_decoder") or {}).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise BadCheckpoint("tokenizer_config.json: added_tokens_decoder must map ids to tokens") from error
    return [
        {"id": index, "content": entry.get("content")} | {flag: bool(entry.get(flag)) for flag in _MATCH_FLAGS}
        for index, entry in sorted(entries.items())
    ]


def _post_processor(
    definition: Mapping[str, Any], files: Mapping[str, bytes], config: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Describe the tokens that `add_bos_token` and `add_eos_token` put around a text."""
    ids = {entry["content"]: entry["id"] for entry in definition["added_tokens"]}
    usual = {"bos": "<s>", "eos": "</s>"} if END_OF_TEXT not in ids else dict.fromkeys(("bos", "eos"), END_OF_TEXT)
    names = {role: named_tokens(files).get(f"{role}_token", name) for role, name in usual.items()}
    names = {role: name for role, name in names.items() if config.get(f"add_{role}_token") and name in ids}
    before, after = ([names[role]] if role in names else [] for role in usual)
    return add_special_tokens(before, after, ids) if names else None


def _vocabulary(definition: Mapping[str, Any]) -> dict[str, int]:
    vocab = definition["model"]["vocab"]  # a unigram model's is a list of pieces and their scores
    return vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}


def _ids_by_token(files: Mapping[str, bytes], name: str) -> dict[str, int]:
    ids = json_object(files, name)
    if not all(type(index) is int for index in ids.values()):
        raise BadCheckpoint(f"{name} must map each token to an integer id")
    return ids
