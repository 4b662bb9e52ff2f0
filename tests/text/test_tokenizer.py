"""These need only pytest and tokenizers, so they also run beside transformers, which has tokenizers 0.2x."""

import json
import random

import numpy as np
import pytest

from npgpt.errors import NpgptError
from npgpt.text.infill import has_infill
from npgpt.text.tokenizer import MAX_TEXT_CHARACTERS, load_tokenizer
from tests.text.cases import BATCH, BATCH_CASES, DEFINITIONS, FOLDER_TEXTS, LEGACY_FILES, TEXTS, WORD_PIECES, folders
from tests.text.recorded import GOLDEN

FILES = {name: {"tokenizer.json": json.dumps(definition).encode()} for name, definition in DEFINITIONS.items()}
FILES["legacy"] = LEGACY_FILES


@pytest.mark.parametrize("name", FILES)
def test_ids_and_text_equal_transformers(name):
    tokenizer = load_tokenizer(FILES[name])
    assert [tokenizer.encode(text) for text in TEXTS] == GOLDEN[name]["ids"]
    assert [tokenizer.decode(ids) for ids in GOLDEN[name]["ids"]] == GOLDEN[name]["decoded"]


@pytest.mark.parametrize("name", FILES)
def test_a_stream_never_splits_a_character(name):
    tokenizer = load_tokenizer(FILES[name])
    for ids, text in zip(GOLDEN[name]["ids"], GOLDEN[name]["decoded"], strict=True):
        stream = tokenizer.stream()
        assert "".join(map(stream.push, ids)) == text
        assert stream.flush() == ""


@pytest.mark.parametrize("name", folders())
def test_side_files_and_sentencepiece_models_give_transformers_ids(name):
    tokenizer, expected = load_tokenizer(folders()[name]), GOLDEN[f"folder: {name}"]
    assert [tokenizer.encode(text) for text in FOLDER_TEXTS] == expected["ids"]
    assert [tokenizer.decode(ids) for ids in expected["ids"]] == expected["decoded"]


@pytest.mark.parametrize(("name", "longest"), BATCH_CASES)
def test_texts_and_pairs_get_transformers_ids_types_and_truncation(name, longest):
    tokenizer, expected = load_tokenizer(folders()[name]), GOLDEN[f"batch: {name}, {longest}"]
    ids, types, cuts = map(list, zip(*tokenizer.encode_batch(BATCH, longest), strict=True))
    assert (ids, types) == (expected["ids"], expected["types"])
    assert cuts == [len(whole.ids) - len(kept) for whole, kept in zip(tokenizer.encode_batch(BATCH), ids, strict=True)]


def test_a_huge_text_keeps_its_first_tokens_wherever_they_are():
    tokenizer = load_tokenizer(WORD_PIECES)
    dense, late = tokenizer.encode_batch(["cat " * 100_000, " " * 300_000 + "cat cat cat"], 4)
    assert dense.ids == late.ids == tokenizer.encode("cat cat")
    assert (dense.cut, late.cut) == (99_998, 1)
    with pytest.raises(NpgptError, match="leaves no room"):
        tokenizer.encode_batch([("a", "b")], 2)


def test_word_pieces_stream_as_words():
    tokenizer = load_tokenizer({"vocab.txt": WORD_PIECES["vocab.txt"].replace(b"\n", b"\r\n")})
    stream = tokenizer.stream(continues=True)
    assert list(map(stream.push, tokenizer.encode("cats, the", add_special_tokens=False))) == [" cat", "s", ",", " the"]


def test_a_vocab_txt_that_is_not_berts_is_named(caplog):
    assert load_tokenizer(WORD_PIECES | {"config.json": b'{"tokenizer_class": "PhobertTokenizer"}'}) is None
    assert "does not implement 'PhobertTokenizer'" in caplog.text
    with pytest.raises(NpgptError, match=r"vocab\.txt lacks its unk_token"):
        load_tokenizer({"vocab.txt": b"a\nb\n"})


def test_a_damaged_sentencepiece_model_is_named():
    whole, rng = folders()["bpe"]["tokenizer.model"], random.Random(0)
    for data in (b"", b"IQ== 0\nIg== 1\n", *(whole[: rng.randrange(len(whole))] for _ in range(30))):
        with pytest.raises(NpgptError, match=r"tokenizer\.model is damaged, or is not SentencePiece's"):
            load_tokenizer({"tokenizer.model": data})


