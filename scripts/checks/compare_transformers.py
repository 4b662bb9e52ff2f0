"""Compare npgpt with transformers in float32 on real weights: mean KL divergence and greedy tokens, on both backends.

    python -m scripts.checks.compare_transformers --reference-python ENV/bin/python [MODEL ...]

ENV has torch and transformers. With --sample, it writes a few of one model's logits for the download test.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODELS = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-410m",
    "EleutherAI/gpt-neo-125m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
TEXT = """The lighthouse stood on a rock two miles from the shore, and for most of the winter no boat could reach it.
Its keeper wrote down the wind, the pressure and the height of the waves four times a day. In 1887 he counted 212 days
of fog. When the supply boat came at last in March, he handed over the books, asked for more oil and a new kettle, and
then, to the surprise of the crew, he"""
NEW_TOKENS = 24
MOST_KL = 1e-6


def reference(model, ids_file, output):
    """Runs in the other environment."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    ids = fed = torch.from_numpy(np.load(ids_file))[None]
    cache, logits = None, []
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            step = network(fed, past_key_values=cache, use_cache=True)
            cache, fed = step.past_key_values, step.logits[:, -1:].argmax(-1)
            ids = torch.cat([ids, fed], 1)
            logits.append(step.logits[0])
    np.savez(output, ids=ids[0].numpy(), logits=torch.cat(logits).numpy())


def run_reference(python, model, prompt):
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "prompt.npy"), Path(folder, "reference.npz")
        np.save(files[0], np.array(prompt, np.int64))
        subprocess.run([python, "-m", __spec__.name, "--as-reference", model, *files], check=True)
        with np.load(files[1]) as saved:
            return saved["ids"].tolist(), saved["logits"]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def write_sample(path, name, prompt, ids, logits):
    rows, columns = [0, 31, 32, len(prompt) - 1], [0, 13, 262, 9999, logits.shape[1] - 1]
    sample = {"model": name, "text": TEXT, "prompt": prompt, "greedy": ids[len(prompt) :], "rows": rows}
    sample |= {"columns": columns, "logits": logits[np.ix_(rows, columns)].astype(float).round(4).tolist()}
    path.write_text(json.dumps(sample) + "\n")


def compare(name, arguments):
    import npgpt
    from npgpt.binding.spec import open_spec
    from npgpt.text.tokenizer import load_tokenizer

    prompt = load_tokenizer(open_spec(name).metadata_files).encode(TEXT * arguments.repeats)
    ids, logits = run_reference(arguments.reference_python, name, prompt)  # first, so that the two don't share memory
    agreed = True
    for backend in arguments.backends:
        with npgpt.load(name, backend=backend) as model:
            ours, theirs = log_softmax(model.logits(ids[:-1])), log_softmax(logits)
            greedy = model.generate(prompt, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True).tokens
        kl = (np.exp(theirs) * (theirs - ours)).sum(-1).mean()
        same = sum(a == b for a, b in zip(greedy, ids[len(prompt) :], strict=True))
        print(f"| `{name}` | {backend} | {len(ours)} | {kl:.1e} | {same} of {NEW_TOKENS} |", flush=True)
        agreed &= kl < MOST_KL and same == NEW_TOKENS
    if arguments.sample:
        write_sample(arguments.sample, name, prompt, ids, logits)
    return agreed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--reference-python", default=sys.executable)
    parser.add_argument("--backends", nargs="+", default=["native", "numpy"])
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--repeats", type=int, default=1, help="of the prompt, to pass a local attention's window")
    length.add_argument("--sample", type=Path)
    parser.add_argument("--as-reference", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_reference:
        return reference(*arguments.as_reference)
    print("| model | backend | tokens | mean KL | same greedy tokens |\n|---|---|---|---|---|")
    agreed = [compare(name, arguments) for name in arguments.models]
    return 0 if all(agreed) else f"a model's greedy tokens differ, or its KL is over {MOST_KL}"


if __name__ == "__main__":
    sys.exit(main())
