"""Answers /tokenize and /detokenize, as vLLM does."""

import asyncio

from pydantic import Field

from npgpt.model import Model
from npgpt.server.bodies import Body, Messages, TemplateOptions, ToolList
from npgpt.server.errors import ApiError
from npgpt.server.wire import Wire
from npgpt.text.tokenizer import Tokenizer
from npgpt.text.tools import check_tools


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default to a prompt, and not to messages, whose template has its own
    messages: Messages | None = None
    tools: ToolList = []
    add_generation_prompt: bool = True
    chat_template_kwargs: TemplateOptions = {}


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)


async def tokenize(model: Model, body: TokenizeBody, wire: Wire) -> None:
    def work() -> list[int]:
        if (body.prompt is None) == (body.messages is None):
            raise ApiError('give either "prompt" or "messages"')
        tokenizer, prompter = _tokenizer(model), model.runtime.prompter
        if body.prompt is not None:
            bare = body.add_special_tokens is False
            return (
                tokenizer.encode(body.prompt, add_special_tokens=False)
                if bare
                else tokenizer.encode_document(body.prompt)
            )
        messages = [message.for_template() for message in body.messages or ()]
        options = {"add_generation_prompt": body.add_generation_prompt} | body.chat_template_kwargs
        conversation = prompter.chat_template.conversation(messages, check_tools(body.tools, None), options)
        _, ids, _ = prompter.encode_chat(conversation, any_length=True)
        return [*tokenizer.prepended, *ids, *tokenizer.appended] if body.add_special_tokens else ids

    tokens = await asyncio.to_thread(work)
    await wire.write_json(
        {"count": len(tokens), "max_model_len": model.runtime.engine.limits.longest, "tokens": tokens}
    )


async def detokenize(model: Model, body: DetokenizeBody, wire: Wire) -> None:
    text = await asyncio.to_thread(_tokenizer(model).decode, body.tokens)
    await wire.write_json({"prompt": text})


def _tokenizer(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise ApiError("this model has no tokenizer files")
    return model.tokenizer
