"""Samples replies with tool_choice="required", and checks each call against its tool's schema with jsonschema.

    python -m scripts.checks.check_required_calls [-m MODEL] [--quant int4] [--temperature 1 --top-p 1]

At least nine in ten must end within 256 tokens, and all calls of those must be valid.
"""

import argparse
import sys
from collections import Counter

import jsonschema

import npgpt
from tests.text.tool_cases import SWITCH, WEATHER, tool

REPLIES = 200
TEXT = {"type": "string"}
ITEM = {"type": "object", "properties": {"name": TEXT, "count": {"type": "integer"}}, "required": ["name", "count"]}
TOOLS = [
    WEATHER,
    SWITCH,
    tool("send_email", "Send an email.", ["to", "subject"], to=TEXT, subject=TEXT, body=TEXT),
    tool("convert", "Convert a length.", ["value", "unit"], value={"type": "number"}, unit={"enum": ["km", "miles"]}),
    tool("order", "Order groceries.", ["items"], items={"type": "array", "items": ITEM}),
]
QUESTIONS = [
    "What will the weather be in Oslo for the next 3 days?",
    "Turn the light off.",
    "Email ann@example.com that I will be late.",
    "How many miles is 42 km?",
    "Buy two apples and a loaf of bread.",
    "Tell me a story.",  # no tool suits the last three
    "Hello!",
    "Who wrote Hamlet?",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--top-p", type=float)
    args = parser.parse_args()
    options = {"tools": TOOLS, "tool_choice": "required", "temperature": args.temperature, "top_p": args.top_p}
    with npgpt.load(args.model, quant=args.quant, threads=args.threads) as model:
        conversations = [[{"role": "user", "content": QUESTIONS[n % len(QUESTIONS)]}] for n in range(REPLIES)]
        streams = [model.stream_chat(each, seed=n, max_tokens=256, **options) for n, each in enumerate(conversations)]
        streamed = [[call for chunk in stream for call in chunk.tool_calls] for stream in streams]
        outs = [stream.result() for stream in streams]
    assert streamed == [out.tool_calls for out in outs]
    ended = [out for out in outs if out.finish_reason != "length"]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    for out in ended:
        assert out.finish_reason == "tool_calls" and not out.text, out
        for call in out.tool_calls:
            jsonschema.validate(call.arguments, schemas[call.name])
    counts = dict(sorted(Counter(len(out.tool_calls) for out in ended).items()))
    print(f"{len(ended)} of {REPLIES} ended, and all their calls are valid; replies by number of calls: {counts}")
    return len(ended) < 0.9 * REPLIES


if __name__ == "__main__":
    sys.exit(main())
