import shutil
from unittest import mock

import gguf
import numpy as np
import pytest

import npgpt
from npgpt import NpgptError
from npgpt.backends.stages import list_stage
from npgpt.binding.spec import open_spec
from npgpt.bulk.state import describe_job
from npgpt.checkpoints.readers.gguf import blocks, header
from npgpt.loading.options import LoadOptions
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from npgpt.text.tokenizer import load_tokenizer
from tests.checkpoints.writers import save, save_gguf, tiny
from tests.support.gguf_writer import add_settings, architecture_of, dequantised, shift, vocabulary_settings, write_gguf
from tests.support.tiny import TINY, assert_close, assert_golden, golden

LAYOUTS = (
    *("gpt2", "gpt_bigcode", "gpt_bigcode_multi_head", "gptj", "gpt_neox"),
    *("falcon_40b", "falcon_7b", "falcon_one_norm", "llama"),
    *("llama3", "llama_linear", "llama_biased", "qwen2", "qwen3", "phi", "phi3", "phi3_long", "bloom"),
    *("qwen3_moe", "gpt_oss_mxfp4"),
)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_family_gives_transformers_logits(tmp_path, name):
    assert_golden(save_gguf(tmp_path, name), name)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", {}),
        ("starcoder2", {}),
        ("qwen2_yarn", {}),
        ("smollm3", {"smollm3.attention.rope_pattern": [True, False], "smollm3.rope.freq_base": 2e6}),
    ],
)
def test_logits_are_right_within_a_window_that_gguf_does_not_record(tmp_path, name, settings):
    expected, window = golden(name), tiny(name)[0]["sliding_window"]
    rows = [row for row in expected.rows if row < window]
    with npgpt.load(save_gguf(tmp_path, name, settings=settings), backend="numpy") as model:
        assert_close(model.logits(expected.ids)[rows], expected.logits[: len(rows)])


def test_yarns_optional_settings(tmp_path):
    gain = (1 + 0.2 * np.log(4)) / (1 + 0.05 * np.log(4))  # from its mscale and mscale_all_dim
    path = save_gguf(tmp_path, "qwen3_yarn", settings={"qwen3.rope.scaling.yarn_attn_factor": float(gain)})
    assert_golden(path, "qwen3_yarn")


@pytest.mark.parametrize("factor", [0.878, 1.0])
def test_vllms_factor_does_not_replace_yarns_gain(tmp_path, factor, caplog):
    path = save_gguf(tmp_path, "gpt_oss_mxfp4", settings={"gpt-oss.rope.scaling.yarn_attn_factor": factor})
    assert_golden(path, "gpt_oss_mxfp4")
    assert "yarn_attn_factor" in caplog.text


@pytest.mark.parametrize("name", ["llama", "llama_linear", "llama3", "qwen3_yarn", "gemma3_text"])
def test_attn_factor_multiplies_queries_and_keys_under_any_scaling(tmp_path, name):
    config, tensors = tiny(name)
    key = f"{architecture_of(config)}.rope.scaling.attn_factor"
    path = write_gguf(tmp_path / "factor.gguf", config, tensors, settings={key: 1.5})
    last = "_norm" if any("q_norm" in each for each in tensors) else "_proj"
    for each in [each for each in tensors if f"q{last}" in each or f"k{last}" in each]:
        tensors[each] = (np.float32(tensors[each]) + shift(config, each)) * 1.5 - shift(config, each)
    scaled = write_gguf(tmp_path / "scaled.gguf", config, tensors)
    with npgpt.load(path, backend="numpy") as ours, npgpt.load(scaled, backend="numpy") as theirs:
        assert_close(*(model.logits(golden(name).ids) for model in (ours, theirs)))


@pytest.mark.parametrize(("recorded", "context"), [(48, 192), (60, 192), (192, 192), (256, 256)])
def test_yarn_stretches_the_original_context_once(tmp_path, recorded, context):
    config, tensors = tiny("qwen2_yarn")
    config |= {"max_position_embeddings": recorded}
    folder = save(tmp_path / "folder", config, tensors)
    assert_golden(folder, "qwen2_yarn")
    for path in folder, write_gguf(tmp_path / "yarn.gguf", config, tensors):
        with npgpt.load(path, backend="numpy") as model:
            assert model.info.context_length == context
            assert len(model.logits(list(range(context)))) == context


