"""Measure every figure that the README gives, and write them there, with the manual's tables that they come from.

    python -m scripts.benchmarks.readme WIKITEXT.txt

It needs llama.cpp's `llama-quantize` and `llama-imatrix` on the path. A first run makes each engine's files,
which takes about an hour on two cores.
"""

import sys
from statistics import median

from scripts.benchmarks import quality, speed
from scripts.benchmarks.environments import DOCS, write_between_marks
from scripts.benchmarks.peers.worker import PREFILLS, TURN

README = DOCS.parent / "README.md"
MODELS = "SmolLM2-360M", "SmolLM2-1.7B"
WAITS = {  # a row's title, and the tokens that are read
    "prefill": ("first token of a 512-token prompt", PREFILLS["prefill"]),
    "long-prefill": ("first token of a 4,096-token prompt", PREFILLS["long-prefill"]),
    "turn": ("first token of a later turn", TURN),
}
RATES = {"decode": "tokens a second", "batch": "tokens a second, 16 sequences"}


def speed_table(results):
    measured = {(result["case"].removesuffix(":int4"), result["workload"]): result for result in results}
    lines = ["| | model | npgpt | llama.cpp | OpenVINO | npgpt's lead |", "|---|---|--:|--:|--:|--:|"]
    for workload in (*WAITS, *RATES):
        for model in (model for model in MODELS if (model, workload) in measured):
            result = measured[model, workload]
            rates = [median(result["rates"][engine]) for engine in ("npgpt", *speed.PEERS)]
            if workload in WAITS:
                title, tokens = WAITS[workload]
                cells = [f"{tokens / rate:.2f} s" for rate in rates]
            else:
                title, cells = RATES[workload], [f"{rate:.0f}" for rate in rates]
            lines.append(f"| {title} | {model} | {' | '.join(cells)} | **{speed.ratio(result, speed.PEERS):.1f} ×** |")
    return "\n".join([*lines, "", f"Measured on {results[0]['threads']} cores of an {speed.processor()}."])


def main(text):
    write_between_marks(README, "speed", speed_table(speed.main(["--write"])))
    divergences = quality.main([text, "--write"])
    shown = {model: divergences[f"{model}-Instruct"] for model in MODELS}
    write_between_marks(README, "quality", quality.table(shown, quality.FORMATS))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(sys.argv[1])
