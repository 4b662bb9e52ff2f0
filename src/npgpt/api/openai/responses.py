"""OpenAI's Responses API, without stored state: its body as a chat, and a generation as its items and events."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from npgpt.api.call import Call
from npgpt.api.dialect import JsonObject, Reply
from npgpt.api.encoding import Json, named_event
from npgpt.api.errors import ApiError
from npgpt.api.openai.bodies import Content, ConversationBody, NamedSchema, TextBody
from npgpt.api.openai.choices import error_object, prompt_details
from npgpt.engine.request import Chunk, Generation, Request
from npgpt.engine.streams import BaseStream
from npgpt.system.checks import json_copy
from npgpt.text.chat import MAX_MESSAGES
from npgpt.text.reply_parser import CallDelta

_ECHOED = {"instructions", "max_output_tokens", "text", "reasoning", "tools", "tool_choice", "parallel_tool_calls"}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}  # the type of an item -> that of its text


class _Item(JsonObject):
    # A reply's items come back as input.
    ignored = {"id", "status", "phase", "parsed_arguments", "encrypted_content", "caller", "created_by"}


class _MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""


class _CallItem(_Item):
    unimplemented = {"async": (False,)}

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _ResultItem(_Item):
    ignored = _Item.ignored | {"name"}

    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Content


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class _Text(JsonObject):
    ignored = {"verbosity"}

    format: _Format = _Format(type="text")


class _Reasoning(JsonObject):
    unimplemented = {"context": ("auto",), "mode": ("standard",)}
    ignored = {"summary", "generate_summary"}  # the reasoning is given in full

    effort: str | None = None


_AnyItem = Annotated[_MessageItem | _ReasoningItem | _CallItem | _ResultItem, Field(discriminator="type")]


class ResponsesBody(ConversationBody):
    unimplemented = {"background": (False,), "context_management": ([],), "top_logprobs": (0,)}
    ignored = TextBody.ignored | {"max_tool_calls"}  # that counts only built-in tools

    input: list[_AnyItem] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    include: list[str] = Field([], fail_fast=True)
    max_output_tokens: int | None = Field(None, ge=0)
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    n: Literal[1] = 1
    previous_response_id: Any = None
    conversation_id: Any = Field(None, alias="conversation")

    @field_validator("input", mode="before")
    @classmethod
    def _typed_items(cls, value: Any) -> Any:
        items = [{"role": "user", "content": value}] if isinstance(value, str) else value
        if not isinstance(items, list):
            return items
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        """The others are about built-in tools, images and encrypted reasoning, which no reply here has."""
        if "message.output_text.logprobs" in include:
            raise ValueError("logprobs are not supported on this route; use /v1/chat/completions")
        return include

    @field_validator("previous_response_id", "conversation_id")
    @classmethod
    def _nothing_is_stored(cls, _: Any) -> None:
        raise ValueError("this server stores nothing; send the whole conversation as input")

    def conversation(self) -> list[dict[str, Any]]:
        """Turn the items into messages. The assistant's reasoning, text and calls of one turn make one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, _ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif isinstance(item, _MessageItem) and item.role != "assistant":
                messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
            else:
                last = messages[-1] if messages else {}
                if last.get("role") != "assistant" or (last["content"] and not isinstance(item, _CallItem)):
                    messages.append(last := {"role": "assistant", "content": "", "tool_calls": []})
                if isinstance(item, _CallItem):
                    last["tool_calls"].append({"id": item.call_id, "name": item.name, "arguments": item.arguments})
                elif isinstance(item, _ReasoningItem):
                    last.setdefault("reasoning", []).append(item.content or item.summary)
                else:
                    last["content"] = item.content
        for message in messages:
            if "reasoning" in message:
                message["reasoning"] = "\n".join(filter(None, message["reasoning"]))
        return messages

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.tools:
            options["tools"] = [_nested(tool) for tool in json_copy("tools", self.tools)]
        if isinstance(self.tool_choice, dict):
            choice = json_copy("tool_choice", self.tool_choice)
            options["tool_choice"] = choice if choice.get("type") == "allowed_tools" else _nested(choice)
        if self.truncation == "auto":
            options["truncate"] = True
        if self.max_output_tokens is not None:
            options["max_tokens"] = self.max_output_tokens
        if self.text.format.type != "text":
            options["json_schema"] = {"schema": self.text.format.definition, "strict": self.text.format.strict}
        if self.reasoning.effort:
            options.setdefault("template_options", {})["reasoning_effort"] = self.reasoning.effort
        return options

    def reply(self, call: Call, requests: Sequence[Request], model_name: str) -> Reply:
        return ResponseReply(self, call, requests[0], model_name)


def _nested(tool: Json) -> Json:
    """Give a function the shape that it has in a chat."""
    if tool.get("type") != "function":
        raise ApiError(f"only tools of type 'function' are supported, not {tool.get('type')!r:.60}", param="tools")
    function = {key: tool[key] for key in ("name", "description", "parameters", "strict") if key in tool}
    return {"type": "function", "function": function}


