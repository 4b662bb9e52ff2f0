"""Tool calls and reasoning, through /v1/chat/completions and /v1/responses."""

import json

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

import npgpt
from tests.server.raw import begin, call
from tests.text.tool_cases import SWITCH

ASK = {"role": "user", "content": "On!"}
STRICT = SWITCH | {"function": SWITCH["function"] | {"strict": True}}
FLAT = {"type": "function", **STRICT["function"]}
OPENAI_DEFAULTS = {"temperature": 1, "top_p": 1}


@pytest.fixture(scope="module")
def roomy(roomy_folder):
    with npgpt.load(roomy_folder, backend="numpy", threads=1) as loaded:
        yield loaded


@pytest.fixture
def client(roomy_server):
    return roomy_server.client


def test_calls_are_the_librarys_whole_and_streamed(client, roomy):
    options = {"tools": [STRICT], "tool_choice": "required", "max_tokens": 300}
    for options["seed"] in range(20):
        expected = roomy.chat([ASK], **options, **OPENAI_DEFAULTS)
        if len(expected.tool_calls) > 1 and expected.finish_reason == "tool_calls":
            break
    assert len(expected.tool_calls) > 1
    whole = client.chat.completions.create(model="roomy", messages=[ASK], **options)
    with client.chat.completions.stream(model="roomy", messages=[ASK], **options) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]
        assert calls == [(c.id, c.name, c.arguments) for c in expected.tool_calls]
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    single = client.chat.completions.create(model="roomy", messages=[ASK], parallel_tool_calls=False, **options)
    assert len(single.choices[0].message.tool_calls) == 1


def test_a_parsed_reply_and_its_result_go_back_as_history(client, roomy):
    named = {"type": "function", "function": {"name": "switch"}}
    reply = client.chat.completions.parse(model="roomy", messages=[ASK], tools=[STRICT], tool_choice=named)
    message = reply.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done"}
    options = {"tools": [SWITCH], "temperature": 0, "max_tokens": 6}
    later = client.chat.completions.create(model="roomy", messages=[ASK, message, result], **options)
    expected = roomy.chat(
        [ASK, {"role": "assistant", "tool_calls": message.model_dump()["tool_calls"]}, result], **options
    )
    assert (later.choices[0].message.content, later.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)


@pytest.mark.parametrize("how", [{"reasoning_effort": "high"}, {"chat_template_kwargs": {"reasoning_effort": "high"}}])
def test_reasoning_has_fields_of_its_own(client, roomy, how):
    options = {"temperature": 0, "max_tokens": 8}
    expected = roomy.chat([ASK], template_options={"reasoning_effort": "high"}, **options).reasoning
    options |= {"model": "roomy", "messages": [ASK], "extra_body": how}
    message = client.chat.completions.create(**options).choices[0].message
    assert (message.content, message.reasoning, message.reasoning_content) == ("", expected, expected)
    chunks = client.chat.completions.create(stream=True, **options)
    assert "".join(getattr(chunk.choices[0].delta, "reasoning", "") for chunk in chunks) == expected


def without_ids(response):
    return [{key: value for key, value in item.items() if key != "id"} for item in response["output"]]


@pytest.mark.parametrize(
    ("fields", "kinds", "status"),
    [
        ({"max_output_tokens": 5}, ["message"], "incomplete"),
        ({"max_output_tokens": 0}, ["message"], "incomplete"),
        ({"max_output_tokens": 5, "reasoning": {"effort": "high"}}, ["reasoning"], "incomplete"),
        ({"tools": [FLAT], "tool_choice": {"type": "function", "name": "switch"}}, ["function_call"], "completed"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"const": 1}}}}, ["message"], "completed"),
    ],
    ids=["text", "nothing", "reasoning", "call", "schema"],
)
def test_a_response_has_openais_types_and_its_events_add_up_to_it(roomy_server, fields, kinds, status):
    body = {"input": "On!", "seed": 1, "include": [], "store": True, **fields}
    _, whole = call(roomy_server, body, "/v1/responses")
    assert ([item.type for item in Response.model_validate(whole).output], whole["status"]) == (kinds, status)

    connection = begin(roomy_server, body | {"stream": True}, "/v1/responses")
    text = connection.getresponse().read().decode().replace(": keep-alive\n\n", "")
    blocks = [block.split("\ndata: ") for block in text.split("\n\n")[:-1]]
    connection.close()
    events = [pydantic.TypeAdapter(ResponseStreamEvent).validate_json(data) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
    assert without_ids(json.loads(blocks[-1][1])["response"]) == without_ids(whole)
    (item,) = whole["output"]
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == (item["arguments"] if "arguments" in item else item["content"][0]["text"])


def test_a_responses_items_go_back_as_input(client, roomy):
    with client.responses.stream(model="roomy", input=[ASK], tools=[FLAT], tool_choice="required") as stream:
        output = stream.get_final_response().output
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Done"} for item in output]
    later = client.responses.create(
        model="roomy", instructions="Be brief.", input=[ASK, *output, *results], temperature=0, max_output_tokens=6
    )
    messages = [
        {"role": "system", "content": "Be brief."},
        ASK,
        {"role": "assistant", "tool_calls": [{"name": item.name, "arguments": item.arguments} for item in output]},
        *[{"role": "tool", "content": "Done"}] * len(output),
    ]
    expected = roomy.chat(messages, temperature=0, max_tokens=6)
    assert (later.output_text, later.usage.input_tokens) == (expected.text, expected.prompt_tokens)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, "not 'web_search'"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only parts of text"),
        ({"background": True}, "'background' is not supported"),
    ],
)
def test_what_a_response_cannot_do_is_refused_by_name(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.responses.create(**{"model": "roomy", "input": "a"} | fields)


def test_truncation_makes_a_long_input_fit(server):
    body = {"input": "long text " * 200, "max_output_tokens": 2}
    assert call(server, body, "/v1/responses")[1]["error"]["code"] == "context_length_exceeded"
    assert call(server, body | {"truncation": "auto"}, "/v1/responses")[1]["usage"]["input_tokens"] == 190


CALL = {"id": "a", "type": "function", "function": {"name": "switch", "arguments": "{}"}}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            ASK,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": "1", "tool_call_id": "a"},
        ],
        "tools": [SWITCH],
        "tool_choice": {"type": "function", "function": {"name": "switch"}},
        "chat_template_kwargs": {"continue_final_message": False},
    },
    "/v1/responses": {
        "input": [
            ASK,
            {"type": "function_call", "call_id": "a", **CALL["function"]},
            {"type": "reasoning", "summary": []},
        ],
        "tools": [FLAT],
        "tool_choice": {"type": "function", "name": "switch"},
        "text": {"format": {"type": "json_schema", "schema": {"type": "integer"}}},
    },
}
ODD = [
    None,
    True,
    -1,
    10**30,
    float("nan"),
    "",
    "\ud800",
    "none",
    [],
    [[]],
    {},
    {"a": {}},
    json.loads("[" * 300 + "]" * 300),
]


@st.composite
def damaged(draw, value):
    """The value, with one of its parts replaced by something odd."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return ODD[draw(st.integers(0, len(ODD) - 1))]
    copy, key = value.copy(), draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(damaged(value[key]))
    return copy


@pytest.mark.parametrize("path", BODIES)
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(data=st.data())
def test_a_damaged_body_is_answered_or_refused(roomy_server, path, data):
    body = data.draw(damaged(BODIES[path]).filter(lambda body: isinstance(body, dict)))
    status, reply = call(roomy_server, body | {"max_tokens": 0}, path)
    assert (status, bool(reply.get("error"))) in ((200, False), (400, True))
