"""Renders a conversation with the model's chat template, in Jinja's sandbox, as transformers does."""

import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from npgpt.errors import BadCheckpoint, InvalidRequest, NpgptError
from npgpt.system.caching import cached_property
from npgpt.system.checks import json_copy, short_repr
from npgpt.system.files import decode_model_file
from npgpt.text.replies import CALL_FORMATS, HERMES, PLAIN, REASONING_FORMATS, CallFormat, ReplyFormat, ToolCall
from npgpt.text.tokenizer import check_text
from npgpt.text.tokenizer_files import json_object, named_tokens
from npgpt.text.tools import (
    Message,
    Tools,
    check_calls,
    portable_id,
    with_instructions,
    with_plain_calls,
    with_template_calls,
)

if TYPE_CHECKING:
    import jinja2

MAX_MESSAGES = 10_000
MAX_SECONDS = 2.0  # of this thread's processor time, so a busy machine doesn't fail a good template
MAX_CHARACTERS = 16_000_000  # of the output
MAX_TEMPLATE_CHARACTERS = 200_000

_PROBE = "PROBE7f3a9c"  # shows where a template puts a text
_HELLO = {"role": "user", "content": "Hello"}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": _PROBE,
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer", "description": "A"}},
            "required": ["a"],
        },
    },
}


class ChatPrompt(NamedTuple):
    text: str
    reply_format: ReplyFormat | None  # None: the reply is all text
    continues: bool  # the reply goes on from the last message's text


