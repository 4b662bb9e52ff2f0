"""Tools and their calls as a caller gives them, in OpenAI's shapes, and as a chat template needs them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from npgpt.errors import InvalidRequest
from npgpt.system.checks import check_bool, check_choice, json_copy, short_repr
from npgpt.system.files import decode_json
from npgpt.text.reply_parser import HERMES, ID_PATTERN, NAME_PATTERN, PLAIN, CallFormat, ToolCall, call_id
from npgpt.text.schemas import closed
from npgpt.text.tokenizer import check_text

Message = dict[str, Any]

MAX_TOOLS = 512

_EXAMPLE = '{"type": "function", "function": {"name": "add", "parameters": {...}}}'
_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, reply with its name and its arguments, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come in a <tool_response>. Then use that to answer the user in plain words."""


@dataclass(frozen=True)
class Tools:
    """The tools of one request, checked."""

    definitions: list[dict[str, Any]] = field(default_factory=list)  # all that the model is shown
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the arguments of those that it may call
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # the names of those whose schemas the masks must enforce in full


NO_TOOLS = Tools()


def check_tools(tools: object, choice: Any, parallel: bool = True) -> Tools:
    """Check the keywords `tools` and `tool_choice`."""
    definitions = json_copy("tools", [] if tools is None else tools)
    if not isinstance(definitions, list) or len(definitions) > MAX_TOOLS:
        raise InvalidRequest(f"tools must be a list of at most {MAX_TOOLS}, each like {_EXAMPLE}")
    schemas, strict = {}, set()
    for index, tool in enumerate(definitions):
        name = _function_name(tool, f"tools[{index}]")
        if name in schemas:
            raise InvalidRequest(f"two tools are named {name!r}")
        function = tool["function"] = {key: value for key, value in tool["function"].items() if value is not None}
        check_bool(f"strict, in {name!r},", function.get("strict", False))
        if function.pop("strict", False):
            strict.add(name)
        check_text(function.setdefault("description", ""), f"the description of {name!r}")
        schema = function.get("parameters", {})
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise InvalidRequest(f'the parameters of {name!r} must be a JSON Schema with "type": "object"')
        schemas[name] = closed({"type": "object"} | (schema or {"properties": {}}))
    return _chosen(Tools(definitions, schemas, parallel=parallel, strict=frozenset(strict)), choice)


def _chosen(tools: Tools, choice: Any) -> Tools:
    """Apply `tool_choice`."""
    if choice is None or choice == "auto":
        return tools
    if choice == "none":
        return NO_TOOLS
    if not tools.definitions:
        raise InvalidRequest('this tool_choice needs tools; give some, or choose "auto" or "none"')
    if choice == "required":
        return replace(tools, required=True)
    if not isinstance(choice, Mapping):
        raise InvalidRequest(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
            f"not {short_repr(choice)}"
        )
    if choice.get("type") != "allowed_tools":
        return replace(tools, schemas=_named(tools, [choice]), required=True, parallel=False)
    allowed = choice.get("allowed_tools", choice)  # the Responses API nests neither this nor a function's name
    if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list | tuple):
        raise InvalidRequest('a tool_choice of type "allowed_tools" needs a "mode" and a list of "tools"')
    check_choice("tool_choice's mode", mode := allowed.get("mode", "auto"), ("auto", "required"))
    if mode == "required" and not allowed["tools"]:
        raise InvalidRequest("tool_choice requires a call, but allows no tool")
    entries = [{"function": each, **each} if isinstance(each, Mapping) else each for each in allowed["tools"]]
    return replace(tools, schemas=_named(tools, entries), required=mode == "required")


def _named(tools: Tools, entries: Sequence[object]) -> dict[str, dict[str, Any]]:
    """Return the schemas of the functions that `tool_choice` names."""
    names = [_function_name(entry, "tool_choice") for entry in entries]
    if unknown := [name for name in names if name not in tools.schemas]:
        raise InvalidRequest(f"tool_choice names {unknown[0]!r}, which is not among the tools")
    return {name: tools.schemas[name] for name in names}


def _function_name(entry: object, what: str) -> str:
    given = entry if isinstance(entry, Mapping) else {}
    if given.get("type", "function") != "function" or not isinstance(given.get("function"), Mapping):
        raise InvalidRequest(f'{what} must be a function, as in {{"type": "function", "function": {{"name": ...}}}}')
    name = given["function"].get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise InvalidRequest(f"{what} needs a name of 1 to 128 letters, digits, _, -, . or :, not {short_repr(name)}")
    return name


def check_calls(calls: object, what: str) -> list[ToolCall]:
    """Check the calls in an assistant's message. Each is a `ToolCall`, or OpenAI's object for one."""
    if not isinstance(calls, list | tuple):
        raise InvalidRequest(f"{what} must be a list, not {short_repr(calls)}")
    checked = []
    for index, call in enumerate(calls):
        place = f"{what}[{index}]"
        call = json_copy(place, call.for_openai() if isinstance(call, ToolCall) else call)
        if isinstance(call, dict) and "function" not in call:  # as a bulk job writes it
            call = {"id": call.get("id"), "function": call}
        name, arguments = _function_name(call, place), call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = _past_arguments(arguments)
        if not isinstance(arguments, dict):
            raise InvalidRequest(f"{place}.function.arguments must be an object, or its JSON text")
        checked.append(ToolCall(portable_id(call.get("id")), name, arguments))
    return checked


def _past_arguments(text: str) -> dict[str, Any]:
    """Read an earlier call's arguments. Templates take only an object, so any other text is put in one."""
    with suppress(InvalidRequest):
        arguments = json_copy("arguments", decode_json(text.encode(), "arguments", InvalidRequest))
        if isinstance(arguments, dict):
            return arguments
    return {"invalid_arguments": text}


def portable_id(given: object) -> str:
    """Return a call's id if every template takes it, or else one that stands for it."""
    return given if isinstance(given, str) and re.fullmatch(ID_PATTERN, given) else call_id(given)


def with_template_calls(messages: Sequence[Message], call_format: CallFormat) -> list[Message]:
    """Give the calls the shape that a template with a format of its own reads."""
    result = []
    for message in messages:
        if calls := message.get("tool_calls"):
            if len(calls) > 1 and call_format.separator is None:
                raise InvalidRequest(f"this model's template takes one tool call in a message, not {len(calls)}")
            shaped = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
            message = message | {"tool_calls": shaped}
        result.append(message)
    return result


def with_plain_calls(messages: Sequence[Message], call_format: CallFormat) -> list[Message]:
    """Write calls into the assistant's text, for a template that can't. With Hermes's, results go into the user's."""
    is_hermes = call_format in (HERMES, PLAIN)
    result: list[Message] = []
    after_result = False
    for given in messages:
        message, content = dict(given), given["content"]
        is_result = is_hermes and given["role"] == "tool"
        if calls := message.pop("tool_calls", None):
            written = (HERMES if is_hermes else call_format).write(calls)
            message["content"] = f"{content}\n{written}".lstrip() if is_hermes else content + written
        elif is_result:
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if after_result and message["role"] == "user":  # many templates insist that roles alternate
            message["content"] = f"{result.pop()['content']}\n{message['content']}"
        result.append(message)
        after_result = is_result
    return result


def with_instructions(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Describe the tools in a system message, for a template that doesn't."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.definitions)
    instructions = _INSTRUCTIONS.format(tools=listed)
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]
