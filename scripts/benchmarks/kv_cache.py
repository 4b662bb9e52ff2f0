"""What the int8 KV cache costs an INT4 model at its full context, up to 8,192 tokens, beside the float16 cache.

    python -m scripts.benchmarks.kv_cache PROSE.txt [--code FILE] [--models ID...] [--context N] [--windows N]

The KL is from the model as published, over the last 512 tokens of each window. For recall, facts are planted at the
start of each window of prose, and the model must complete each one at its end.
"""

import argparse
from contextlib import ExitStack

import numpy as np

import npgpt
from npgpt.system.files import read_text
from scripts.benchmarks.quality import divergences

MODELS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
CACHES = "float16", "int8"
LAST = 512
FACTS = {
    "Captain Orlik's parrot is called": "Biscuit",
    "The password of the Zenda vault is": "marmalade",
    "Professor Quill hid the golden key inside the": "piano",
    "The favourite fruit of Mrs Tibbet is the": "apricot",
    "Doctor Vanbrugh was born in the city of": "Lisbon",
    "The mascot of the Fenwick rowing club is a": "badger",
    "Aunt Philippa painted her bicycle": "purple",
    "The old lighthouse keeper Jorn plays the": "trumpet",
}
QUESTION_ROOM = 32  # tokens


def windows_of(model, file, count, length):
    ids = model.tokenizer.encode(read_text(file))
    if len(ids) < count * length:
        raise SystemExit(f"{file} has {len(ids):,} tokens, and {count} windows need {count * length:,}")
    return np.reshape(ids[: count * length], (count, length))


def recalled(model, windows, facts):
    """Count the facts that the model completes rightly. A window's questions share its cached prefix."""
    right, answers = 0, dict(list(FACTS.items())[:facts])
    planted = model.tokenizer.encode("".join(f"{question} {answer}.\n" for question, answer in answers.items()))
    for window in windows:
        prompt = [*planted, *window.tolist()][: len(window) - QUESTION_ROOM]
        for question, answer in answers.items():
            asked = prompt + model.tokenizer.encode(f"\n{question}", add_special_tokens=False)
            right += answer in model.generate(asked, max_tokens=6, temperature=0).text
    return right


def measure(name, options):
    with ExitStack() as stack:
        exact = stack.enter_context(npgpt.load(name))
        rounded = {kind: stack.enter_context(npgpt.load(name, quant="int4", kv_cache=kind)) for kind in CACHES}
        length = min(exact.info.context_length, options.context)
        prose, code = (windows_of(exact, file, options.windows, length) for file in (options.prose, options.code))
        check = rounded["int8"].runtime.engine.backend.weights.cache_check
        verdict = f"{check.kl:.4f}: {'int8' if check.harmless else 'float16'}" if check else "none: float16"
        cells = [name.rpartition("/")[2], f"{length:,}", verdict]
        for windows in prose, code:
            kl = divergences(exact, rounded, windows, last=LAST)
            cells.append(f"{kl['float16']:.4f} {kl['int8'] - kl['float16']:+.4f}")
        asked = options.windows * options.facts
        return cells + [f"{recalled(model, prose, options.facts)} of {asked}" for model in rounded.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prose")
    parser.add_argument("--code", default=argparse.__file__, help="by default, Python's argparse.py")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--context", type=int, default=8192, help="at most")
    parser.add_argument("--windows", type=int, default=2, help="of each text")
    parser.add_argument("--facts", type=int, choices=range(1, len(FACTS) + 1), default=8, help="in each window")
    options = parser.parse_args()
    print("| model | context | the check | KL on prose, and what int8 adds | on code | recall: float16 | int8 |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for name in options.models:
        print(f"| {' | '.join(measure(name, options))} |", flush=True)


if __name__ == "__main__":
    main()
