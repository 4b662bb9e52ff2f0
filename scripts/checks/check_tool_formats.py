"""Checks tool calls and reasoning against models' real chat templates, such as those in llama.cpp's models/templates.

    python scripts/checks/check_tool_formats.py FOLDER [TRANSFORMERS_PYTHON]

Each template writes a call itself. npgpt's grammar must allow that text, with the markers as plain text and as special
tokens, and its parser must read the call back. A template with no known format must take the plain prompt.
With a Python that has transformers, the prompt for tools, calls and results must also be the one that it renders.
"""

import json
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from npgpt.errors import NpgptError
from npgpt.text.chat import ChatTemplate
from npgpt.text.reply_parser import HERMES, PLAIN, ReplyParser, ToolCall
from npgpt.text.tools import check_tools
from tests.text.tool_cases import WEATHER, allows, tiny_tokenizer

OWN_FORMAT = (  # these must not get the plain prompt
    *("Qwen2.5", "Qwen3-0", "QwQ", "meta-llama", "istral-", "gpt-oss"),
    *("Qwen3.5", "Qwen3-Coder", "LFM", "gemma-4", "granite", "Olmo-3"),
)
ARGUMENTS = {"city": 'Sao "Paulo" </tool_call>', "days": 3}
QUESTION = {"role": "user", "content": "What is the weather?"}
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "weather", "arguments": ARGUMENTS},
}
ANSWER = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": "Sunny"}
NAMES = {"bos_token": "<s>", "eos_token": "</s>"}
HISTORY = [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER, RESULT]
ENDS = ("<|im_end|>", "<|eot_id|>", "</s>", "<|call|>", "<|end_of_text|>", "<sep>", "<|tool_response>", "<turn|>")
RENDER = """
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template as render
cases, tools, names = json.load(sys.stdin)
texts = [render([m], tools, chat_template=source, add_generation_prompt=True, **names)[0][0] for source, m in cases]
print(json.dumps(texts))
"""


def check(path, prompts):
    """`prompts` gets the template's source, the messages that it is given, and npgpt's prompt."""
    template, tools = ChatTemplate(path.read_text("utf-8"), NAMES), check_tools([WEATHER], "auto")
    prompt = template.prompt([QUESTION], tools)
    assert WEATHER["function"]["description"] in prompt.text, "the prompt lacks the tool"
    later = template.prompt(HISTORY, tools).text
    assert "Sunny" in later and "Paulo" in later, "the history lacks the call or its result"
    calls = prompt.reply_format.calls
    writes_calls = template._own_call_format is not None  # noqa: SLF001
    if not writes_calls and calls in (HERMES, PLAIN):
        assert not any(name in path.name for name in OWN_FORMAT), "its own format was not recognised"
        return "its own prompt" if template.call_format else "plain prompt"

    as_text = {"role": "assistant", "content": calls.write([ToolCall("", "weather", ARGUMENTS)])}
    prompts[path.stem] = path.read_text("utf-8"), HISTORY if writes_calls else [*HISTORY[:2], as_text, RESULT], later
    turn = later[later.rindex(QUESTION["content"]) :]
    reply = turn[min(turn.index(start) for start in (calls.marker, '{"name"', " to=") if start and start in turn) :]
    reply = reply[: min(reply.index(end) for end in ENDS if end in reply)].rstrip()
    reply = reply.replace('="Sao "Paulo"', r'="Sao \"Paulo\"')  # LFM2.5-VL's template escapes nothing
    if prompt.reply_format.first == "reasoning":
        reply = f"Hm.{prompt.reply_format.reasoning.closing}\n\n{reply}"
    parsed = ReplyParser(prompt.reply_format).finish(reply, None)
    assert [(call.name, call.arguments) for call in parsed.tool_calls] == [("weather", ARGUMENTS)], reply
    assert not parsed.text, parsed.text
    for special in (False, True):
        text = reply.replace(" </tool_call>", "") if special else reply  # a special token can't be in a string
        assert allows(tiny_tokenizer(special), prompt.reply_format, tools, text), f"the grammar refuses {text!r}"
    return f"its own format: {reply[:40]!r}"


def main(folder, transformers_python=None):
    failed, prompts = 0, {}
    for path in sorted(Path(folder).glob("*.jinja")):
        try:
            ChatTemplate(path.read_text("utf-8"), NAMES).prompt([QUESTION, RESULT | {"role": "assistant"}, QUESTION])
        except NpgptError as error:
            print(f"{path.stem:60} skipped, as plain chat fails: {error}")
            continue
        try:
            print(f"{path.stem:60} {check(path, prompts)}")
        except (AssertionError, NpgptError, ValueError) as error:
            failed += 1
            print(f"{path.stem:60} FAILED: {error}")
    if transformers_python:
        given = json.dumps([[case[:2] for case in prompts.values()], [WEATHER], NAMES]).encode()
        expected = json.loads(subprocess.check_output([transformers_python, "-c", RENDER], input=given))
        wrong = [name for (name, case), text in zip(prompts.items(), expected, strict=True) if case[2] != text]
        print(f"{len(prompts) - len(wrong)} of {len(prompts)} prompts are transformers'", *wrong)
        failed += len(wrong)
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
