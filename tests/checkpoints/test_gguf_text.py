"""What a GGUF header says of text: its markers, end tokens, templates, sampling and pooling."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest

import npgpt
from npgpt import NpgptError
from npgpt.binding.spec import open_spec
from npgpt.checkpoints.readers.gguf.vocabulary import Vocabulary
from npgpt.text.tokenizer import load_tokenizer
from npgpt.text.tokenizer_files import TOOL_TEMPLATE
from tests.checkpoints.writers import save_gguf
from tests.support.chats import ASK, prompt_ids
from tests.support.gguf_writer import vocabulary_settings
from tests.support.tiny import TINY, assert_close
from tests.text.cases import folders

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
TEXT_END = 0


def save_with(folder, added=None, kind="gpt2", template=None, settings=None):
    """A tiny Llama whose tokens from 300 on are `added`, each with its type. Merges make `<b>`, `</s>` and `user`."""
    header, added = vocabulary_settings(TINY / "llama", "gpt-2"), added or {}
    merges = ["< b", "<b >", "< /", "</ s", "</s >", "u s", "e r", "us er"]
    words = ["<|endoftext|>", "▁", *map(chr, range(33, 127)), *(merge.replace(" ", "") for merge in merges)]
    tokens = [*words, *(f"w{n}" for n in range(len(words), 300)), *added]
    types = [CONTROL] + [NORMAL] * 299 + list(added.values())
    header |= {f"tokenizer.ggml.{role}_token_id": TEXT_END for role in ("bos", "eos")}
    own = {"model": kind, "tokens": tokens, "token_type": types, "merges": merges, "add_space_prefix": False}
    header |= {f"tokenizer.ggml.{key}": value for key, value in (own | {"add_bos_token": False}).items()}
    return save_gguf(folder, "llama", settings=header | {"tokenizer.chat_template": template} | (settings or {}))


def load(path, **options):
    return npgpt.load(path, backend="numpy", **options)


def stops_at(model, token):
    return model.generate([5], max_tokens=2, temperature=0, logit_bias={token: 100}).finish_reason == "stop"


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("mistyped", [NORMAL, UNUSED])
@pytest.mark.parametrize("end", ["<|im_end|>", "[/TURN]", "◁over▷", "END_OF_TURN"])
def test_mistyped_markers_are_whole_and_end_the_turn(tmp_path, kind, mistyped, end):
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}" + end + "{% endfor %}"
    with load(save_with(tmp_path, dict.fromkeys(("<|user|>", end), mistyped), kind, template)) as model:
        assert prompt_ids(model, [ASK]) == [300, *model.tokenizer.encode(ASK["content"]), 301]
        reply = model.chat([ASK], max_tokens=3, temperature=0, logit_bias={301: 100})
    assert (reply.finish_reason, reply.text) == ("stop", "")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_ordinary_tokens_stay_text_though_the_template_writes_them(tmp_path, kind):
    added = dict.fromkeys(("content", "```", "<unwritten>"), NORMAL)
    path = save_with(tmp_path, added, kind, "<b>user: ```{{ messages[0].content }}</s>")
    definition = json.loads(open_spec(path).metadata_files["tokenizer.json"])
    assert [each["content"] for each in definition["added_tokens"]] == ["<|endoftext|>"]


def test_a_mistyped_end_token_is_whole_though_merges_make_it(tmp_path):
    end = load_tokenizer(open_spec(save_with(tmp_path)).metadata_files).token_id("</s>")
    path = save_with(tmp_path, template="{{ eos_token }}", settings={"tokenizer.ggml.eos_token_id": end})
    assert load_tokenizer(open_spec(path).metadata_files).encode("</s>") == [end]


def test_the_template_for_tools_is_kept_and_has_markers_too(tmp_path):
    settings = {"tokenizer.chat_template.tool_use": "[TOOLS]{{ tools }}"}
    files = open_spec(save_with(tmp_path, {"[TOOLS]": NORMAL}, template="plain", settings=settings)).metadata_files
    assert files[TOOL_TEMPLATE] == b"[TOOLS]{{ tools }}"
    assert load_tokenizer(files).encode("[TOOLS]") == [300]


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (dict.fromkeys(("<|im_start|>", "<|im_end|>", "<|eom_id|>", "<|end|>"), CONTROL), [301, 302, 303]),
        (dict.fromkeys(("<|end|>", "<|return|>", "<|call|>"), CONTROL), [301, 302]),
        ({"<eos>": USER_DEFINED, "<EOT>": NORMAL, "<end_of_turn>": CONTROL}, [302]),
    ],
)
def test_control_tokens_with_known_names_end_a_generation(tmp_path, added, ends):
    with load(save_with(tmp_path, added)) as model:
        tried = [TEXT_END, model.tokenizer.token_id("</s>"), *range(300, 300 + len(added))]
        assert [token for token in tried if stops_at(model, token)] == [TEXT_END, *ends]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(("number", "pooling"), [(1, "mean"), (3, "last")])
def test_an_embedder_pools_its_own_way_over_the_end_token(tmp_path, kind, number, pooling):
    settings = {"tokenizer.ggml.add_eos_token": True, "llama.pooling_type": number}
    with load(save_with(tmp_path, kind=kind, settings=settings)) as model:
        ids = [model.tokenizer.token_id(letter) for letter in "cat"]
        expected = model.embed([[*ids, TEXT_END]], pooling=pooling)
        assert_close(model.embed(["cat"]), expected)
        assert_close(model.embed(["cat"], pooling=pooling), expected)
        assert np.array_equal(model.logits("cat"), model.logits(ids))


@pytest.mark.parametrize(("number", "message"), [(0, "no pooling config"), (4, "rank"), (9, "pooling_type 9")])
def test_other_poolings_are_refused_by_name(tmp_path, number, message):
    path = save_with(tmp_path, settings={"llama.pooling_type": number})
    with load(path) as model, pytest.raises(NpgptError, match=message):
        model.embed(["cat"])


def test_the_files_sampling_settings_are_the_models_defaults(tmp_path):
    own = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.5}
    ours = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.5}
    path = save_with(tmp_path, settings={f"general.sampling.{key}": value for key, value in own.items()})
    with load(path, model_defaults=True) as adopting, load(path) as plain:
        tokens = adopting.generate("cat", max_tokens=24, seed=1).tokens
        assert tokens == plain.generate("cat", max_tokens=24, seed=1, **ours).tokens
        assert tokens != plain.generate("cat", max_tokens=24, seed=1).tokens


def header_tokenizer(architecture, **settings):
    header = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    vocabulary = Vocabulary(header | {"general.architecture": architecture}, Path("model.gguf"))
    return load_tokenizer(vocabulary.files()), vocabulary.end_tokens()


@pytest.mark.parametrize(("capital", "expected"), [("▁A", [7, 1]), ("▁b", [4, 4, 5])])
def test_berts_pieces_are_lowercased_unless_it_has_capitals(capital, expected):
    tokens, types = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁a", "s", "[unused0]", capital], [CONTROL] * 4 + [NORMAL] * 4
    ids = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    tokenizer, _ = header_tokenizer("bert", model="bert", tokens=tokens, token_type=types, **ids)
    (pair,) = tokenizer.encode_batch([("A ás", "as")])
    assert (pair.ids, pair.types) == ([2, *expected, 3, 4, 5, 3], [0] * (len(expected) + 2) + [1] * 3)


def test_a_unigram_model_follows_its_scores_and_its_map_of_characters():
    charsmap = json.loads(load_tokenizer(folders()["unigram"]).definition)["normalizer"]["normalizers"][0]
    tokenizer, _ = header_tokenizer(
        "bert",
        model="t5",
        tokens=["<s>", "<pad>", "</s>", "<unk>", "▁", "f", "i", "▁fi", "▁f", "▁i"],
        token_type=[CONTROL] * 3 + [2] + [NORMAL] * 6,
        scores=[0.0] * 4 + [-1.0, -1.0, -1.0, -1.0, -9.0, -1.0],
        precompiled_charsmap=list(base64.b64decode(charsmap["precompiled_charsmap"])),
        **{"add_space_prefix": True, "remove_extra_whitespaces": True, "unknown_token_id": 3},
        **{"bos_token_id": 0, "eos_token_id": 2},
    )
    assert tokenizer.encode_batch([(" ﬁ \t f", "i?")])[0].ids == [0, 7, 4, 5, 2, 2, 9, 3, 2]


def test_gemma_4_merges_whole_texts_and_stops_for_a_tools_result():
    tokens = ["<bos>", "<turn|>", "<|tool_response>", "a", "▁", "a▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    settings = {"token_type": [CONTROL, CONTROL, USER_DEFINED, *[NORMAL] * 3, *[6] * 256], "merges": ["a ▁"]}
    tokenizer, ends = header_tokenizer("gemma4", model="gemma4", tokens=tokens, bos_token_id=0, **settings)
    assert (tokenizer.encode("a a!"), tokenizer.decode([4, 5, 39]), ends) == ([0, 5, 3, 39], " a !", [1, 2])
