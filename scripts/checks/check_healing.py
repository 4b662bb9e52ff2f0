"""With the cursor at every place in a Python file, count the right next characters, with and without `heal`.

python -m scripts.checks.check_healing [MODEL] [--file FILE] [--threads N]
"""

import argparse
from pathlib import Path

import npgpt

GAIN = 1.7  # that healing must bring
FILE = Path(__file__).parents[2] / "src/npgpt/system/progress.py"


def next_character(model, prompt, heal):
    with model.stream(prompt, heal=heal, temperature=0, max_tokens=16) as stream:
        return next((chunk.text[0] for chunk in stream if chunk.text), "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-410m")
    parser.add_argument("--file", type=Path, default=FILE)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    text = arguments.file.read_text()
    places = range(1, len(text))
    with npgpt.load(arguments.model, threads=arguments.threads, speculate=False) as model:
        plain, healed = (
            sum(next_character(model, text[:place], heal) == text[place] for place in places) for heal in (False, True)
        )
    print(f"{len(places)} places: {plain / len(places):.1%} right, and {healed / len(places):.1%} healed")
    print(f"{healed / plain:.2f} times as often; {GAIN} is wanted")
    raise SystemExit(healed < GAIN * plain)


if __name__ == "__main__":
    main()
