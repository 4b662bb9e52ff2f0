"""Tools, and a tokenizer with every format's markers, for the tests of tool calls and the scripts that check them."""

import functools
import json

import numpy as np

from npgpt.text.constraints import Constraints
from npgpt.text.notation import JSON
from npgpt.text.reply_parser import CALL_FORMATS
from npgpt.text.tokenizer import Tokenizer
from tests.support.tiny import TINY

MARKERS = (
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("[THINK]", "[/THINK]", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|turn>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<function_calls>", "</function_calls>"),
)
END = 0
JSON_FORMATS = [each for each in CALL_FORMATS if each.notation == JSON]


def tool(name, description, required, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = tool(
    "weather", "Get the forecast for a city.", ["city"], city={"type": "string"}, days={"type": "integer", "minimum": 1}
)
SWITCH = tool("switch", "Turn it on or off.", ["on"], on={"type": "boolean"})


@functools.cache
def tiny_tokenizer(special):
    """With `special`, each marker is a special token. Without, it takes several ordinary ones."""
    definition = json.loads((TINY / "llama" / "tokenizer.json").read_text("utf-8"))
    size, like = len(definition["model"]["vocab"]), definition["added_tokens"][0]
    if special:
        definition["added_tokens"] += [like | {"id": size + n, "content": text} for n, text in enumerate(MARKERS)]
    return Tokenizer(json.dumps(definition))


@functools.cache
def constraints_of(tokenizer):
    return Constraints(tokenizer, tokenizer.vocab_size, [END])


def allows(tokenizer, reply_format, tools, reply, **pattern):
    """Whether a model could write this reply, and end it there."""
    matcher = constraints_of(tokenizer).compile(reply_format, tools, **pattern).matcher()
    for token in [*tokenizer.encode(reply, add_special_tokens=False), END]:
        if matcher.done:
            return token == END
        logits = np.zeros(tokenizer.vocab_size, np.float32)
        matcher.mask(logits)
        if logits[token]:
            return False
        matcher.accept(token)
    return True
