"""Checks tool calls and reasoning against models' real chat templates, such as those in llama.cpp's models/templates.

    python scripts/checks/check_tool_formats.py FOLDER

Each template writes a call itself. npgpt's grammar must allow that text, with the markers as plain text and as special
tokens, and its parser must read the call back. A template with no known format must take the plain prompt.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from npgpt.errors import NpgptError
from npgpt.text.chat import ChatTemplate
from npgpt.text.reply_parser import ReplyParser
from npgpt.text.tools import check_tools
from tests.text.tool_cases import WEATHER, allows, tiny_tokenizer

OWN_FORMAT = ("Qwen2.5", "Qwen3-0", "QwQ", "meta-llama", "istral-", "gpt-oss")  # these must not get the plain prompt
ARGUMENTS = {"city": 'Sao "Paulo" </tool_call>', "days": 3}
QUESTION = {"role": "user", "content": "What is the weather?"}
CALL = {
    "id": "call_0123456789",
    "type": "function",
    "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)},
}
ANSWER = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": "Sunny"}
NAMES = {"bos_token": "<s>", "eos_token": "</s>"}
ENDS = ("<|im_end|>", "<|eot_id|>", "</s>", "<|call|>", "<|end_of_text|>", "<sep>")


def check(path):
    template, tools = ChatTemplate(path.read_text("utf-8"), NAMES), check_tools([WEATHER], "auto")
    prompt = template.prompt([QUESTION], tools)
    assert WEATHER["function"]["description"] in prompt.text, "the prompt lacks the tool"
    later = template.prompt([QUESTION, ANSWER, RESULT], tools).text
    assert "Sunny" in later and "Paulo" in later, "the history lacks the call or its result"
    calls = prompt.reply_format.calls
    if not template._own_call_format:  # noqa: SLF001
        assert not any(name in path.name for name in OWN_FORMAT), "its own format was not recognised"
        return "its own prompt" if template.describes_tools else "plain prompt"

    turn = later[later.rindex(QUESTION["content"]) :]
    reply = turn[min(turn.index(start) for start in (calls.marker, '{"name"', " to=") if start and start in turn) :]
    reply = reply[: min(reply.index(end) for end in ENDS if end in reply)].rstrip()
    if prompt.reply_format.first == "reasoning":
        reply = f"Hm.{prompt.reply_format.reasoning.closing}\n\n{reply}"
    parsed = ReplyParser(prompt.reply_format).finish(reply, None)
    assert [(call.name, call.arguments) for call in parsed.tool_calls] == [("weather", ARGUMENTS)], reply
    assert not parsed.text, parsed.text
    for special in (False, True):
        text = reply.replace(" </tool_call>", "") if special else reply  # a special token can't be in a string
        assert allows(tiny_tokenizer(special), prompt.reply_format, tools, text), f"the grammar refuses {text!r}"
    return f"its own format: {reply[:40]!r}"


def main(folder):
    failed = 0
    for path in sorted(Path(folder).glob("*.jinja")):
        try:
            ChatTemplate(path.read_text("utf-8"), NAMES).render([QUESTION, RESULT | {"role": "assistant"}, QUESTION])
        except NpgptError as error:
            print(f"{path.stem:60} skipped, as plain chat fails: {error}")
            continue
        try:
            print(f"{path.stem:60} {check(path)}")
        except (AssertionError, NpgptError, ValueError) as error:
            failed += 1
            print(f"{path.stem:60} FAILED: {error}")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
