"""Renders a conversation with the model's chat template, as transformers does."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from npgpt.errors import InvalidRequest, NpgptError
from npgpt.system.caching import cached_property
from npgpt.system.checks import json_copy, short_repr
from npgpt.system.files import decode_model_file
from npgpt.text.reply_parser import (
    CALL_FORMATS,
    HERMES,
    PLAIN,
    REASONING_FORMATS,
    CallFormat,
    ReasoningFormat,
    ReplyFormat,
    ToolCall,
)
from npgpt.text.tokenizer import check_text
from npgpt.text.tokenizer_files import TOOL_TEMPLATE, json_object, named_tokens
from npgpt.text.tools import (
    NO_TOOLS,
    Message,
    Tools,
    check_calls,
    portable_id,
    with_instructions,
    with_plain_calls,
    with_template_calls,
)

MAX_MESSAGES = 10_000
SYSTEM_ROLES = ("system", "developer")
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}  # by transformers' names for them

_PROBE = "PROBE7f3a9c"  # shows where a template puts a text
_HELLO = {"role": "user", "content": "Hello"}
_PROBE_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}, "required": ["a"]}
_PROBE_TOOL = {"type": "function", "function": {"name": "probe", "description": _PROBE, "parameters": _PROBE_SCHEMA}}


@dataclass(frozen=True)
class Conversation:
    """What a caller gives a template, checked. It holds none of the caller's objects."""

    messages: list[Message]
    tools: Tools
    variables: dict[str, Any]


class ChatPrompt(NamedTuple):
    text: str
    reply_format: ReplyFormat | None  # None: the reply is all text
    continues: bool  # the reply goes on from the last message's text


