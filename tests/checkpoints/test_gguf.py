import gguf
import numpy as np
import pytest

import npgpt
from npgpt import NpgptError
from npgpt.checkpoints.locating import locate
from npgpt.text.tokenizer import load_tokenizer
from tests.checkpoints.writers import save, save_gguf, tiny
from tests.support.gguf_writer import dequantised, vocabulary_settings
from tests.support.tiny import TINY, assert_close, assert_golden, golden

LAYOUTS = (
    *("gpt2", "gpt_bigcode", "gpt_bigcode_multi_head", "gptj", "gpt_neox"),
    *("falcon_40b", "falcon_7b", "falcon_one_norm", "llama"),
)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_family_gives_transformers_logits(tmp_path, name):
    assert_golden(save_gguf(tmp_path, name), name)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize(("kind", "dtype"), [("Q4_0", "q4"), ("Q5_0", "q8"), ("Q8_0", "q8")])
def test_quantised_values_are_kept(tmp_path, name, kind, dtype, backend, caplog):
    config, tensors = tiny(name)
    path = save_gguf(tmp_path, name, kind)
    assert {each.dtype for each in locate(path).listing().tensors.values() if len(each.shape) == 2} == {dtype}
    floats = save(tmp_path / "floats", config, dequantised(path, config, {k: v.shape for k, v in tensors.items()}))
    with npgpt.load(path, backend=backend) as ours, npgpt.load(floats, backend="numpy") as theirs:
        assert_close(ours.logits(golden(name).ids), theirs.logits(golden(name).ids))
    assert "widening" not in caplog.text


def test_other_types_are_widened_with_one_warning(tmp_path, caplog):
    path = save_gguf(tmp_path, "llama", "Q4_1")
    source = locate(path)
    source.tensors()
    stored = next(each for each in gguf.GGUFReader(path).tensors if each.name == "token_embd.weight")
    expected = gguf.quants.dequantize(stored.data, stored.tensor_type).astype(np.float16)
    np.testing.assert_array_equal(source.tensors()["model.embed_tokens.weight"].read(), expected, strict=True)
    assert caplog.text.count("widening to float16 the Q4_1") == 1


def test_the_tokenizer_and_chat_template_come_from_the_file(tmp_path):
    path = save_gguf(tmp_path, "llama", settings=vocabulary_settings(TINY / "llama", "gpt-2"))
    text, messages = "The café's 12 cats<|im_end|>  sat.\n", [{"role": "user", "content": "Hello"}]
    with npgpt.load(path, backend="numpy") as ours, npgpt.load(TINY / "llama", backend="numpy") as theirs:
        assert ours.tokenizer.encode(text) == theirs.tokenizer.encode(text)
        assert ours.tokenizer.vocab_size == theirs.tokenizer.vocab_size
        replies = [model.chat(messages, max_tokens=8, temperature=0).text for model in (ours, theirs)]
    assert replies[0] == replies[1] != ""


def test_sentence_piece_joins_the_best_piece_first(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    settings = {
        **{"model": "llama", "tokens": tokens, "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0},
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "scores": [0.0] * 259 + [float(score) for score in pieces.values()],
    }
    path = save_gguf(tmp_path, "llama", settings={f"tokenizer.ggml.{key}": each for key, each in settings.items()})
    tokenizer = load_tokenizer(locate(path).small_files)
    ids = tokenizer.encode("abc abé")
    assert [tokens[each] for each in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids[1:]) == "abc abé"


@pytest.mark.parametrize("pre", ["default", "olmo", "smollm", "falcon", "llama-bpe"])
def test_each_way_of_splitting_gives_the_text_back(tmp_path, pre):
    settings = vocabulary_settings(TINY / "gpt2", pre) | {"tokenizer.ggml.add_bos_token": False}
    tokenizer = load_tokenizer(locate(save_gguf(tmp_path, "gpt2", settings=settings)).small_files)
    text = "It's 12345 o'clock!?\n\n  日本"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"llama.rope.scaling.type": "yarn"}, "llama.rope.scaling.type"),
        ({"llama.expert_count": 8}, "llama.expert_count"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count"),
        ({"llama.attention.head_count_kv": 4}, "attn_k.weight has the shape"),
        ({"split.count": 3}, "split"),
        (vocabulary_settings(TINY / "llama", "tekken"), "tokenizer.ggml.pre to 'tekken'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(NpgptError, match=message):
        npgpt.load(save_gguf(tmp_path, "llama", settings=settings), backend="numpy")


@pytest.mark.parametrize("kept", [30, 900, -100])
def test_a_truncated_file_is_named(tmp_path, kept):
    path = save_gguf(tmp_path, "gpt2")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(NpgptError, match=r"gpt2\.F32\.gguf is truncated"):
        npgpt.load(tmp_path, backend="numpy")
