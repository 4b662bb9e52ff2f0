"""Tools in a prompt, and calls from a whole model."""

import json
import shutil

import pydantic
import pytest
from click.testing import CliRunner

import npgpt
from npgpt import InvalidRequest
from npgpt.cli import main
from npgpt.text.chat import ChatTemplate
from npgpt.text.reply_parser import GRANITE, HERMES, LFM2, LFM3, LLAMA, PLAIN, QWEN_XML, RESPONSE, THINK
from npgpt.text.tools import Tools, check_tools
from tests.support.chats import CHATML, chat_llama, wanting
from tests.support.tiny import TINY, edit_config
from tests.text.tool_cases import SWITCH, WEATHER

ASK = {"role": "user", "content": "On!"}
CALL = {"id": "call_from_elsewhere", "type": "function", "function": {"name": "switch", "arguments": '{"on":true}'}}
HISTORY = [
    ASK,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Done"},
]
WRITTEN = '<tool_call>\n{"name": "switch", "arguments": {"on": true}}\n</tool_call>'
TOOLS = check_tools([SWITCH], None)

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS
LIKE_LLAMA = (
    "{% for t in tools or [] %}({{ t.function.description }}){% endfor %}{% for m in messages %}[{{ m.role }}]"
    '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    "#{{ c.id }}{% endfor %}{{ m.content }}{% if m.tool_call_id %}#{{ m.tool_call_id }}{% endif %}{% endfor %}"
)
THINKING = TURNS + "{% if think == 'always' %}<think>\n{% elif think == 'never' %}<think></think>\n{% endif %}"


def test_a_template_with_its_own_format_writes_the_tools_and_the_calls():
    prompt = ChatTemplate(LIKE_LLAMA).prompt(HISTORY, TOOLS)
    start, call_id, result_id = prompt.text.replace("[tool]Done", "").split("#")
    assert start == '(Turn it on or off.)[user]On![assistant]{"name": "switch", "parameters": {"on": true}}'
    assert (call_id, len(call_id), prompt.reply_format.calls) == (result_id, 9, LLAMA)
    with pytest.raises(InvalidRequest, match="one tool call in a message"):
        ChatTemplate(LIKE_LLAMA).prompt([ASK, HISTORY[1] | {"tool_calls": [CALL, CALL]}], TOOLS)


@pytest.mark.parametrize(
    ("source", "first"),
    [(TURNS, "[system]"), (NO_SYSTEM, "[user]"), (LIKE_LLAMA.replace("t.function.description", "1"), "[system]")],
    ids=["plain", "no system role", "no list of tools"],
)
def test_any_other_template_gets_a_plain_prompt(source, first):
    prompt = ChatTemplate(source).prompt([*HISTORY, HISTORY[2], ASK], TOOLS)
    result = "<tool_response>\nDone\n</tool_response>\n"
    assert prompt.text.startswith(first) and json.dumps(SWITCH["function"]) in prompt.text
    assert prompt.text.endswith(f"On![assistant]{WRITTEN}[user]{result}{result}On!")
    assert prompt.reply_format.calls == PLAIN


def test_a_template_that_asks_for_calls_but_cannot_write_them_keeps_its_own_prompt():
    asking = '{% if tools %}{{ tools[0].function.description }}<tool_call>\n{"name": ...}{% endif %}'
    prompt = ChatTemplate(asking + TURNS).prompt(HISTORY, TOOLS)
    assert prompt.text.startswith(f'Turn it on or off.<tool_call>\n{{"name": ...}}[user]On![assistant]{WRITTEN}')
    assert prompt.reply_format.calls == HERMES


@pytest.mark.parametrize(("between", "expected"), [("\n", QWEN_XML), ("\n\n", LFM3)])
def test_a_format_is_known_by_its_calls_and_what_is_between_them(between, expected):
    call = "<tool_call>\n<function={{ c.function.name }}>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    calls = "{% for m in messages %}{% for c in m.tool_calls %}" + call + between + "{% endfor %}{% endfor %}"
    reply_format = ChatTemplate("{{ tools }}" + calls).prompt([ASK], TOOLS).reply_format
    assert (reply_format.calls, reply_format.schemas) == (expected, TOOLS.schemas)


