"""Decode in INT4 with speculation and without, and optionally llama.cpp on the same prompts.

    python -m scripts.benchmarks.speculation [--cases NAME...] [--llama PATH]
    python -m scripts.benchmarks.speculation --each --cases varied --tokens 48

PATH is llama.cpp's `llama-speculative-simple`, built for this CPU. It tries several kinds of speculation on a case's
first prompt, and keeps the fastest. The two npgpt models take turns every few tokens, so that drift affects both alike.
"""

import argparse
import re
import subprocess
import sys
import time
import tomllib
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import npgpt
from npgpt.system.host import default_threads
from scripts.benchmarks.models import MODELS, model_files
from scripts.benchmarks.random_codes import GEOMETRIES
from scripts.benchmarks.speed import processor

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURN = 16  # tokens
LLAMA_PLAIN = "--spec-type ngram-simple --spec-ngram-simple-size-n 1000"  # it needs some type, and this never drafts


class Case(NamedTuple):
    model: str
    work: str
    temperature: float
    draft: str | None = None
    sequences: int = 1
    top_k: int = 0


CASES = {
    "edit": Case("SmolLM2-1.7B", "edit", 0),
    "summarise": Case("SmolLM2-1.7B", "summarise", 0),
    "chat": Case("SmolLM2-1.7B", "chat", 0, DRAFT),
    "varied": Case("SmolLM2-1.7B", "varied", 0, DRAFT),
    "varied-sampled": Case("SmolLM2-1.7B", "varied", 0.8, DRAFT),
    "chat-sampled": Case("SmolLM2-1.7B", "chat", 0.8, DRAFT),
    # Random weights. Without top_k, the model and its head would draw the same tokens from the same random numbers.
    "head-misses": Case("Qwen3.5-0.8B", "random", 100, top_k=40),
}
for name in "gpt2", "SmolLM2-360M":  # here drafts mostly miss, and should cost nothing
    CASES |= {
        f"{name}-prose": Case(name, "prose", 0.8),
        f"{name}-random": Case(name, "random", 100),
        f"{name}-16": Case(name, "prose", 0.8, sequences=16),
    }


@cache
def load(model, draft, speculate):
    path = model_files(model, ["int4"])[0] if model in GEOMETRIES else MODELS.get(model, model)
    return npgpt.load(path, quant="int4", draft=draft, speculate=speculate, kv_memory="1GB")


def prompts_of(case):
    if case.work == "random":
        return np.random.default_rng(0).integers(100, 20_000, (3, 64)).tolist()
    if case.work == "prose":
        return PROMPTS["prose"]
    template = load(case.model, None, False).runtime.prompter.chat_template
    return [template.prompt([{"role": "user", "content": text}]).text for text in PROMPTS[case.work]]


def race(case, prompt, tokens, seed):
    """Seconds without and with speculation for the same tokens after the first, and the results with it."""
    options = {"max_tokens": tokens, "temperature": case.temperature, "ignore_eos": case.work in ("prose", "random")}
    options["top_k"] = case.top_k
    sides = []
    for model in load(case.model, None, False), load(case.model, case.draft, True):
        sides.append([model.stream(prompt, seed=seed + n, **options) for n in range(case.sequences)])
        for stream in sides[-1]:
            next(stream)
    seconds, order = [0.0, 0.0], [0, 1]
    for _ in range(0, tokens, TURN):
        order.reverse()
        for side in order:
            time.sleep(0.01)  # the other model's threads stop spinning
            start = time.perf_counter()
            for stream in sides[side]:
                list(islice(stream, TURN))
            seconds[side] += time.perf_counter() - start
    plain, drafted = ([stream.result() for stream in streams] for streams in sides)
    if plain != drafted:
        sys.exit("speculation changed an output")
    return seconds, drafted


def prefill_ratio(case, rounds):
    """How much faster a new prompt of 512 tokens gives its first token with speculation."""
    models = load(case.model, None, False), load(case.model, case.draft, True)
    draw, ratios = np.random.default_rng(1), []
    for number in range(2 * rounds + 1):
        prompt, times = draw.integers(100, 20_000, 512).tolist(), [0, 0]
        for side in number % 2, 1 - number % 2:
            time.sleep(0.01)
            start = time.perf_counter()
            with models[side].stream(prompt) as stream:
                next(stream)
                times[side] = time.perf_counter() - start
        ratios.append(times[0] / times[1])
    return np.median(ratios)


def repeated_share(tokens):
    """The share of a text's runs of 12 tokens that it has had before: near 1 if it loops."""
    runs = [tuple(tokens[at : at + 12]) for at in range(len(tokens) - 11)]
    return 1 - len(set(runs)) / len(runs) if runs else 0


