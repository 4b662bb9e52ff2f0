import json
import tracemalloc

import pytest

from npgpt.errors import BadCheckpoint, InvalidRequest, NpgptError
from npgpt.text import sandbox
from npgpt.text.chat import MAX_MESSAGES, ChatTemplate, load_chat_template
from tests.text.cases import MESSAGES, TEMPLATES
from tests.text.recorded import GOLDEN

DOUBLING = "{{% set n = namespace(v={}) %}}{{% for i in range(99) %}}{{% set n.v = {} %}}{{% endfor %}}"


def config(template):
    entries = {"chat_template": template, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    return {"tokenizer_config.json": json.dumps(entries).encode()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_text_equals_transformers(name):
    assert load_chat_template(config(TEMPLATES[name]))._render(MESSAGES, {}) == GOLDEN["chats"][name]


def test_where_a_template_is_found():
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert load_chat_template(config(named)).prompt(MESSAGES).text == "plain"
    assert load_chat_template(config("old") | {"chat_template.jinja": b"new"}).prompt(MESSAGES).text == "new"
    with pytest.raises(NpgptError, match="no chat template"):
        load_chat_template({}).prompt(MESSAGES)


def test_the_longest_conversation_is_within_the_limits():
    template = ChatTemplate("{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim }}{% endfor %}")
    assert template.prompt([{"role": "user", "content": "x" * 94}] * MAX_MESSAGES).text.count("<user>") == MAX_MESSAGES


def test_a_template_may_build_its_text_up_turn_by_turn():
    source = "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}{% set n.seen = n.seen + [m] %}"
    source += "{% set n.text = n.text + m.content %}{% endfor %}{{ n.text }}{{ n.seen | length }}"
    assert ChatTemplate(source).prompt([{"role": "user", "content": "x" * 500}] * 1000).text == "x" * 500_000 + "1000"


@pytest.mark.parametrize(
    "messages", ["hi", [], [{"role": "user"}], [{"role": "user", "content": 1}], [{"role": "u", "content": "\udc00"}]]
)
def test_bad_messages(messages):
    with pytest.raises(NpgptError, match="messages"):
        ChatTemplate("x").prompt(messages)


def test_any_of_jinjas_filters_and_methods_may_be_used():
    assert (
        ChatTemplate("{{ 'a' | center(3) }}{{ '7'.zfill(2) }}{{ 2.55 | round(0) }}").prompt(MESSAGES).text == " a 073.0"
    )


def test_errors_say_whether_the_model_or_the_request_is_at_fault():
    with pytest.raises(BadCheckpoint):
        ChatTemplate("{% if %}").prompt(MESSAGES)
    with pytest.raises(InvalidRequest):
        ChatTemplate("{{ raise_exception('no system role') }}").prompt(MESSAGES)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "refuses these messages: no system role"),
        ("{% if %}", "not valid"),
        ("{{ " + "(" * 5000 + " }}", "not valid"),
        ("{% include 'config.json' %}", "failed"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) or '' }}{% endmacro %}{{ f(60) }}", "seconds"),
        ("{% for a in range(99999) %}" + "x" * 1000 + "{% endfor %}", "characters"),
        ("{{ 9 ** 300000000 > 0 }}", "limit"),
        (DOUBLING.format("2", "n.v * n.v"), "bits"),
        (DOUBLING.format("'a'", "n.v ~ n.v"), "characters"),
        (DOUBLING.format("'a'", "n.v + n.v"), "characters"),
        (DOUBLING.format("[1]", "[n.v, n.v]"), "characters"),
        (DOUBLING.format("(1,)", "(n.v, n.v)"), "characters"),
        (DOUBLING.format("1", "dict(a=n.v, b=n.v)"), "characters"),
        (DOUBLING.format("'aa'", "n.v.replace('a', n.v)"), "characters"),
        (DOUBLING.format("'aa'", "n.v | join(n.v)"), "characters"),
        (DOUBLING.format("'aa'", "n.v.join(n.v)"), "characters"),
        (DOUBLING.format("'\"'", "n.v | tojson"), "characters"),
        (DOUBLING.format("'a'", "'%s%s' % (n.v, n.v)"), "characters"),
        (DOUBLING.format("0", "namespace(rest=n.v, text='a' * 150000 ~ i)"), "at once"),
        *[
            (f"{{{{ ({value}) | length }}}}", "limit")
            for value in (
                "'a' * 10**9",
                "[0] * 10**9",
                "'a' | center(10**9)",
                "'a'.zfill(10**9)",
                "'\\t'.expandtabs(10**9)",
                "'a\\nb' | indent(10**9)",
                "[1] | tojson(indent=10**9)",
                "([[1]] * 999) | tojson(indent=99999)",
                "([1] * 999) | tojson(separators=('a' * 99999, ':'))",
                "[1] | batch(10**9, 0) | list",
                "1 | round(10**9, 'ceil')",
                "(1).to_bytes(10**9, 'big')",
                "'%999999999d' % 1",
                "'%*d' | format(10**9, 1)",
                "'{:{}}'.format(1, 10**9)",
                "'{a:{b}}'.format_map({'a': 1, 'b': 10**9})",
                "range(9999) | map('string') | map('center', 400) | list",
                "('a' * 99999).translate({97: 'b' * 99999})",
                "('a' * 99999).strip('b' * 99999)",
            )
        ],
        ("{% set big = 'a' * 99999 %}{% set x %}{% for i in range(99999) %}{{ big }}{% endfor %}{% endset %}", "limit"),
        ("{{ '%999999999d' is odd }}", "TypeError"),
    ],
    ids=lambda value: value[-60:],
)
def test_a_bad_template_ends_soon_and_small(template, message, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 200_000)
    tracemalloc.start()
    try:
        with pytest.raises(NpgptError, match=message):
            ChatTemplate(template).prompt(MESSAGES)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
