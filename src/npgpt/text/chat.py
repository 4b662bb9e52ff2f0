"""A conversation as the text that the model was trained to continue."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from npgpt.errors import NpgptError
from npgpt.system.files import decode_model_file
from npgpt.text.settings import json_object, named_tokens
from npgpt.text.tokenizer import check_text

if TYPE_CHECKING:
    import jinja2

MAX_MESSAGES = 10_000


class ChatTemplate:
    """Compiled when first used, so a model whose template is broken can still continue text."""

    def __init__(self, source: str | None, names: Mapping[str, str] | None = None) -> None:
        self._source = source
        self._names = dict(names or {})  # "eos_token" -> "<|im_end|>"

    @property
    def available(self) -> bool:
        return self._source is not None

    def render(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True) -> str:
        """The same text as transformers gives. It holds its own special tokens, so encode it without adding any."""
        from npgpt.text.sandbox import render

        variables = {"add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        return render(self._compiled, {**self._names, **variables, "messages": _checked(messages)})

    @functools.cached_property
    def _compiled(self) -> "jinja2.Template":
        from npgpt.text.sandbox import compile_template

        if self._source is None:
            raise NpgptError(
                "this model has no chat template, so it only continues text: use generate or /v1/completions, "
                "or a chat model such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        return compile_template(self._source)


def load_chat_template(files: Mapping[str, bytes]) -> ChatTemplate:
    """From a model's small files, by name."""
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
    """Plain copies: the template sees none of the caller's objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise NpgptError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
    if len(messages) > MAX_MESSAGES:
        raise NpgptError(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise NpgptError(f'messages[{index}] must have a "role" and a "content"')
        for key, value in message.items():
            check_text(value, f"messages[{index}][{key!r:.40}]")
    return [dict(message) for message in messages]