def gguf(model, kind):
    return model_files(model, [kind])[0]


def llama_settings(case):
    if case.draft:
        shared = "--spec-type draft-simple --spec-draft-n-max {} --spec-draft-p-min {} -md {}"
        shared += " --spec-draft-sampling probabilistic" if case.temperature else ""
        return [shared.format(*each, gguf(case.draft, "Q4_0")) for each in ((3, 0), (3, 0.5), (7, 0.5), (7, 0.75))]
    simple = "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
    hashed = "--spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 7"
    return [*(simple.format(*each) for each in ((2, 3), (3, 7), (4, 15))), hashed]


def run_llama(program, case, prompt, tokens, setting):
    """The tokens that llama.cpp decodes, and the seconds that it takes."""
    sampling = f"--temp {case.temperature} --top-p 0.95 --top-k 0 --min-p 0 --seed 0"
    flags = f"-c 2048 -t {default_threads()} -n {tokens} {sampling} {setting} --no-escape".split()
    arguments = [program, "-m", gguf(MODELS[case.model], "Q4_0"), "-p", prompt, *flags]
    done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=True)
    return np.array(re.search(r"decoded +(\d+) tokens in +([\d.]+) seconds", done.stderr).groups(), float)


def measure(case, options):
    prompts, seconds, outputs = prompts_of(case), np.zeros(2), []
    peer = {LLAMA_PLAIN: np.zeros(2)} if options.llama and case.model == "SmolLM2-1.7B" else {}
    if peer:
        trials = {each: run_llama(options.llama, case, prompts[0], 96, each) for each in llama_settings(case)}
        peer[max(trials, key=lambda each: np.divide(*trials[each]))] = np.zeros(2)
        print("llama.cpp's best:", list(peer)[-1], file=sys.stderr)
    for number, prompt in enumerate(prompts * options.rounds):
        spent, results = race(case, prompt, options.tokens // (4 if case.sequences > 1 else 1), 100 * number)
        seconds += spent
        outputs += results
        for setting, total in peer.items():
            total += run_llama(options.llama, case, prompt, options.tokens, setting)
    tokens = sum(len(out.tokens) - 1 for out in outputs)
    drafted, accepted = (sum(getattr(out, field) for out in outputs) for field in ("drafted_tokens", "accepted_tokens"))
    return [
        *(f"{rate:.1f}" for rate in tokens / seconds),
        f"**{seconds[0] / seconds[1]:.2f}**",
        f"{accepted} of {drafted}",
        f"{max(repeated_share(out.tokens) for out in outputs):.0%}",
        *(f"{np.divide(*total):.1f}" for total in peer.values()),
    ]


def measure_each(name, case, options):
    """Print each prompt's own ratio, since a mean would hide one on which drafting fails."""
    prompts, ratios = prompts_of(case), []
    race(case, prompts[0], TURN, 0)  # the first steps touch the weights
    print(f"\n| {name} | tokens | ratio | guesses kept |\n|---|--:|--:|--:|")
    for number, (text, prompt) in enumerate(zip(PROMPTS[case.work], prompts, strict=True)):
        races = [race(case, prompt, options.tokens, 100 * number) for _ in range(options.rounds)]
        ratios.append(np.median([np.divide(*seconds) for seconds, _ in races]))
        (out,) = races[0][1]
        kept = f"{out.accepted_tokens} of {out.drafted_tokens}"
        print(f"| {text.splitlines()[0]:.50} | {len(out.tokens)} | {ratios[-1]:.2f} | {kept} |", flush=True)
    print(f"\nThe least is {min(ratios):.2f}, and the median {np.median(ratios):.2f}, on {processor()}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--llama", metavar="PATH")
    parser.add_argument("--each", action="store_true", help="give the ratio of each prompt")
    parser.add_argument("--model", help="a Hub id or a folder, in place of each case's own")
    options = parser.parse_args()
    cases = {name: CASES[name]._replace(model=options.model or CASES[name].model) for name in options.cases}
    if options.each:
        if options.llama or any(case.work not in PROMPTS or case.sequences > 1 for case in cases.values()):
            parser.error("--each is for --cases with one text prompt at a time, and without --llama")
        for name, case in cases.items():
            measure_each(name, case, options)
        return
    print("| case | plain | speculating | ratio | guesses kept | most repetition | llama.cpp, plain | at its best |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, case in cases.items():
        print(f"| {name} | {' | '.join(measure(case, options))} |", flush=True)
    if case := cases.get("head-misses"):
        print(f"\nWith a head that misses, prefill's ratio is {prefill_ratio(case, options.rounds):.2f}.")
    print(f"\nTokens a second, on {processor()}.")


if __name__ == "__main__":
    main()
