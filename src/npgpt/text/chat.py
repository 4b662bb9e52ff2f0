"""Renders a conversation with the model's chat template, in Jinja's sandbox, as transformers does."""

import functools
import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.system.files import decode_model_file
from npgpt.text.tokenizer import check_text
from npgpt.text.tokenizer_files import json_object, named_tokens

if TYPE_CHECKING:
    import jinja2

MAX_MESSAGES = 10_000
MAX_SECONDS = 2.0  # of this thread's processor time, so a busy machine doesn't fail a good template
MAX_CHARACTERS = 16_000_000  # of the output
MAX_TEMPLATE_CHARACTERS = 200_000


class ChatTemplate:
    """A model's chat template. It is compiled on first use, so a model with a broken one can still continue text."""

    def __init__(self, source: str | None, names: Mapping[str, str] | None = None) -> None:
        self._source = source
        self._names = dict(names or {})  # "eos_token" -> "<|im_end|>"

    @property
    def available(self) -> bool:
        return self._source is not None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Return the prompt for the assistant's next turn. It has its special tokens, so encode it without any."""
        template = self._compiled
        variables = {"messages": _checked(messages), "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return _render(template, self._names | variables)
        except InvalidRequest:
            raise
        except Exception as error:  # a template can cause any error that Python's operators can
            raise InvalidRequest(f"the model's chat template failed: {type(error).__name__}: {error!s:.200}") from error

    def after_reply(self) -> str:
        """Return what the template writes after the assistant's last reply: nothing, if it is absent or fails."""
        reply = "The reply"
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
        variables = {"messages": messages, "add_generation_prompt": False, "tools": None, "documents": None}
        try:
            return _render(self._compiled, self._names | variables).partition(reply)[2]
        except Exception:  # `render` reports it, if the template is ever used
            return ""

    @functools.cached_property
    def _compiled(self) -> "jinja2.Template":
        if self._source is None:
            raise InvalidRequest(
                "this model has no chat template, so it only continues text: use generate or /v1/completions, "
                "or a chat model such as HuggingFaceTB/SmolLM2-135M-Instruct"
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


def _checked(messages: object) -> list[dict[str, str]]:
    """Check the messages and copy them, so that the template sees none of the caller's objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequest(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise InvalidRequest(f'messages[{index}] must have a "role" and a "content"')
        for key, value in message.items():
            check_text(value, f"messages[{index}][{key!r:.40}]")
    return [dict(message) for message in messages]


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
