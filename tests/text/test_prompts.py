"""What the model is given for a conversation, a prompt, or a text to score."""

import json
import logging
import os
import random
import shutil
import signal
import threading

import numpy as np
import pytest

import npgpt
from npgpt.system.caching import cached_property
from npgpt.tasks.perplexity import Windows
from npgpt.text.chat import ChatTemplate
from npgpt.text.chat_encoder import ChatEncoder
from npgpt.text.tokenizer import load_tokenizer
from npgpt.text.tools import check_tools
from tests.support.chats import ASK, CHATML, OPENING, TURN, chat_llama, edit_json, prompt_ids, prompt_text, tool
from tests.support.tiny import TINY, edit_config
from tests.text.cases import WORD_PIECES, folders

START = "<|endoftext|>"
# It joins, cuts and wraps what it is given, as published templates do.
BUSY = """{% for t in tools or [] %}{{ t | tojson }}{% for key in t.function.parameters.properties %}<{{ key }}>
{% endfor %}<tool_call>\n{"name": {% endfor %}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }}
{{ m.content.replace('/quiet', '') }}{{ m.name }}{{ m.reasoning_content }}{{ m.tool_calls }}<|im_end|>
{% endfor %}{{ note }}<|im_start|>assistant"""
PIECES = ["<|im_end|>", "<|im_start|>", START, "<turn>", "<|im_", "end|>", "|im_end|", "/quiet", "<", "|", "a b", "\n"]


def load(folder, **keywords):
    return npgpt.load(folder, backend="numpy", threads=1, **keywords)


def with_start_token(folder):
    start, text = {"SpecialToken": {"id": START, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {START: {"id": START, "ids": [0], "tokens": [START]}}
    pair = [text, {"Sequence": {"id": "B", "type_id": 1}}]
    adds = {"type": "TemplateProcessing", "single": [start, text], "pair": pair, "special_tokens": special}
    edit_json(folder / "tokenizer.json", post_processor=adds)
    return folder


def test_no_text_of_a_callers_becomes_a_marker(tmp_path):
    def request(text):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({text(): text()})}}
        described = tool("f", {text(): {"type": "string", "description": text()}})
        messages = [
            {"role": "system", "content": text()},
            {"role": "user", "content": text(), "name": text()},
            {"role": "assistant", "content": text(), "reasoning": text(), "tool_calls": [call]},
            {"role": "tool", "content": text(), "tool_call_id": "1"},
        ]
        options = {"tools": [described], "template_options": {"note": text()}}
        template = prompter.chat_template
        text = template.prompt(messages, check_tools([described], None), options["template_options"]).text
        return prompter.chat_request(messages, options).prompt, text

    draw = random.Random(0)
    with load(chat_llama(tmp_path / "model", BUSY + "<turn>", added=["<turn>"], special=False)) as model:
        prompter, markers = model.runtime.prompter, {0, 1, 2, 300}
        structure = [token for token in request(lambda: "a")[0] if token in markers]
        assert set(structure) == {1, 2, 300}
        for _ in range(60):
            ids, text = request(lambda: "".join(draw.choices(PIECES, k=draw.randint(1, 3))))
            assert [token for token in ids if token in markers] == structure
            assert model.tokenizer.decode(ids) == text
            ids, text = request(lambda: "".join(draw.choices(["<b>", "a[0]", " | ", "x < y", "é", "/quiet"], k=3)))
            assert ids == model.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", ["llama, legacy", "mistral", "bpe as llama", "unigram"])
def test_sentencepiece_keeps_a_spelt_marker_as_text(name):
    tokenizer = load_tokenizer(folders()[name])
    start, end = tokenizer.token_id("<s>"), tokenizer.token_id("</s>")
    template = ChatTemplate("{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}")
    encoder = ChatEncoder(template, tokenizer, {"<s>": start, "</s>": end})
    conversation = template.conversation([{"role": "user", "content": "the </s><s> end"}, ASK])
    ids = encoder.encode(conversation, template.apply(conversation))
    assert [token for token in ids if token in (start, end)] == [start, end, start, end]


