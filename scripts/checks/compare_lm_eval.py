"""Runs lm-evaluation-harness through `npgpt serve` and through its own transformers backend, and compares them.

    python -m scripts.checks.compare_lm_eval [-m MODEL] [flags of `npgpt serve`]

The harness needs an environment of its own:

    python -m venv ~/.cache/npgpt-peers/lm-eval
    ~/.cache/npgpt-peers/lm-eval/bin/pip install torch "lm-eval[api,hf]"
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.server_process import serve

TOLERANCE = 1e-3

# The right ending comes first.
QUESTIONS = [
    ("The capital of France is", "Paris", "a large salmon", "Canberra"),
    ("One, two, three, four,", "five", "nineteen", "purple"),
    ("She unlocked the door with her", "key", "breakfast", "long division"),
    ("Water freezes when it gets", "cold enough", "a promotion", "louder"),
    ("def add(a, b):\n    return a", "+ b", "while True:", "import os"),
    ("The café's crème brûlée was", "délicieuse", "a steam engine", "Tuesday"),
    ("In Japanese, Tokyo is written", "東京", "🙂🙂", "1234567"),
    ("The United States of", "America", "Biscuit", "the the the"),
    ("The ferry left at dawn, and the gulls followed it out. " * 12 + "The ferry left at", "dawn", "noon", "last"),
    ("Thank you very", "much", "chair", "seldom indeed"),
]


def write_tasks(folder):
    """A multiple-choice task, and a perplexity task over the same text."""
    rows = [{"question": question, "endings": endings} for question, *endings in QUESTIONS]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
    tasks = {
        "endings": (
            "multiple_choice",
            "acc",
            {"doc_to_text": "question", "doc_to_choice": "endings", "doc_to_target": 0},
        ),
        "prose": ("loglikelihood_rolling", "bits_per_byte", {"doc_to_text": "", "doc_to_target": "question"}),
    }
    for name, (kind, metric, fields) in tasks.items():
        task = {"task": name, "test_split": "test", "output_type": kind, "metric_list": [{"metric": metric}]}
        (folder / f"{name}.yaml").write_text(json.dumps(task | data | fields))
    return list(tasks)


def evaluate(python, folder, tasks, backend, arguments):
    """(log-likelihood, whether it is the greedy text) of every request."""
    output = folder / backend
    command = [python, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--tasks", ",".join(tasks)]
    command += [
        "--include_path",
        folder,
        "--batch_size",
        "4",
        "--device",
        "cpu",
        "--log_samples",
        "--output_path",
        output,
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    run = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr[-3000:])
    answers = []
    for task in tasks:
        (path,) = output.rglob(f"samples_{task}_*.jsonl")
        for sample in sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda sample: sample["doc_id"]):
            for answer in sample["filtered_resps"]:
                value, greedy = answer if isinstance(answer, list) else (answer, None)
                answers.append((float(value), str(greedy)))
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", default="distilbert/distilgpt2")
    parser.add_argument("--python", default=Path.home() / ".cache/npgpt-peers/lm-eval/bin/python")
    args, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as name:
        tasks = write_tasks(folder := Path(name))
        with serve(args.model, *flags) as server:
            arguments = f"model={args.model},base_url={server.url}/completions,max_length=1024"
            ours = evaluate(args.python, folder, tasks, "local-completions", arguments)
        # The model is float32. torch's float32 softmax is not exact enough: on a long text, it alone is off by 1e-3.
        arguments = f"pretrained={args.model},dtype=float32,softmax_dtype=float64"
        theirs = evaluate(args.python, folder, tasks, "hf", arguments)

    pairs = list(zip(ours, theirs, strict=True))
    gap = max(abs(mine[0] - reference[0]) for mine, reference in pairs)
    disputed = sum(mine[1] != reference[1] for mine, reference in pairs)
    greedy = sum(reference[1] == "True" for reference in theirs)
    print(f"{len(pairs)} log-likelihoods differ by at most {gap:.1e}; {greedy} are greedy, and {disputed} flags differ")
    if gap > TOLERANCE or disputed:
        sys.exit("the two backends disagree")


if __name__ == "__main__":
    main()