class ChatTemplate:
    """A model's chat template. It is compiled on first use, so a model with a broken one can still continue text."""

    def __init__(self, source: str | None, names: Mapping[str, str] | None = None) -> None:
        self._source = source
        self._names = dict(names or {})  # "eos_token" -> "<|im_end|>"

    @property
    def available(self) -> bool:
        return self._source is not None

    def writes(self, text: str) -> bool:
        """Whether a text stands in the template's source, or is one of the tokens that it can name."""
        return text in (self._source or "") or text in self._names.values()

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Return the prompt for the assistant's next turn. It has its special tokens, so encode it without any."""
        return self.prompt(messages, Tools()).text

    def prompt(self, messages: object, tools: Tools, options: object = None) -> ChatPrompt:
        """Render a conversation with its tools, and say what the reply may hold. `options` go to the template."""
        self.check()  # a missing template is the first thing to report
        turns, variables = _checked(messages), _checked_options(options)
        call_format = None
        if tools.definitions or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            own_format = self._own_call_format if self._describes_tools else None
            turns = with_template_calls(turns, own_format) if own_format else with_plain_calls(turns)
            call_format = (own_format or (HERMES if self._describes_tools else PLAIN)) if tools.definitions else None
        if call_format and self._describes_tools:
            variables["tools"] = tools.definitions
        elif call_format:
            takes_system = _PROBE in self._probe([{"role": "system", "content": _PROBE}, _HELLO])
            turns = with_instructions(turns, tools, takes_system)

        continues = bool(variables.pop("continue_final_message", False))
        if continues:  # all that the template writes after the last message's text is cut off
            turns[-1] = turns[-1] | {"content": turns[-1]["content"] + _PROBE}
            text, found, _ = self._render(turns, variables | {"add_generation_prompt": False}).rpartition(_PROBE)
            if not found:
                raise InvalidRequest("the model's chat template leaves the last message out, so it can't be continued")
        else:
            text = self._render(turns, variables)
        return ChatPrompt(text, self._reply_format(text.rstrip(), call_format, continues), continues)

    def check(self) -> None:
        """Compile the template now, to raise what its first use would."""
        _ = self._compiled

    def after_reply(self) -> str:
        """Return what the template writes after the assistant's last reply: nothing, if it is absent or fails."""
        messages = [_HELLO, {"role": "assistant", "content": _PROBE}]
        return self._probe(messages, add_generation_prompt=False).partition(_PROBE)[2]

    def _reply_format(self, prompt: str, calls: CallFormat | None, continues: bool) -> ReplyFormat | None:
        source = self._source or ""
        for reasoning in REASONING_FORMATS:
            if reasoning.opening in source or (reasoning.closing in source and not reasoning.resumption):
                if prompt.endswith(reasoning.opening):
                    return ReplyFormat(reasoning, calls, first="reasoning")
                if not continues and not prompt.endswith(reasoning.closing):  # that is how thinking is turned off
                    return ReplyFormat(reasoning, calls)
        return ReplyFormat(calls=calls) if calls else None

    @cached_property
    def _own_call_format(self) -> CallFormat | None:
        """The format in which the template writes a call, if it writes one and the format is known here."""
        call = ToolCall("123456789", "probe", {"a": 1})
        messages: list[Message] = [
            _HELLO,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": _PROBE, "tool_call_id": call.id},
        ]
        written = self._probe(with_template_calls(messages, HERMES), tools=[_PROBE_TOOL])
        for call_format in CALL_FORMATS:
            if any(call_format.write([call], index) in written for index in range(len(call_format.spellings))):
                return call_format
        return None

    @cached_property
    def _describes_tools(self) -> bool:
        """Whether the template tells the model of its tools, and asks for calls in the format that will be read."""
        written = self._probe([_HELLO], tools=[_PROBE_TOOL])
        return _PROBE in written and (self._own_call_format is not None or '<tool_call>\n{"name": ' in written)

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        """Render a sample, to learn the template's ways. A failure gives nothing: a real prompt will report it."""
        try:
            return self._render(messages, variables)
        except NpgptError:
            return ""

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        template = self._compiled
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return _render(template, {**self._names, **defaults, **variables, "messages": messages})
        except InvalidRequest:
            raise
        except Exception as error:  # a template can cause any error that Python's operators can
            raise InvalidRequest(f"the model's chat template failed: {type(error).__name__}: {error!s:.200}") from error

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        if self._source is None:
            raise InvalidRequest(
                "this model has no chat template, so it only continues text: use generate or /v1/completions, "
                "give it one with --chat-template, or use a chat model such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        return _compile(self._source)


def load_chat_template(files: Mapping[str, bytes]) -> ChatTemplate:
    """Find the chat template in a model's small files."""
    if "chat_template.jinja" in files:
        source: Any = decode_model_file(files["chat_template.jinja"], "chat_template.jinja")
    else:
        source = json_object(files, "tokenizer_config.json").get("chat_template")
        source = source or json_object(files, "chat_template.json").get("chat_template")
    if isinstance(source, list):  # several, by name
        defaults = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(defaults, {}).get("template")
    return ChatTemplate(source if isinstance(source, str) and source else None, named_tokens(files))


def _checked(messages: object) -> list[Message]:
    """Check the messages and copy them, so that the template sees none of the caller's objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequest(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    return [_checked_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked_message(message: object, what: str) -> Message:
    checked = (
        {key: value for key, value in message.items() if value is not None} if isinstance(message, Mapping) else {}
    )
    calls = check_calls(checked.pop("tool_calls", ()), f"{what}.tool_calls")
    if calls or (isinstance(message, Mapping) and "content" in message and checked.get("role") == "assistant"):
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


def _checked_options(options: object) -> dict[str, Any]:
    variables = json_copy("template_options", {} if options is None else options)
    if not isinstance(variables, dict):
        raise InvalidRequest('template_options must be a mapping, such as {"enable_thinking": False}')
    for name in variables:
        if name in ("messages", "tools") or name.startswith("_"):
            raise InvalidRequest(f"template_options can't set {short_repr(name)}")
    return variables


def _compile(source: str) -> "jinja2.Template":
    """Compile a template so that each turn of a loop, and each call of a macro, first calls `_check_deadline`."""
    from jinja2 import TemplateError, ext, nodes, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training. Here it only holds them."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: "jinja2.parser.Parser") -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise BadCheckpoint(f"the chat template is longer than the limit of {MAX_TEMPLATE_CHARACTERS:,} characters")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    try:
        check = environment.parse("{% set _checked = _check_deadline() %}").body
        tree = environment.parse(source)
        for node in list(tree.find_all((nodes.For, nodes.Macro))):
            node.body[:0] = check  # type: ignore[attr-defined]
        return environment.from_string(tree)
    except (TemplateError, SyntaxError, RecursionError, ValueError) as error:
        raise BadCheckpoint(f"the model's chat template is not valid: {error!s:.200}") from error


def _render(template: "jinja2.Template", variables: Mapping[str, Any]) -> str:
    deadline = time.thread_time() + MAX_SECONDS

    def check_deadline() -> None:
        if time.thread_time() > deadline:
            raise InvalidRequest(f"the chat template ran for more than its limit of {MAX_SECONDS:g} seconds")

    pieces, length = [], 0
    for piece in template.generate(variables, _check_deadline=check_deadline):
        pieces.append(piece)
        length += len(piece)
        if length > MAX_CHARACTERS:
            raise InvalidRequest(f"the chat template writes more than its limit of {MAX_CHARACTERS:,} characters")
    return "".join(pieces)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as transformers' `tojson` does: with no HTML escapes, and keys in their own order."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: Any) -> NoReturn:
    raise InvalidRequest(f"the model's chat template refuses these messages: {message!s:.300}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