def test_broken_characters_decode_as_the_library_decodes_them():
    tokenizer, rng = load_tokenizer(LEGACY_FILES), random.Random(0)
    for _ in range(500):
        ids = rng.choices(range(tokenizer.vocab_size + 5), k=rng.randrange(12))
        assert tokenizer.decode(ids) == tokenizer._inner.decode(ids, skip_special_tokens=False)


def test_a_continuation_keeps_its_leading_space():
    tokenizer = load_tokenizer(FILES["llama"])
    cat = tokenizer.token_id("▁cat")
    assert (tokenizer.stream().push(cat), tokenizer.stream(continues=True).push(cat)) == ("cat", " cat")
    assert tokenizer.encode("cat") == [1, cat]
    assert tokenizer.encode("cat", add_special_tokens=False) == [cat]


def test_a_files_truncation_and_padding_are_ignored():
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    definition = DEFINITIONS["llama"] | {"truncation": truncation, "padding": padding}
    assert (
        load_tokenizer({"tokenizer.json": json.dumps(definition).encode()}).encode(TEXTS[1])
        == GOLDEN["llama"]["ids"][1]
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["llama", "legacy"])
def test_files_as_windows_saves_them(name, encoding):
    files = {
        file: (data.decode() + "\n\n").replace("\n", "\r\n").encode(encoding) for file, data in FILES[name].items()
    }
    assert load_tokenizer(files).encode(TEXTS[4]) == GOLDEN[name]["ids"][4]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": b"{"}, "tokenizer.json is not a usable"),
        ({"tokenizer.json": b"[]"}, "tokenizer.json is not a usable"),
        ({"merges.txt": b"a b c"}, "merges.txt, line 1"),
        ({"merges.txt": b"no such"}, "vocab.json with merges.txt"),
        ({"vocab.json": b'{"a": "b"}'}, "integer id"),
        ({"added_tokens.json": b"[1]"}, "added_tokens.json must hold a JSON object"),
        ({"tokenizer_config.json": b'{"added_tokens_decoder": {"x": 1}}'}, "added_tokens_decoder"),
    ],
)
def test_bad_files_are_named(files, message):
    with pytest.raises(NpgptError, match=message):
        load_tokenizer(LEGACY_FILES | files)


def test_bad_text_and_ids_are_refused():
    tokenizer = load_tokenizer(LEGACY_FILES)
    for text, message in [("a\ud800", "U\\+D800"), (b"a", "not bytes"), ("a" * (MAX_TEXT_CHARACTERS + 1), "limit")]:
        with pytest.raises(NpgptError, match=message):
            tokenizer.encode(text)
    for ids in ([-1], [2**70], [1.5], "ab", 3.0, [[1]]):
        with pytest.raises(NpgptError, match="token id"):
            tokenizer.decode(ids)
    assert tokenizer.decode(np.array([*tokenizer.encode("the"), 50_000])) == "the"
    assert tokenizer.decode(np.int64(70)) == tokenizer.decode(70) == tokenizer.decode([70]) != ""


@pytest.mark.parametrize("escaped", [False, True])
def test_infill_markers_are_found_with_no_tokenizer(escaped):
    markers = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]
    files = [{"tokenizer.json": json.dumps(markers[:count], ensure_ascii=escaped).encode()} for count in (2, 3)]
    assert list(map(has_infill, files)) == [False, True]


def test_no_tokenizer():
    assert load_tokenizer({"config.json": b"{}"}) is None


def test_a_huge_token_id_is_refused_before_tables_are_sized_by_it():
    definition = json.loads(folders()["llama"]["tokenizer.json"])
    definition["model"]["vocab"]["<0x25>"] = 10_000_000
    with pytest.raises(NpgptError, match="a token id above 9,999,999"):
        load_tokenizer({"tokenizer.json": json.dumps(definition).encode()})


def test_a_special_token_that_is_half_a_character_is_refused():
    with pytest.raises(NpgptError, match=r"special token .* is not valid Unicode"):
        load_tokenizer(folders()["llama"] | {"tokenizer_config.json": rb'{"eos_token": "\ud800"}'})
