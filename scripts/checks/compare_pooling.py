"""Compare `embed` and `classify` with transformers on real weights. The score head is random.

Run it in an environment with torch, transformers and npgpt:  python -m scripts.checks.compare_pooling [MODEL...]
"""

import argparse
import tempfile

import numpy as np
import torch
import transformers

import npgpt

TEXTS = ["A cat sat on the mat.", "Hi", "def add(a, b):\n    return a + b\n" * 12, "日本語のテキスト 🙂"]
TOLERANCE = 1e-4


def pooled(states):
    weights = torch.arange(1, len(states) + 1)[:, None]
    vectors = {"mean": states.mean(0), "weighted_mean": (weights * states).sum(0), "last": states[-1]}
    return {name: (vector / vector.norm()).numpy() for name, vector in vectors.items()}


@torch.no_grad()
def largest_errors(name, folder):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32, num_labels=3)
    theirs.eval().save_pretrained(folder)
    outputs = [theirs(torch.tensor([tokenizer.encode(text)]), output_hidden_states=True) for text in TEXTS]
    vectors = [pooled(output.hidden_states[-1][0]) for output in outputs]
    with npgpt.load(folder, tokenizer=name) as ours:
        errors = {how: ours.embed(TEXTS, how) - [each[how] for each in vectors] for how in vectors[0]}
        errors["classify"] = ours.classify(TEXTS) - torch.cat([output.logits for output in outputs]).numpy()
    return {what: np.abs(error).max() for what, error in errors.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    worst = 0
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            errors = largest_errors(name, folder)
        print(name, *(f"{what} {error:.1e}" for what, error in errors.items()), sep="; ")
        worst = max(worst, *errors.values())
    raise SystemExit(int(worst > TOLERANCE))


if __name__ == "__main__":
    main()