def test_gpt_oss_keeps_its_mxfp4_and_its_own_kind_of_yarn(tmp_path, backend):
    path = save_gguf(tmp_path, "gpt_oss_mxfp4", settings={"gpt-oss.rope.scaling.yarn_truncate": None})
    assert open_spec(path).listing().tensors["layers.1.mlp.experts.4.up_proj.weight"].dtype == "mxfp4"
    with npgpt.load(path, backend=backend) as ours, npgpt.load(TINY / "gpt_oss_mxfp4", backend=backend) as theirs:
        assert_close(*(model.logits(golden("gpt_oss_mxfp4").ids) for model in (ours, theirs)))


@pytest.mark.parametrize("name", ["gemma3_text", "gemma3_capped"])
def test_gemma3(tmp_path, name):
    """In GGUF the scale of its scores is that of the head size, so this model's own goes into its queries' norms."""
    config, tensors = tiny(name)
    ratio = (config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5
    tensors |= {key: (1 + each) * ratio - 1 for key, each in tensors.items() if "q_norm" in key}
    assert_golden(write_gguf(tmp_path / "gemma.gguf", config | {"rope_theta": 1e6}, tensors), name)


def test_gemma3_27b_scales_scores_by_its_width(tmp_path):
    path = save_gguf(tmp_path, "gemma3_text", settings={"gemma3.block_count": 62})
    assert list_stage(open_spec(path).architecture).stored[0].scale == (32 / 4) ** -0.5


@pytest.mark.parametrize("name", ["phi", "llama"])
def test_q_k_and_v_may_be_one_tensor(tmp_path, name):
    reader = gguf.GGUFReader(save_gguf(tmp_path, name))
    settings = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    out = gguf.GGUFWriter(tmp_path / "fused.gguf", settings.pop("general.architecture"))
    add_settings(out, settings)
    tensors = {each.name: each.data for each in reader.tensors}
    for key in [key for key in tensors if "attn_q." in key]:
        parts = [tensors.pop(key.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[key.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    for key, tensor in tensors.items():
        out.add_tensor(key, tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    assert_golden(tmp_path / "fused.gguf", name)


@pytest.mark.parametrize("name", ["llama3", "phi3_long", "gemma3_text", "gpt_oss_mxfp4"])
def test_a_quantised_folder_keeps_the_files_architecture(tmp_path, name):
    spec = open_spec(save_gguf(tmp_path, name))
    quantise_to(spec, Recipe("int8", False, None), tmp_path / "int8", 1, False)
    stored, published = (list_stage(each.architecture) for each in (open_spec(tmp_path / "int8"), spec))
    assert (stored.weights, stored.attended) == (published.weights, published.attended)
    with npgpt.load(tmp_path / "int8", backend="numpy") as ours, npgpt.load(spec.name, backend="numpy") as exact:
        logits = [model.logits(golden(name).ids) for model in (ours, exact)]
    assert np.corrcoef(logits[0].ravel(), logits[1].ravel())[0, 1] > 0.99


@pytest.mark.parametrize(
    ("name", "digest"), [("gpt2", "02d4a2277504"), ("falcon_40b", "5bb91a5e56c4"), ("llama", "4e89193c6b43")]
)
def test_the_config_and_tokenizer_are_those_that_the_releases_bulk_jobs_recorded(tmp_path, name, digest):
    path = save_gguf(tmp_path, name, settings=vocabulary_settings(TINY / "llama", "smollm"))
    assert describe_job("", open_spec(path), LoadOptions(path), {})["model"]["files"].startswith(digest)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0"])
def test_quantised_values_are_kept(tmp_path, name, kind, backend, caplog):
    config, tensors = tiny(name)
    path = save_gguf(tmp_path, name, kind)
    assert {each.dtype for each in open_spec(path).listing().tensors.values() if len(each.shape) == 2} == {kind.lower()}
    floats = save(tmp_path / "floats", config, dequantised(path, config, {k: v.shape for k, v in tensors.items()}))
    with (
        npgpt.load(path, backend=backend, activations="float32") as ours,
        npgpt.load(floats, backend="numpy") as theirs,
    ):
        assert_close(ours.logits(golden(name).ids), theirs.logits(golden(name).ids))
    assert "widening" not in caplog.text


def test_other_types_are_widened_with_one_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.delitem(blocks._CODED, "Q4_1")  # the rare types need rows of 256
    source = open_spec(save_gguf(tmp_path, "llama", "Q4_1"))
    source.tensors()
    assert source.tensors()["embed_tokens.weight"].read().dtype == np.float16
    assert caplog.text.count("widening to float16 the Q4_1") == 1


def test_the_tokenizer_and_chat_template_come_from_the_file(tmp_path):
    path = save_gguf(tmp_path, "llama", settings=vocabulary_settings(TINY / "llama", "gpt-2"))
    text, messages = "The café's 12 cats<|im_end|>  sat.\n", [{"role": "user", "content": "Hello"}]
    with npgpt.load(path, backend="numpy") as ours, npgpt.load(TINY / "llama", backend="numpy") as theirs:
        assert ours.tokenizer.encode(text) == theirs.tokenizer.encode(text)
        assert ours.tokenizer.vocab_size == theirs.tokenizer.vocab_size
        replies = [model.chat(messages, max_tokens=8, temperature=0).text for model in (ours, theirs)]
    assert replies[0] == replies[1] != ""


def test_a_vocabulary_takes_a_few_reads_and_no_call_for_each_token(tmp_path):
    tokens = [f"é{number}" * 200 for number in range(5000)]
    data = (path := save_gguf(tmp_path, "llama", settings={"tokenizer.ggml.tokens": tokens})).read_bytes()
    read = mock.Mock(side_effect=lambda offset, count: data[offset : offset + count])
    with mock.patch.object(header._Cursor, "take", autospec=True, side_effect=header._Cursor.take) as take:
        assert header.read_header(path, len(data), read).settings["tokenizer.ggml.tokens"] == tokens
    assert 2 < read.call_count < 10
    assert take.call_count < len(tokens)


def test_every_kind_of_end_token_is_in_the_config(tmp_path):
    ends = {f"tokenizer.ggml.{role}_token_id": number for role, number in {"eos": 5, "eot": 5, "eom": 7}.items()}
    assert open_spec(save_gguf(tmp_path, "llama", settings=ends)).config["eos_token_id"] == [5, 7]


def test_sentence_piece_joins_the_best_piece_first(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    settings = {
        **{"model": "llama", "tokens": tokens, "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0},
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "scores": [0.0] * 259 + [float(score) for score in pieces.values()],
    }
    path = save_gguf(tmp_path, "llama", settings={f"tokenizer.ggml.{key}": each for key, each in settings.items()})
    tokenizer = load_tokenizer(open_spec(path).metadata_files)
    ids = tokenizer.encode("abc abé")
    assert [tokens[each] for each in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids[1:]) == "abc abé"


def words(folder, pre, text, special="<s>"):
    """How a file's tokenizer splits a text, with · between the words. Every piece of the text is a token."""
    spelt = text.replace(" ", "Ġ").replace("\n", "Ċ")
    pieces = sorted({spelt[start:stop] for stop in range(len(spelt) + 1) for start in range(stop - 1)})
    letters = [token for token in vocabulary_settings(TINY / "gpt2", pre)["tokenizer.ggml.tokens"] if len(token) == 1]
    merges = [f"{piece[:cut]} {piece[cut:]}" for piece in pieces for cut in range(1, len(piece))]
    settings = {"model": "gpt2", "pre": pre, "tokens": [special, *letters, *pieces], "merges": merges}
    path = save_gguf(folder, "llama", settings={f"tokenizer.ggml.{key}": each for key, each in settings.items()})
    tokenizer = load_tokenizer(open_spec(path).metadata_files)
    return "·".join(tokenizer.decode([each]) for each in tokenizer.encode(text))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "It·'·S· aB· 1234·;·\n·/"),
        ("smollm", "It·'·S· aB· ·1·2·3·4·;·\n·/"),
        ("falcon", "It·'·S· aB· ·123·4·;·\n·/"),
        ("llama-bpe", "It·'S· aB· ·123·4·;\n·/"),
        ("qwen2", "It·'S· aB· ·1·2·3·4·;\n·/"),
        ("gpt-4o", "It'S· a·B· ·123·4·;\n/"),
        ("tekken", "It·'S· a·B· ·1·2·3·4·;\n/"),
        ("falcon3", "It·'S· aB· ·123·4·;\n·/"),
        ("mellum", "It·'·S· aB· 1234·;·\n·/"),
        ("megrez", "It·'S· aB· ·1·2·3·4·;\n·/"),
        ("minerva-7b", "It·'·S· aB· ·1·2·3·4·;·\n·/"),
        ("minicpm5", "It·'S· aB· ·123·4·;\n·/"),
        ("seed-coder", "It·'S· aB· ·1·2·3·4·;·\n·/"),
        ("deepseek-coder", "It·'·S· aB· ·1·2·3·4·;·\n·/"),
        ("deepseek-llm", "It·'·S· aB· ·1234·;·\n·/"),
        ("bloom", "It'S· aB· 1234;·\n·/"),
    ],
)
def test_each_way_of_splitting(tmp_path, pre, expected):
    assert words(tmp_path, pre, "It'S aB 1234;\n/") == expected


def test_a_given_tokenizer_serves_for_a_way_of_splitting_that_npgpt_lacks(tmp_path):
    path = save_gguf(tmp_path, "llama", settings=vocabulary_settings(TINY / "llama", "viking"))
    with npgpt.load(path, tokenizer=TINY / "llama", backend="numpy") as model:
        assert model.tokenizer.decode(model.tokenizer.encode("The cat")) == "The cat"


def test_a_tokenizer_beside_a_damaged_vocabulary_serves_a_bulk_job_too(tmp_path):
    path = save_gguf(tmp_path, "llama", settings={"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": [1, 2]})
    with pytest.raises(NpgptError, match="tokens is not a full list"):
        npgpt.load(path, backend="numpy")
    shutil.copy(TINY / "llama/tokenizer.json", tmp_path)
    spec = open_spec(path)
    assert spec.metadata_files["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()
    assert describe_job("", spec, LoadOptions(path), {})["model"]["name"] == str(path)


def test_a_file_that_names_no_way_of_splitting(tmp_path, caplog):
    assert words(tmp_path, None, "1234", special="<|begin_of_text|>") == "123·4"  # Llama 3's
    assert not caplog.text
    assert words(tmp_path, None, "1234") == "1234"
    assert "has no tokenizer.ggml.pre" in caplog.text


@pytest.mark.parametrize(("name", "expected"), [("phi3", ["<|end|>", "▁a"]), ("llama", ["<|end|>", "▁", "\n", "a"])])
def test_phi3s_special_tokens_swallow_white_space(tmp_path, name, expected):
    tokens = ["<|end|>", "▁", "a", "▁a", "\n"]
    settings = {"model": "llama", "tokens": tokens, "token_type": [3, 1, 1, 1, 1]}
    path = save_gguf(tmp_path, name, settings={f"tokenizer.ggml.{key}": each for key, each in settings.items()})
    assert [tokens[each] for each in load_tokenizer(open_spec(path).metadata_files).encode("<|end|>\na")] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"llama.rope.scaling.type": "dynamic"}, "llama.rope.scaling.type"),
        ({"llama.rope.scaling.type": "longrope"}, "needs a tensor rope_factors_short"),
        ({"llama.rope.scaling.attn_factor": -2.0}, "llama.rope.scaling.attn_factor"),
        ({"llama.rope.dimension_count": 2}, "llama.rope.dimension_count"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.final_logit_softcapping": 30.0}, "llama.final_logit_softcapping"),
        ({"llama.block_count": 1}, "tensor 'blk.1.*does not use"),
        ({"llama.expert_count": 8}, "llama.expert_count"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count"),
        ({"llama.attention.head_count_kv": 4}, "attn_k.weight has the shape"),
        ({"split.count": 3}, "one of 3 parts"),
        (vocabulary_settings(TINY / "llama", "viking"), "tokenizer.ggml.pre to 'viking'"),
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


def save_split(folder, name="llama3", most_tensors=8):
    folder.mkdir(exist_ok=True)
    write_gguf(folder / "model.gguf", *tiny(name), most_tensors=most_tensors)
    return sorted(folder.iterdir())


def test_a_split_file_loads_from_its_folder_or_any_of_its_parts(tmp_path):
    parts = save_split(tmp_path)
    assert len(parts) == 3
    assert_golden(tmp_path, "llama3")
    assert_golden(parts[2], "llama3")
    assert {each.file for each in open_spec(parts[0]).listing().tensors.values()} == {part.name for part in parts}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts, _: parts[1].unlink(), "lacks 1: model-00002-of-00003.gguf"),
        (lambda parts, _: shutil.copy(parts[2], parts[1]), "00002-of-00003.gguf is misnamed.*split.no is 2, not 1"),
        (lambda parts, others: shutil.copy(others[2], parts[2]), "00003-of-00003.gguf is misnamed, or part of another"),
        (lambda parts, _: parts[2].write_bytes(parts[2].read_bytes()[:-99]), "00003-of-00003.gguf is truncated"),
    ],
)
def test_a_missing_or_mismatched_part_is_named(tmp_path, damage, message):
    parts = save_split(tmp_path / "ours")
    damage(parts, save_split(tmp_path / "other", "llama_linear"))
    with pytest.raises(NpgptError, match=message):
        npgpt.load(parts[0], backend="numpy")