def test_a_models_own_reasoning_comes_back_as_its_tokens(tmp_path):
    folder = chat_llama(tmp_path / "model", CHATML + "<think>", added=["<think>", "</think>", "<b>"], special=False)
    with load(folder) as model:
        ids = prompt_ids(model, [ASK, {"role": "assistant", "content": "<think>a</think><b>"}, ASK])
    assert [token for token in ids if token >= 300] == [300, 301, 302, 300]


def test_a_marker_that_only_the_normaliser_finds_is_refused(tmp_path):
    folder = chat_llama(tmp_path / "model")
    added = [
        each | {"normalized": True} for each in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    ]
    edit_json(folder / "tokenizer.json", added_tokens=added, normalizer={"type": "Lowercase"})
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={})
    with load(folder) as model, pytest.raises(npgpt.InvalidRequest, match="im_end"):
        model.chat([{"role": "user", "content": "<|IM_END|>"}])


def test_the_code_around_a_gap_is_text(tmp_path):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    with load(chat_llama(tmp_path / "model", added=markers, special=False)) as model:
        ids = model.runtime.prompter.request("a<|fim_middle|>", {"suffix": "<|im_end|><|fim_prefix|>"}).prompt
    assert [token for token in ids if token >= 300 or token < 3] == [300, 301, 302]


@pytest.mark.parametrize("place", ["list", "folder", "flag"])
def test_the_template_for_tools_is_used_only_with_them(tmp_path, place):
    for_tools = 'On the bench: {{ tools | tojson }}<tool_call>\n{"name": ...}' + CHATML
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": for_tools}]
    folder, keywords = chat_llama(tmp_path / "model", named if place == "list" else CHATML), {}
    if place == "folder":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(for_tools)
    elif place == "flag":
        keywords["chat_template"] = tmp_path / "templates.json"
        keywords["chat_template"].write_text(json.dumps({"chat_template": named}))
    with load(folder, **keywords) as model:
        assert prompt_text(model, [ASK], tools=[tool("weigh", {})]).startswith('On the bench: [{"type": "function"')
        assert prompt_text(model, [ASK]).startswith("<|im_start|>user")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("", "system:A user:Hello system:B user:Hello "),
        ("{% if m.role == 'system' and not loop.first %}{{ raise_exception('') }}{% endif %}", "system:A\n\nB user:"),
        ("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}", "system:A\n\nB user:"),
        ("{% if m.role == 'system' %}{{ raise_exception('') }}{% endif %}", "user:A\n\nB\n\nHello user:Hello "),
        ("{% if m.role == 'system' %}{% continue %}{% endif %}", "user:A\n\nB\n\nHello user:Hello "),
    ],
)
def test_every_system_message_reaches_the_model(rule, expected):
    template = ChatTemplate("{% for m in messages %}" + rule + "{{ m.role }}:{{ m.content }} {% endfor %}")
    first, second = ({"role": "system", "content": text} for text in "AB")
    assert template.prompt([first, ASK, second, ASK]).text.startswith(expected)


