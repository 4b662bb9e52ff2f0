"""Time the calls and commands for apps, researchers and the shell, each on a small and a large input.

    python -m scripts.benchmarks.calls [--model ID] [--large TOKENS] [--transformers PYTHON] [calls] [beams] [commands]

Each row is the best of some runs, beside a plainer call that does the same work. The model runs in INT4, with ChatML as
its template. `--transformers` names a Python with torch, whose float32 beams are timed on as many threads.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import npgpt
from npgpt.checkpoints.hub import cache_root
from tests.support.chats import CHATML

RANDOM = np.random.default_rng(0)
THEIR_BEAMS = """
import sys, timeit, torch, transformers
name, (threads, prompt, tokens, repeats) = sys.argv[1], map(int, sys.argv[2:])
torch.set_num_threads(threads)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model.generation_config = transformers.GenerationConfig(num_beams=4, max_new_tokens=tokens, min_new_tokens=tokens)
print(min(timeit.repeat(lambda: model.generate(torch.randint(300, (1, prompt))), number=1, repeat=repeats + 1)))
"""


def best(call):
    return min(timeit.repeat(call, number=1, repeat=ARGUMENTS.repeats + 1))


def row(name, seconds, other="", baseline=None):
    beside = f"{seconds / baseline:8.2f} x {other} ({1e3 * baseline:.1f} ms)" if baseline else ""
    print(f"{name:<52}{1e3 * seconds:10.1f} ms{beside}", flush=True)


def ids(count):
    """New each time, so that no cached prefix helps."""
    return RANDOM.integers(3, 300, count).tolist()


def time_calls(model, size):
    def chat():
        return [{"role": "user", "content": f"{RANDOM.integers(10**6)}{' a' * (size // 2)}"}]

    async def streamed():
        return [chunk async for chunk in model.astream_chat(chat(), **short)]

    short = {"max_tokens": 16, "ignore_eos": True, "temperature": 0}
    states, steer = model.hidden_states(ids(size))[1], {1: np.ones(model.info.width)}
    baselines = {
        "chat": best(lambda: model.chat(chat(), **short)),
        "generate": best(lambda: model.generate(ids(size), **short)),
        "one token": best(lambda: model.generate(ids(size), max_tokens=1)),
        "logits": best(lambda: model.logits(ids(size))),
    }
    for name, baseline, call in (
        ("achat", "chat", lambda: asyncio.run(model.achat(chat(), **short))),
        ("astream_chat", "chat", lambda: asyncio.run(streamed())),
        ("chat_batch of 8", "chat", lambda: model.chat_batch([chat() for _ in range(8)], **short)),
        ("apply_chat_template", "chat", lambda: model.apply_chat_template(chat())),
        ("generate with steer", "generate", lambda: model.generate(ids(size), steer=steer, **short)),
        ("choose of 100 tokens", "one token", lambda: model.choose(ids(size), [ids(1) for _ in range(100)])),
        ("choose of 4 x 3 tokens", "one token", lambda: model.choose(ids(size), [ids(3) for _ in range(4)])),
        ("choose of 100 x 3 tokens", "one token", lambda: model.choose(ids(size), [ids(3) for _ in range(100)])),
        ("choose of 4 x 30 tokens", "one token", lambda: model.choose(ids(size), [ids(30) for _ in range(4)])),
        ("attentions", "logits", lambda: model.attentions(ids(size))),
        ("unembed", "logits", lambda: model.unembed(states)),
    ):
        row(f"{name}, {size} tokens", best(call), baseline, baselines[baseline])


def time_beams(model, size, tokens=32):
    name = f"4 beams of {tokens} tokens, after {size}"
    ours = best(lambda: model.beam_search(ids(size), 4, tokens, ignore_eos=True))
    row(
        name, ours, "greedy", best(lambda: model.generate(ids(size), max_tokens=tokens, temperature=0, ignore_eos=True))
    )
    if ARGUMENTS.transformers:
        settings = ARGUMENTS.model, model.info.threads, size, tokens, ARGUMENTS.repeats
        theirs = subprocess.check_output([ARGUMENTS.transformers, "-c", THEIR_BEAMS, *map(str, settings)])
        row(f"transformers' {name}", float(theirs), "npgpt's", ours)


def time_commands(folder, template):
    def run(*arguments, piped="", **environment):
        command = [sys.executable, "-m", "npgpt", *map(str, arguments)]
        subprocess.run(command, input=piped, text=True, capture_output=True, check=True, env=os.environ | environment)

    def resume(turns):
        pair = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
        (folder / "chat.json").write_text(json.dumps({"version": 1, "messages": pair * turns}))
        run("chat", "Why?", "--session", folder / "chat.json", *flags)

    def remove():
        (snapshot := folder / "hub" / "models--a--b" / "snapshots" / ("a" * 40)).mkdir(parents=True)
        (snapshot / "config.json").touch()
        run("remove", "a/b", "--yes", HF_HUB_CACHE=str(folder / "hub"))

    flags = "-m", ARGUMENTS.model, "--quant=int4", "--chat-template", template, "--max-tokens=1"
    completing = {"_NPGPT_COMPLETE": "bash_complete", "COMP_WORDS": "npgpt chat -m ", "COMP_CWORD": "3"}
    complete = [sys.executable, "-c", "from npgpt.cli import main; main(prog_name='npgpt')"]
    generate = best(lambda: run("generate", "Why?", *flags))
    for name, call in {
        "chat QUESTION": lambda: run("chat", "Why?", *flags),
        f"chat QUESTION, {ARGUMENTS.large} words piped": lambda: run(
            "chat", "Why?", *flags, piped=" a" * ARGUMENTS.large
        ),
        "chat --session of 1 turn": lambda: resume(1),
        "chat --session of 5,000 turns": lambda: resume(5000),
        "pull, of what is there": lambda: run("pull", ARGUMENTS.model, "--quant=int4"),
        "list, of an empty cache": lambda: run("list", HF_HUB_CACHE=str(folder / "none")),
        f"list, of {len(list(cache_root().glob('models--*')))} repositories": lambda: run("list"),
        "completion of -m": lambda: subprocess.run(
            complete, env=os.environ | completing, capture_output=True, check=True
        ),
        "remove": remove,
    }.items():
        row(name, best(call), "generate", generate)


def main():
    parts = ARGUMENTS.parts or ["calls", "beams", "commands"]
    with tempfile.TemporaryDirectory() as name:
        (template := Path(name, "chat.jinja")).write_text(CHATML)
        with npgpt.load(ARGUMENTS.model, quant="int4", chat_template=template, speculate=False) as model:
            print(model, f"on {model.info.threads} threads, {model.info.kernel_set}")
            for part, measure in ("calls", time_calls), ("beams", time_beams):
                for size in (16, ARGUMENTS.large) * (part in parts):
                    measure(model, size)
        if "commands" in parts:
            time_commands(Path(name), template)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="calls, beams or commands; by default, all")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--large", type=int, default=800, metavar="TOKENS")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--transformers", metavar="PYTHON")
    ARGUMENTS = parser.parse_args()
    main()