@pytest.mark.parametrize(
    ("hint", "expected", "written"),
    [
        ("List of tools: ", LFM2, "<|tool_call_start|>[switch(on=true)]<|tool_call_end|>"),
        ("Respond with <|tool_call|>.", GRANITE, '<|tool_call|>[{"name": "switch", "arguments": {"on": true}}]'),
    ],
)
def test_a_template_that_only_lists_tools_gets_earlier_calls_as_its_model_wrote_them(hint, expected, written):
    prompt = ChatTemplate(hint + "{{ tools | tojson }}" + TURNS).prompt(HISTORY, TOOLS)
    assert prompt.text.endswith(f"[user]On![assistant]{written}[tool]Done") and prompt.reply_format.calls == expected


@pytest.mark.parametrize("hint", ["", "List of tools: {{ tools | tojson }}"])
def test_calls_that_are_written_as_text_keep_the_rest_of_their_messages(hint):
    template = ChatTemplate(hint + "{% for m in messages %}[{{ m.name }}{{ m.reasoning_content }}]{% endfor %}")
    history = [ASK | {"name": "Ann"}, HISTORY[1] | {"reasoning": "Hm."}, HISTORY[2]]
    assert template.prompt(history, TOOLS).text.endswith("[Ann][Hm.][]")


def test_a_response_is_tagged_only_if_the_prompt_asks_for_that():
    template = ChatTemplate("{% if thinking %}<think></think>, and between <response></response>{% endif %}" + TURNS)
    formats = [template.prompt([ASK], Tools(), {"thinking": each}).reply_format.reasoning for each in (True, False)]
    assert formats == [RESPONSE, THINK]


def test_with_no_choice_of_tools_the_history_keeps_its_calls():
    prompt = ChatTemplate(TURNS).prompt(HISTORY, check_tools([SWITCH], "none"))
    assert prompt.text.startswith(f"[user]On![assistant]{WRITTEN}") and prompt.reply_format is None


@pytest.mark.parametrize("source", [TURNS, LIKE_LLAMA])
@pytest.mark.parametrize("text", ['{"on": tr', "[1]", '{"on": NaN}', r'{"on": "\ud83d"}', "[" * 5000])
def test_an_earlier_calls_broken_arguments_are_shown_as_text(source, text):
    call = CALL | {"function": {"name": "switch", "arguments": text}}
    prompt = ChatTemplate(source).prompt([ASK, HISTORY[1] | {"tool_calls": [call]}, HISTORY[2]], TOOLS)
    assert json.dumps({"invalid_arguments": text}) in prompt.text and "Done" in prompt.text


def test_template_options_decide_whether_a_reply_may_reason():
    formats = [ChatTemplate(THINKING).prompt([ASK], Tools(), {"think": v}).reply_format for v in ("always", "never", 0)]
    assert [each and each.first for each in formats] == ["reasoning", None, "start"]