class ResponseReply(Reply):
    """A response's output is its reasoning, its message and its calls, each an item."""

    def __init__(self, body: ResponsesBody, call: Call, request: Request, model: str) -> None:
        self._tokenizer = request.tokenizer
        self._id = uuid.uuid4().hex
        is_named = body.text.format.type == "json_schema"
        hidden = {} if is_named else {"text": {"format": {"definition", "strict"}}}
        self._head: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "error": None,
            "incomplete_details": None,
            **{name: call.options[name] for name in ("temperature", "top_p")},
            **body.model_dump(include=_ECHOED, exclude=hidden, by_alias=True),
        }
        if is_named:
            self._head["text"]["format"]["name"] = "response"
        self._sent = 0  # events
        self._item: Json = {}  # the one that is being streamed
        self._pieces: list[str] = []  # its text or its arguments so far
        self._output: list[Json] = []  # the items that have been streamed whole

    def whole(self, streams: Sequence[BaseStream]) -> Json:
        out = streams[0].result()
        output = [self._text_item("reasoning", 0, out.reasoning)] if out.reasoning else []
        if out.text or not (output or out.call_deltas):
            output.append(self._text_item("message", len(output), out.text))
        return self._response(out, output + [self._call_item(call) for call in out.call_deltas])

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        if not self._sent:
            begun: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
            yield self._event("response.created", response=begun)
            yield self._event("response.in_progress", response=begun)
        for kind, text in (("reasoning", chunk.reasoning), ("message", chunk.text)):
            if text:
                if kind != self._item.get("type"):
                    yield from self._next_item(kind)
                self._pieces.append(text)
                yield self._part_event(f"{_PARTS[kind]}.delta", delta=text, logprobs=[])
        for call in chunk.call_deltas:
            if call.id:
                yield from self._next_item(call)
            if call.arguments:
                self._pieces.append(call.arguments)
                yield self._part_event("function_call_arguments.delta", delta=call.arguments)

    def last_events(self, streams: Sequence[BaseStream]) -> str:
        events = [] if self._item else list(self._next_item("message"))
        events += self._close_item()
        response = self._response(streams[0].result(), self._output)
        return "".join([*events, self._event(f"response.{response['status']}", response=response)])

    def error_events(self, error: ApiError) -> str:
        """Some clients read an error's fields in the event, and some in its `error`."""
        fields = error_object(error)["error"]
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        failed = self._head | {"status": "failed", "error": cause, "output": self._output, "usage": None}
        first = self._event("error", message=str(error), code=error.code, param=error.param, error=fields)
        return first + self._event("response.failed", response=failed)

    def _response(self, out: Generation, output: list[Json]) -> Json:
        tokenizer = self._tokenizer
        reasoning = tokenizer.encode(out.reasoning, add_special_tokens=False) if tokenizer and out.reasoning else []
        usage = {
            "input_tokens": out.prompt_tokens,
            "input_tokens_details": prompt_details(out.cached_tokens, out.truncated_tokens) | {"cache_write_tokens": 0},
            "output_tokens": len(out.tokens),
            "output_tokens_details": {"reasoning_tokens": len(reasoning)},
            "total_tokens": out.prompt_tokens + len(out.tokens),
        }
        response = self._head | {"status": "completed", "output": output, "usage": usage}
        if out.finish_reason in ("length", "timeout"):
            reason = "max_output_tokens" if out.finish_reason == "length" else "timeout"
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response

    def _text_item(self, kind: str, index: int, text: str) -> Json:
        item, part = {"type": kind, "status": "completed"}, {"type": _PARTS[kind], "text": text}
        if kind == "reasoning":
            return item | {"id": f"rs_{self._id}_{index}", "summary": [], "content": [part]}
        content: list[Json] = [part | {"annotations": [], "logprobs": []}]
        return item | {"id": f"msg_{self._id}_{index}", "role": "assistant", "content": content}

    def _call_item(self, call: CallDelta) -> Json:
        item = {"type": "function_call", "id": f"fc_{self._id}_{call.id}", "call_id": call.id, "name": call.name}
        return item | _arguments(call.arguments)

    def _next_item(self, new: str | CallDelta) -> Iterator[str]:
        """Begin a call, or text of this kind."""
        yield from self._close_item()
        if isinstance(new, CallDelta):
            self._item = self._call_item(new)
            yield self._item_event("added", status="in_progress", arguments="")
        else:
            self._item = self._text_item(new, len(self._output), "")
            yield self._item_event("added", status="in_progress", content=[])
            yield self._part_event("content_part.added", part=self._item["content"][0])

    def _close_item(self) -> Iterator[str]:
        if not (item := self._item):
            return
        text = "".join(self._pieces)
        if "content" in item:
            item["content"][0]["text"] = text
            yield self._part_event(f"{_PARTS[item['type']]}.done", text=text, logprobs=[])
            yield self._part_event("content_part.done", part=item["content"][0])
        else:
            item |= _arguments(text)
            yield self._part_event("function_call_arguments.done", name=item["name"], arguments=text)
        yield self._item_event("done")
        self._output.append(item)
        self._pieces.clear()

    def _item_event(self, stage: str, **changes: Any) -> str:
        return self._event(f"response.output_item.{stage}", output_index=len(self._output), item=self._item | changes)

    def _part_event(self, kind: str, **fields: Any) -> str:
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        if "content" in self._item:
            place["content_index"] = 0
        return self._event(f"response.{kind}", **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        self._sent += 1
        return named_event(kind, sequence_number=self._sent - 1, **fields)


def _arguments(text: str) -> Json:
    """A call's arguments, and whether they are whole."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return {"arguments": text, "status": "incomplete"}
    return {"arguments": text, "status": "completed"}