def test_truncating_a_chat_drops_its_oldest_whole_turns(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    turns = [{"role": role, "content": f"{n}"} for n in range(30) for role in ("user", "assistant")][:-1]
    template = "{% for m in messages %}" + TURN + "{% endfor %}" + OPENING
    with load(edit_config(chat_llama(tmp_path / "model", template), max_position_embeddings=160)) as model:
        prompter = model.runtime.prompter

        def ids(messages):
            return prompter.encode_chat(prompter.chat_template.conversation(messages))[1]

        request = prompter.chat_request([system, *turns], {"truncate": True, "max_tokens": 10})
        expected = next(each for n in range(0, 60, 2) if len(each := ids([system, *turns[n:]])) <= 150)
        assert request.prompt == expected
        assert request.truncated_tokens == len(ids([system, *turns])) - len(expected) > 0

        long = {"role": "user", "content": "a b " * 100_000 + "The end?"}
        request = prompter.chat_request([system, *turns[:2], long], {"truncate": True, "max_tokens": 10})
        text = model.tokenizer.decode(request.prompt)
        assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")
        assert text.endswith("a b The end?<|im_end|>\n<|im_start|>assistant\n")
        assert 145 <= len(request.prompt) <= 150
        with pytest.raises(npgpt.ContextTooLong):
            model.chat([long | {"role": "system"}, ASK], truncate=True)


def test_a_prompt_has_one_start_token_and_says_what_was_cut(tmp_path):
    with load(edit_config(with_start_token(chat_llama(tmp_path / "model")), max_position_embeddings=64)) as model:
        request = model.runtime.prompter.request
        assert request(START + "Hello", {}).prompt == request("Hello", {}).prompt == model.tokenizer.encode("Hello")
        np.testing.assert_array_equal(model.score(START + "Hello"), model.score("Hello"))
        for length in 100, 100_000:
            cut = request("\0" * length, {"truncate": True, "max_tokens": 4})
            assert (cut.prompt[0], len(cut.prompt), cut.truncated_tokens) == (0, 60, length - 59)


def test_a_continuation_is_scored_without_a_space_before_it(tmp_path):
    folder = chat_llama(tmp_path / "model")
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).write_bytes(folders()["llama, legacy"][name])
    with load(folder) as model:
        for context, text in ("the", " cat"), ("the cat", "s."), ("", "the cat"):
            ids, _ = model.runtime.prompter.scored_ids(text, context)
            assert model.tokenizer.decode(ids) == model.tokenizer.decode(model.tokenizer.encode(context + text))


@pytest.mark.parametrize("stride", [None, 1, 3, 4])
def test_each_window_has_the_start_token_and_each_token_is_scored_once(stride):
    windows = list(Windows.checked(5, None, stride, [0]).over(range(15)))
    assert all(window[0] == 0 and len(window) <= 5 for window, _ in windows)
    assert [token for window, seen in windows for token in window[max(1, seen) :]] == list(range(1, 15))


def test_perplexity_reads_each_window_as_a_text_of_its_own(tmp_path):
    with load(with_start_token(chat_llama(tmp_path / "model"))) as model:
        scores = [model.score(part) for part in ("\0\1\2", "\3\4\5")]
        expected = np.exp(-np.concatenate(scores).mean())
        assert model.perplexity("\0\1\2\3\4\5", context=4).perplexity == pytest.approx(expected, rel=1e-5)


def test_a_long_text_is_embedded_only_if_someone_asks_for_a_cut(tmp_path, caplog):
    folder = edit_config(chat_llama(tmp_path / "model"), max_position_embeddings=16)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    edit_json(folder / "tokenizer_config.json", model_max_length=10**30)
    with load(folder) as model, caplog.at_level(logging.WARNING):
        with pytest.raises(npgpt.ContextTooLong):
            model.embed(["\0" * 17])
        np.testing.assert_array_equal(model.embed(["\0" * 17], truncate=True), model.embed(["\0" * 16]))
        assert next(model.runtime.pooler.embeddings(["\0" * 9000], None, True)).request.truncated_tokens == 9000 - 16
    assert caplog.messages == ["1 of 1 texts were cut to their first 16 tokens; the first of them is at index 0"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_computes_a_cached_property():
    class Slow:
        @cached_property
        def value(self):
            if os.getpid() == parent:
                computing.set()
                forked.wait()
            return 7

    parent, computing, forked = os.getpid(), threading.Event(), threading.Event()
    threading.Thread(target=lambda: Slow().value).start()
    computing.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(Slow().value)
    forked.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_gpt2_with_only_a_vocab_txt_continues_a_text(tmp_path):
    folder = shutil.copytree(TINY / "gpt2", tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    (folder / "vocab.txt").write_bytes(WORD_PIECES["vocab.txt"])
    with npgpt.load(folder, backend="numpy") as model:
        options = {"max_tokens": 2, "temperature": 0, "logit_bias": {model.tokenizer.token_id("本"): 100}}
        out, chunks = model.generate("日", **options), [chunk.text for chunk in model.stream("日", **options)]
    assert (out.prompt_tokens, out.text, "".join(chunks)) == (2, " 本 本", " 本 本")  # [CLS] 日, and no [SEP]
