"""Anthropic's Messages API: its body as a chat, and a generation as its content blocks and events."""

import json
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from npgpt.api.call import Call
from npgpt.api.card import Card
from npgpt.api.dialect import ANY_OBJECT, Body, Dialect, GenerationBody, JsonObject, QueryBody, Reply
from npgpt.api.encoding import Json, named_event
from npgpt.api.errors import ApiError
from npgpt.engine.request import Chunk, Generation, Request
from npgpt.engine.streams import BaseStream
from npgpt.model import Model
from npgpt.text.chat import MAX_MESSAGES

# Its coding agent starts the system prompt with this, which changes too often for any prefix to be reused.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w.-]+=[^;\n]*;)*\s*")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_object(error: ApiError) -> Json:
    # Clients look for these words, and then shorten the conversation.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class _Text(JsonObject):
    type: Literal["text"]
    text: str


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Texts = Annotated[list[_Text], Field(fail_fast=True), BeforeValidator(_as_blocks)]


def _joined(blocks: Sequence[object]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, _Text))


class _Thinking(JsonObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(JsonObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = []
    is_error: bool = False


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(fail_fast=True), BeforeValidator(_as_blocks)]

    def for_template(self) -> Iterator[Json]:
        """Yield a message for each result of a tool, and one for the rest."""
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        for result in results:
            output = ("Error: " if result.is_error else "") + _joined(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": output}
        text = _joined(self.content)
        calls = [{"id": b.id, "name": b.name, "arguments": b.input} for b in self.content if isinstance(b, _ToolUse)]
        reasoning = "\n".join(block.thinking for block in self.content if isinstance(block, _Thinking))
        if not results or len(results) < len(self.content):
            yield {"role": self.role, "content": text, "tool_calls": calls, "reasoning": reasoning or None}


class _Tool(JsonObject):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's own servers
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingSetting(JsonObject):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class _Format(JsonObject):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(ANY_OBJECT, alias="schema")


class _OutputConfig(JsonObject):
    effort: str | None = None
    format: _Format | None = None


class _Conversation(Body):
    """What both routes take."""

    lenient = True
    unimplemented = {"mcp_servers": ([],), "container": ()}

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: _Texts = []
    tools: list[_Tool] = Field([], fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingSetting | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # its earlier place

    def for_model(self, card: Card, ignored: set[str]) -> Self:
        """Agents ask any model to think."""
        if not self.thinking or "thinking" in card.capabilities:
            return self
        ignored.add("thinking")
        return self.model_copy(update={"thinking": None})

    def conversation(self) -> list[Json]:
        system = _BILLING_HEADER.sub("", _joined(self.system))
        messages = [each for message in self.messages for each in message.for_template()]
        return [{"role": "system", "content": system}, *messages] if system else messages

    def chat_options(self) -> Json:
        variables: Json = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        if self.messages[-1].role == "assistant":
            variables["continue_final_message"] = True
        named = {"type": "function", "function": {"name": self.tool_choice.name}}
        return {
            "tools": [tool.for_template() for tool in self.tools],
            "tool_choice": {"any": "required", "tool": named}.get(self.tool_choice.type, self.tool_choice.type),
            "template_options": variables,
        }


class CountBody(_Conversation, QueryBody):
    def reply(self, model: Model) -> Json:
        call = Call(self.chat_options(), messages=self.conversation())
        return {"input_tokens": len(call.chat_ids(model.runtime.prompter))}


class MessagesBody(_Conversation, GenerationBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: list[str] = Field([], max_length=16, fail_fast=True)
    stream: bool = False
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    seed: int | None = None  # not in Anthropic's API

    def call(self) -> Call:
        options = {**self.options(), **self.chat_options(), "stop": self.stop_sequences}
        if self.thinking and self.thinking.budget_tokens is not None:
            options["max_reasoning_tokens"] = self.thinking.budget_tokens
        if format := self.output_config.format or self.output_format:
            options["json_schema"] = {"schema": format.definition, "strict": False}
        parallel = not self.tool_choice.disable_parallel_tool_use
        return Call(options, messages=self.conversation(), stream=self.stream, parallel_tool_calls=parallel)

    def reply(self, call: Call, requests: Sequence[Request], model_name: str) -> Reply:
        return MessageReply(requests[0], self.max_tokens, model_name)


def _text_block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


class MessageReply(Reply):
    keep_alive = named_event("ping")

    def __init__(self, request: Request, max_tokens: int, model: str) -> None:
        self._request, self._max_tokens = request, max_tokens
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._started = False
        self._index, self._open = -1, ""  # the block that is being streamed, and its type

    def whole(self, streams: Sequence[BaseStream]) -> Json:
        out = streams[0].result()
        content = [_text_block("thinking", out.reasoning)] if out.reasoning else []
        if out.text or not (content or out.tool_calls):
            content.append(_text_block("text", out.text))
        content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in out.tool_calls]
        return self._head | {"content": content, **self._ending(out), "usage": _usage(out)}

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        if not self._started:
            self._started = True
            usage = {"input_tokens": len(self._request.prompt), "output_tokens": 0}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield named_event("message_start", message=self._head | empty)
        for kind, text in (("thinking", chunk.reasoning), ("text", chunk.text)):
            if text:
                if kind != self._open:
                    yield self._next_block(_text_block(kind, ""))
                yield self._delta(kind, kind, text)
        for call in chunk.call_deltas:
            if call.id:
                yield self._next_block({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            if call.arguments:
                yield self._delta("input_json", "partial_json", call.arguments)

    def last_events(self, streams: Sequence[BaseStream]) -> str:
        out = streams[0].result()
        first = "" if self._open else self._next_block(_text_block("text", ""))
        ending = named_event("message_delta", delta=self._ending(out), usage=_usage(out))
        return first + self._block_end() + ending + named_event("message_stop")

    def error_events(self, error: ApiError) -> str:
        return named_event("error", error=error_object(error)["error"])

    def _delta(self, kind: str, field: str, text: str) -> str:
        """Nearly every token comes this way, so it builds no dict."""
        delta = f'{{"type":"{kind}_delta","{field}":{json.dumps(text)}}}'
        data = f'{{"type":"content_block_delta","index":{self._index},"delta":{delta}}}'
        return f"event: content_block_delta\ndata: {data}\n\n"

    def _next_block(self, block: Json) -> str:
        end = self._block_end()
        self._index, self._open = self._index + 1, block["type"]
        return end + named_event("content_block_start", index=self._index, content_block=block)

    def _block_end(self) -> str:
        signature = self._delta("signature", "signature", "") if self._open == "thinking" else ""
        return signature + named_event("content_block_stop", index=self._index) if self._open else ""

    def _ending(self, out: Generation) -> Json:
        request, reason, stop = self._request, "end_turn", None
        if out.finish_reason == "tool_calls":
            reason = "tool_use"
        elif out.finish_reason == "length" and len(out.tokens) < self._max_tokens:
            reason = "model_context_window_exceeded"
        elif out.finish_reason != "stop":
            reason = "max_tokens"
        elif request.stop and request.tokenizer and out.tokens[-1] not in request.stop_ids:
            written = request.tokenizer.decode(list(out.tokens))  # the text ends just before the one that matched
            stop = min((each for each in request.stop if (out.text + each).lstrip() in written), key=len, default=None)
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}


def _usage(out: Generation) -> Json:
    cache = {"cache_read_input_tokens": out.cached_tokens, "cache_creation_input_tokens": 0}
    return {"input_tokens": out.prompt_tokens - out.cached_tokens, **cache, "output_tokens": len(out.tokens)}


DIALECT = Dialect(
    routes={"/v1/messages": MessagesBody, "/v1/messages/count_tokens": CountBody},
    error=error_object,
    key_header="x-api-key",
    prefixes=("/v1/messages",),
)
