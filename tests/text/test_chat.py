import json
import tracemalloc

import pytest

from npgpt.errors import NpgptError
from npgpt.text import sandbox
from npgpt.text.chat import MAX_MESSAGES, ChatTemplate, load_chat_template
from tests.text.cases import MESSAGES, TEMPLATES
from tests.text.recorded import GOLDEN


def config(template):
    entries = {"chat_template": template, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    return {"tokenizer_config.json": json.dumps(entries).encode()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_text_equals_transformers(name):
    assert load_chat_template(config(TEMPLATES[name])).render(MESSAGES) == GOLDEN["chats"][name]


def test_where_a_template_is_found():
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert load_chat_template(config(named)).render(MESSAGES) == "plain"
    assert load_chat_template(config("old") | {"chat_template.jinja": b"new"}).render(MESSAGES) == "new"
    with pytest.raises(NpgptError, match="no chat template"):
        load_chat_template({}).render(MESSAGES)


def test_the_longest_conversation_is_within_the_limits():
    template = ChatTemplate("{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim }}{% endfor %}")
    assert template.render([{"role": "user", "content": "x" * 94}] * MAX_MESSAGES).count("<user>") == MAX_MESSAGES


@pytest.mark.parametrize(
    "messages", ["hi", [], [{"role": "user"}], [{"role": "user", "content": 1}], [{"role": "u", "content": "\udc00"}]]
)
def test_bad_messages(messages):
    with pytest.raises(NpgptError, match="messages"):
        ChatTemplate("x").render(messages)


DOUBLING = "{%% set ns = namespace(x='ab') %%}{%% for i in range(40) %%}%s{%% endfor %%}{{ ns.x }}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "refuses these messages: no system role"),
        ("{% if %}", "not valid"),
        ("{{ " + "(" * 5000 + " }}", "not valid"),
        ("{% include 'config.json' %}", "failed"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ 'a'.zfill(10 ** 9) }}", "SecurityError"),
        ("{{ 'a' | center(10 ** 9) }}", "not valid"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) or '' }}{% endmacro %}{{ f(60) }}", "seconds"),
        ("{% for a in range(99999) %}" + "x" * 1000 + "{% endfor %}", "characters"),
        ("{{ 'a' * 10 ** 9 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ '%999999999d' % 1 }}", "wider"),
        ("{{ '{:>999999999}'.format(1) }}", "wider"),
        ("{{ '{:{}}'.format(1, 10 ** 9) }}", "wider"),
        ("{{ 'a\nb' | indent(10 ** 9) }}", "characters"),
        ("{{ messages | tojson(indent=10 ** 9) }}", "characters"),
        ("{{ ('a' * 50000).replace('a', 'b' * 50000) }}", "characters"),
        ("{{ ('a' * 50000) | replace(new='b' * 50000, old='') }}", "characters"),
        ("{{ ('a' * 50000).join('b' * 50000) }}", "characters|seconds"),
        ("{{ range(50000) | join('b' * 50000) }}", "characters|seconds"),
        (DOUBLING % "{% set ns.x = ns.x + ns.x %}", "characters"),
        (DOUBLING % "{% set ns.x = ns.x ~ ns.x %}", "characters"),
        (DOUBLING % "{% set ns.x = [ns.x, ns.x] %}", "characters|seconds"),
        (DOUBLING % "{% set ns.x = namespace(a=ns.x, b=ns.x) %}", "characters|seconds"),
        (DOUBLING % "{% set x %}{{ ns.x }}{{ ns.x }}{% endset %}{% set ns.x = x %}", "characters"),
    ],
    ids=lambda value: value[-60:],
)
def test_a_bad_template_ends_soon_and_small(template, message, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 200_000)
    tracemalloc.start()
    try:
        with pytest.raises(NpgptError, match=message):
            ChatTemplate(template).render(MESSAGES)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
