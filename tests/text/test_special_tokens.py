import json

import pytest

import npgpt
from npgpt.text.chat import load_chat_template
from npgpt.text.special_tokens import SpecialTokens
from npgpt.text.tokenizer import load_tokenizer
from tests.checkpoints.writers import save_gguf
from tests.support.tiny import TINY, edit_config
from tests.text.cases import DEFINITIONS

HELLO = [{"role": "user", "content": "the"}]
TEXT_END, TURN_START, TURN_END, HASH = 0, 1, 2, 5


def special(config, names=None, generation=None, tokenizer=True):
    files = {"config.json": config, "tokenizer_config.json": names or {}, "generation_config.json": generation or {}}
    files = {name: json.dumps(content).encode() for name, content in files.items()}
    if tokenizer:
        files["tokenizer.json"] = (TINY / "llama/tokenizer.json").read_bytes()
    return SpecialTokens(files, load_tokenizer(files), load_chat_template(files), 320)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_without_a_tokenizer_the_generation_config_comes_first():
    config = {"bos_token_id": 0, "eos_token_id": 5}
    assert (special(config, tokenizer=False).start, special(config, tokenizer=False).end) == (0, (5,))
    assert special(config, generation={"eos_token_id": [7, 8]}, tokenizer=False).end == (7, 8)
    assert special({"bos_token_id": -1}, tokenizer=False).start is None
    with pytest.raises(npgpt.BadCheckpoint, match="eos_token_id"):
        special({"eos_token_id": "2"})


@pytest.mark.parametrize("names", [{}, {"eos_token": "<|endoftext|>"}])
@pytest.mark.parametrize("stale", [HASH, 50256])
def test_a_stale_id_gives_way_to_the_tokenizers(stale, names, caplog):
    tokens = special({"bos_token_id": stale, "eos_token_id": stale}, names)
    assert (tokens.start, tokens.end) == (TEXT_END, (TEXT_END,))
    assert ("eos_token_id 5 is ordinary text" in caplog.text) == (stale == HASH)


def test_ids_that_were_chosen_on_purpose_stay():
    assert special({"eos_token_id": [HASH, TEXT_END]}, {"eos_token": "<|endoftext|>"}).end == (HASH, TEXT_END)
    assert special({"eos_token_id": TEXT_END}, {"eos_token": "<|im_end|>"}).end == (TEXT_END, TURN_END)
    assert special({"eos_token_id": TURN_END}).end == (TURN_END,)


@pytest.mark.parametrize(
    ("turn", "ends"),
    [
        ("{{ m.content }} <|im_end|>\n<|im_start|>", (TEXT_END, TURN_END)),
        ("{{ m.content }}{{ '<|im_end|>' if loop.last else '<|im_start|>' }}", (TEXT_END, TURN_END)),
        ("{{ m.content }}\n### <|im_end|>", (TEXT_END,)),
        ("{{ raise_exception('no') }}", (TEXT_END,)),
    ],
)
def test_the_template_shows_what_ends_a_turn(turn, ends):
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    assert special({"eos_token_id": TEXT_END}, {"chat_template": template}).chat_end == ends


def test_only_chat_stops_at_the_end_of_a_turn(tiny_copy):
    folder = edit_config(tiny_copy("llama"), eos_token_id=TEXT_END)
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    options = {"max_tokens": 2, "logit_bias": {TURN_END: 100}}
    with npgpt.load(folder, backend="numpy") as model:
        reply = model.chat(HELLO, **options)
        assert (reply.text, reply.finish_reason) == ("", "stop")
        assert model.generate("the", **options).text == "<|im_end|>" * 2


def test_a_prompt_is_not_ended_and_a_pattern_keeps_its_first_space(tiny_copy):
    folder, definition = tiny_copy("llama"), DEFINITIONS["llama"]
    template = definition["post_processor"]
    ending = {
        "single": [*template["single"], {"SpecialToken": {"id": "</s>", "type_id": 0}}],
        "special_tokens": template["special_tokens"] | {"</s>": {"id": "</s>", "ids": [2], "tokens": ["</s>"]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"post_processor": template | ending}))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>", "chat_template": "{{ messages[0].content }}"}')
    with npgpt.load(folder, backend="numpy") as model:
        cat = model.tokenizer.token_id("▁cat")
        assert model.tokenizer.encode("cat") == [1, cat, 2]
        assert (model.logits("cat") == model.logits([1, cat])).all()
        assert model.generate("", max_tokens=1).prompt_tokens == 1
        assert model.chat(HELLO, regex=" the cat").text == " the cat"


def test_a_tokenizer_with_no_letters_still_loads(tiny_copy):
    folder, model = tiny_copy("gpt_neox"), {"type": "WordLevel", "vocab": {"C4": 0, "D4": 1}, "unk_token": "?"}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    with npgpt.load(folder, backend="numpy") as notes:
        assert notes.generate("C4 D4", max_tokens=1).prompt_tokens == 2


def test_a_ggufs_template_shows_what_ends_a_turn(tmp_path):
    vocab = json.loads((TINY / "llama/tokenizer.json").read_text())["model"]["vocab"]
    tokens = [token.replace("im_end", "over") for token in sorted(vocab, key=vocab.get)]  # no name that is known
    own = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": [3] * 3 + [1] * (len(tokens) - 3)}
    settings = {f"tokenizer.ggml.{key}": value for key, value in (own | {"eos_token_id": TEXT_END}).items()}
    settings["tokenizer.chat_template"] = "{% for m in messages %}{{ m.content }}<|over|>{% endfor %}"
    with npgpt.load(save_gguf(tmp_path, "llama", settings=settings), backend="numpy") as model:
        assert model.chat(HELLO, max_tokens=2, logit_bias={TURN_END: 100}).tokens == [TURN_END]
        assert model.generate("the", max_tokens=2, logit_bias={TURN_END: 100}).tokens == [TURN_END] * 2


def test_the_text_config_comes_last():
    nested = {"text_config": {"bos_token_id": 3, "eos_token_id": [4, 5]}}
    assert special(nested | {"eos_token_id": 6}, tokenizer=False).end == (6,)
    assert special(nested | {"eos_token_id": 6}, tokenizer=False).start == 3
    assert special(nested, generation={"eos_token_id": 7}, tokenizer=False).end == (7,)
    assert special({"text_config": None}, tokenizer=False).end == ()
    files = {"config.json": (TINY / "qwen3_5/config.json").read_bytes()}
    tokens = SpecialTokens(files, None, load_chat_template(files), 320)
    assert (tokens.start, tokens.end) == (0, (2,))