def test_the_last_message_can_be_continued():
    template = ChatTemplate("{% for m in messages %}<{{ m.content | trim }}>{% endfor %}{{ add_generation_prompt }}")
    prompt = template.prompt([ASK, {"role": "assistant", "content": "It"}], Tools(), {"continue_final_message": True})
    assert (prompt.text, prompt.continues) == ("<On!><It", True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(TINY / "llama", tmp_path_factory.mktemp("tools") / "llama")
    edit_config(folder, max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(THINKING)
    with npgpt.load(folder, backend="numpy") as loaded:
        yield loaded


def test_a_call_is_the_same_whole_and_streamed_and_goes_back_into_the_history(model):
    options = {"tools": [WEATHER, SWITCH], "tool_choice": SWITCH, "seed": 1, "template_options": {"think": "never"}}
    out = model.chat([ASK], **options)
    (call,) = out.tool_calls
    assert (out.text, out.reasoning, out.finish_reason) == ("", None, "tool_calls")
    assert (call.name, list(call.arguments)) == ("switch", ["on"])
    assert model.tokenizer.decode(out.tokens).replace("false", "true") == WRITTEN
    assert [each for chunk in model.stream_chat([ASK], **options) for each in chunk.tool_calls] == [call]

    answer = {"role": "assistant", "content": out.text, "tool_calls": out.tool_calls}
    later = model.chat([ASK, answer, {"role": "tool", "tool_call_id": call.id, "content": "Done"}], **options)
    assert later.prompt_tokens > out.prompt_tokens + len(WRITTEN) // 2 and later.tool_calls[0].id != call.id


def test_a_call_that_is_cut_short_is_text(model):
    out = model.chat([ASK], tools=[SWITCH], tool_choice="required", max_tokens=20, template_options={"think": "never"})
    assert (out.text, out.tool_calls, out.finish_reason) == (model.tokenizer.decode(out.tokens), [], "length")


def test_reasoning_is_apart_from_the_text(model):
    options = {"max_tokens": 12, "seed": 0, "template_options": {"think": "always"}}
    out = model.chat([ASK], **options)
    assert (out.text, out.reasoning) == ("", model.tokenizer.decode(out.tokens).lstrip())
    assert "".join(chunk.reasoning for chunk in model.stream_chat([ASK], **options)) == out.reasoning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": SWITCH}, "tools must be a list"),
        ({"tools": [print]}, "only JSON's types"),
        ({"tools": [SWITCH["function"]]}, r"tools\[0\] must be a function"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "needs a name"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "string"}}}]}, "parameters of 'a'"),
        ({"tools": [SWITCH, SWITCH]}, "two tools are named 'switch'"),
        ({"tools": [SWITCH], "tool_choice": WEATHER}, "not among the tools"),
        ({"tools": [SWITCH], "tool_choice": "switch"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"template_options": [1]}, "must be a mapping"),
        ({"template_options": {"_check_deadline": 1}}, "can't set"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "a", "arguments": [1]}]}]}, "must be an object"),
        ({"tools": [{"function": {"name": "a", "strict": "yes"}}]}, "strict, in 'a', must be True or False"),
        ({"tools": [SWITCH], "tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}}, "not among the tools"),
        ({"tools": [SWITCH], "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": []}}, "no tool"),
        ({"tools": [SWITCH], "tool_choice": {"type": "allowed_tools", "mode": "any", "tools": []}}, "mode must be"),
        ({"tools": [SWITCH], "tool_choice": {"type": "allowed_tools"}}, "list of"),
    ],
)
def test_bad_tools_are_refused(model, options, message):
    with pytest.raises(InvalidRequest, match=message):
        model.chat(**{"messages": [ASK]} | options)


def test_tools_are_for_chat_only(model):
    with pytest.raises(InvalidRequest, match="tools goes with messages"):
        model.generate("a", tools=[SWITCH])


def test_a_bulk_row_has_its_calls(model, tmp_path):
    rows, results, tools = tmp_path / "rows.jsonl", tmp_path / "results.jsonl", tmp_path / "tools.json"
    options = {"seed": 1, "template_options": {"think": "never"}}
    rows.write_text(json.dumps({"messages": HISTORY, **options}))
    tools.write_text(json.dumps([SWITCH], indent=2), "utf-16")
    flags = [rows, "-o", results, "-m", model.info.name, "--backend=numpy", "--tools", tools, "--tool-choice=switch"]
    assert CliRunner().invoke(main, ["batch", *map(str, flags)]).exit_code == 0
    (call,) = model.chat(HISTORY, tools=[SWITCH], tool_choice=SWITCH, **options).tool_calls
    assert json.loads(results.read_text())["tool_calls"] == [
        {"id": call.id, "name": "switch", "arguments": call.arguments}
    ]


def test_a_schema_may_be_a_pydantic_class(model):
    class Switch(pydantic.BaseModel, extra="forbid"):
        on: bool

    assert model.generate("a", json_schema=Switch).text in ('{"on":true}', '{"on":false}')


def test_a_list_of_texts_is_pointed_to_generate_batch(model):
    for method in (model.generate, model.score):
        with pytest.raises(InvalidRequest, match="generate_batch"):
            method(["a", "b"])


def test_a_model_that_writes_xml_gives_arguments_of_the_schemas_types(tmp_path):
    sample = "<tool_call>\n<function=probe>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    reply = sample.replace("probe", "weather").replace("=a>", "=city>\n7\n</parameter>\n<parameter=days>")
    folder = chat_llama(tmp_path / "model", "{{ tools }}" + sample + CHATML, ["<tool_call>", "</tool_call>"], False)
    with npgpt.load(folder, backend="numpy") as model:
        out = model.chat(**wanting(model, reply, tools=[WEATHER]))
    assert (out.finish_reason, out.tool_calls[0].arguments) == ("tool_calls", {"city": "7", "days": 1})