class ChatTemplate:
    """A model's chat template. It is compiled on first use, so a model with a broken one can still continue text."""

    def __init__(
        self, source: str | None, names: Mapping[str, str] | None = None, tool_source: str | None = None
    ) -> None:
        self.available = source is not None
        self._source = source or ""
        self._names = dict(names or {})  # "eos_token" -> "<|im_end|>"
        self._for_tools = ChatTemplate(tool_source, names) if tool_source else None

    @property
    def reasons(self) -> bool:
        return bool(self._reasoning_formats)

    def writes(self, text: str) -> bool:
        """Whether a text stands in the template's source, or is one of the tokens that it can name."""
        own = text in self._source or text in self._names.values()
        return own or bool(self._for_tools and self._for_tools.writes(text))

    def conversation(self, messages: object, tools: Tools | None = None, options: object = None) -> Conversation:
        """Check messages, and the `options` that go to the template."""
        self.check()  # a missing template is the first thing to report
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequest('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
        if len(messages) > MAX_MESSAGES:
            raise InvalidRequest(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
        checked = [check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        variables = json_copy("template_options", {} if options is None else options)
        if not isinstance(variables, dict):
            raise InvalidRequest('template_options must be a mapping, such as {"enable_thinking": False}')
        for name in variables:
            if name in ("messages", "tools") or name.startswith("_"):
                raise InvalidRequest(f"template_options can't set {short_repr(name)}")
        return Conversation(checked, tools or NO_TOOLS, variables)

    def prompt(self, messages: object, tools: Tools | None = None, options: object = None) -> ChatPrompt:
        return self.apply(self.conversation(messages, tools, options))

    def apply(self, conversation: Conversation) -> ChatPrompt:
        """Render a conversation with its tools, and say what the reply may hold."""
        turns, tools, variables = conversation.messages, conversation.tools, dict(conversation.variables)
        if tools.definitions and self._for_tools and self._for_tools.call_format:
            return self._for_tools.apply(conversation)
        call_format = None
        if tools.definitions or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            known = self.call_format or PLAIN
            shape = with_template_calls if known == self._own_call_format else with_plain_calls
            turns, call_format = shape(turns, known), known if tools.definitions else None
        if call_format and self.call_format:
            variables["tools"] = tools.definitions
        elif call_format:
            turns = with_instructions(turns, tools)

        continues = bool(variables.pop("continue_final_message", False))
        turns = self._with_system_shown(turns, variables)
        if continues:  # all that the template writes after the last message's text is cut off
            turns = [*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + _PROBE}]
            text, found, _ = self._render(turns, variables | {"add_generation_prompt": False}).rpartition(_PROBE)
            if not found:
                raise InvalidRequest("the model's chat template leaves the last message out, so it can't be continued")
        else:
            text = self._render(turns, variables)
        return ChatPrompt(text, self._reply_format(text.rstrip(), call_format, tools, continues), continues)

    def check(self) -> None:
        """Compile the template now, to raise what its first use would."""
        _ = self._compiled

    def after_reply(self) -> str:
        """Return what the template writes after the assistant's last reply: nothing, if it is absent or fails."""
        messages = [_HELLO, {"role": "assistant", "content": _PROBE}]
        return self._probe(messages, add_generation_prompt=False).partition(_PROBE)[2]

    def plain_chat(self) -> str:
        """Return a chat with no tools, which shows the markers of the template's turns."""
        turns = [{"role": "system", "content": "Hello"}, _HELLO, {"role": "assistant", "content": "Hello"}, _HELLO]
        return self._probe(turns if self._takes_system else turns[1:])

    def _with_system_shown(self, turns: list[Message], variables: Mapping[str, Any]) -> list[Message]:
        """Many templates refuse or drop a system message that isn't the first. Merge those into one that it shows."""
        places = [index for index, turn in enumerate(turns) if turn["role"] in SYSTEM_ROLES]
        if not places or (places == [0] and turns[0]["role"] == "system" and self._takes_system):
            return turns
        marks = {index: f"{_PROBE}x{index}x" for index in places}
        marked = [turn | {"content": marks[index]} if index in marks else turn for index, turn in enumerate(turns)]
        if set(re.findall(rf"{_PROBE}x\d+x", self._probe(marked, **variables))).issuperset(marks.values()):
            return turns
        text = "\n\n".join(turns[index]["content"] for index in places)
        others = [turn for index, turn in enumerate(turns) if index not in marks]
        if self._takes_system:
            return [{"role": "system", "content": text}, *others]
        if others and others[0]["role"] == "user":
            return [others[0] | {"content": f"{text}\n\n{others[0]['content']}"}, *others[1:]]
        return [{"role": "user", "content": text}, *others]

    @cached_property
    def _takes_system(self) -> bool:
        """Whether it shows a system message that comes first. One that is only for tools is tried with some."""
        messages = [{"role": "system", "content": f"{_PROBE}x"}, _HELLO]
        return f"{_PROBE}x" in (self._probe(messages) or self._probe(messages, tools=[_PROBE_TOOL]))

    @cached_property
    def _reasoning_formats(self) -> list[ReasoningFormat]:
        source = self._source
        known = (each for each in REASONING_FORMATS if each.instruction in source)
        return [each for each in known if each.opening in source or (each.closing in source and not each.resumption)]

    def _reply_format(self, prompt: str, calls: CallFormat | None, tools: Tools, continues: bool) -> ReplyFormat | None:
        for reasoning in (each for each in self._reasoning_formats if each.instruction in prompt):
            if prompt.endswith(reasoning.opening):
                return ReplyFormat(reasoning, calls, "reasoning", tools.schemas)
            if not continues and not prompt.endswith(reasoning.closing):  # that is how thinking is turned off
                return ReplyFormat(reasoning, calls, "start", tools.schemas)
        return ReplyFormat(calls=calls, schemas=tools.schemas) if calls else None

    @cached_property
    def _own_call_format(self) -> CallFormat | None:
        """The format in which the template writes a call, if it is known here. Some differ only between two calls."""
        call, found = ToolCall("123456789", "probe", {"a": 1}), list(CALL_FORMATS)
        for calls in [call], [call, call]:
            messages: list[Message] = [
                _HELLO,
                {"role": "assistant", "content": "", "tool_calls": calls},
                {"role": "tool", "content": _PROBE, "tool_call_id": call.id},
            ]
            written = self._probe(with_template_calls(messages, HERMES), tools=[_PROBE_TOOL])
            fitting = [f for f in found if any(f.write(calls, n) in written for n in range(len(f.spellings)))]
            found = fitting if len(calls) == 1 else fitting or found
        return found[0] if found else None

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format that the template writes or asks for, if it tells the model of its tools."""
        written = self._probe([_HELLO], tools=[_PROBE_TOOL])
        hinted = (each for each in CALL_FORMATS if any(hint in written for hint in each.hints))
        return self._own_call_format or next(hinted, None) if _PROBE in written else None

    def _probe(self, messages: list[Message], /, **variables: Any) -> str:
        """Render a sample, to learn the template's ways. A failure gives nothing: a real prompt will report it."""
        try:
            return self._render(messages, variables)
        except NpgptError:
            return ""

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        return self._compiled({**self._names, **defaults, **variables, "messages": messages})

    @cached_property
    def _compiled(self) -> Callable[[Mapping[str, Any]], str]:
        if not self.available:
            raise InvalidRequest(
                "this model has no chat template, so it only continues text: use generate or /v1/completions, "
                "give it one with --chat-template, or use a chat model such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        from npgpt.text.sandbox import compile_template

        return compile_template(self._source)


def template_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Find a model's chat templates, wherever they are kept, and return them as files of their own."""
    own = {name: files[name] for name in TEMPLATE_FILES.values() if name in files}
    if TEMPLATE_FILES["default"] in own:
        return own
    source = json_object(files, "tokenizer_config.json").get("chat_template")
    source = source or json_object(files, "chat_template.json").get("chat_template")
    if isinstance(source, list):
        source = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
    named = source if isinstance(source, dict) else {"default": source}
    texts = {file: named.get(name) for name, file in TEMPLATE_FILES.items()}
    return {file: text.encode(errors="replace") for file, text in texts.items() if isinstance(text, str)} | own


def load_chat_template(files: Mapping[str, bytes]) -> ChatTemplate:
    found = template_files(files)
    default, for_tools = (decode_model_file(found.get(name, b""), name) or None for name in TEMPLATE_FILES.values())
    return ChatTemplate(default, named_tokens(files), for_tools)


def check_message(message: object, what: str) -> Message:
    """Check a message and copy it, so that the template sees none of the caller's objects."""
    given = message if isinstance(message, Mapping) else {}
    checked = {key: value for key, value in given.items() if value is not None}
    calls = check_calls(checked.pop("tool_calls", ()), f"{what}.tool_calls")
    if calls or ("content" in given and checked.get("role") == "assistant"):
        checked.setdefault("content", "")
    if not {"role", "content"} <= checked.keys():
        raise InvalidRequest(f'{what} must have a "role" and a "content"')
    for key, value in checked.items():
        check_text(value, f"{what}[{key!r:.40}]")
    if calls:
        checked["tool_calls"] = calls
    if "tool_call_id" in checked:
        checked["tool_call_id"] = portable_id(checked["tool_call_id"])
    if reasoning := checked.pop("reasoning", None) or checked.get("reasoning_content"):
        checked["reasoning_content"] = reasoning
        if not checked["content"]:  # gpt-oss's template has its own name for it, and refuses both at once
            checked["thinking"] = reasoning
    return checked
