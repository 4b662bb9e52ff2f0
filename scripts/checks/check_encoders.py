"""Compare npgpt with sentence-transformers on real embedders and rerankers, exact and in int8.

    python -m scripts.checks.check_encoders TORCH_PYTHON [MODEL...]

TORCH_PYTHON has sentence-transformers. A model with a classifier is compared on pairs, with CrossEncoder.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import npgpt
from npgpt.binding.heads import is_encoder_classifier
from npgpt.binding.spec import open_spec
from scripts.checks.compare_transformers import TEXT

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
QUERY = "How often did the keeper record the weather?"
TEXTS = [
    "",
    " \n",
    "a",
    "Le café était déjà fermé, señor Müller. Ångström's naïve résumé",
    "灯塔的守护者每天四次记录风速、气压和浪高。",
    "Смотритель маяка 🌊 wrote [SEP] and <pad> in his log",
    "def keep(log):\n    return [row for row in log if row.wind > 7]",
    *TEXT.splitlines(),
    TEXT * 12,
]
VECTORS, SCORES, COSINE = 2e-5, 1e-3, 0.999
REFERENCE = """
import json, sys, numpy as np, torch
from sentence_transformers import CrossEncoder, SentenceTransformer
models, query, texts = json.load(sys.stdin)
np.savez(sys.argv[1], *(
    CrossEncoder(name, device="cpu", activation_fn=torch.nn.Identity()).predict([(query, text) for text in texts])
    if is_classifier else SentenceTransformer(name, device="cpu").encode(texts, batch_size=1, normalize_embeddings=True)
    for name, is_classifier in models.items()
))
"""


def results(name, is_classifier, quant):
    """A model's results for all texts at once, and whether each has the same bits alone."""
    with npgpt.load(name, quant=quant) as model:

        def run(texts):
            if is_classifier:
                return model.classify([(QUERY, text) for text in texts], truncate=True).squeeze()
            return model.embed(texts, truncate=True)

        together = run(TEXTS)
        return together, all((run([text]) == row).all() for text, row in zip(TEXTS, together, strict=True))


def check(name, is_classifier, theirs, quantise):
    exact, is_same = results(name, is_classifier, None)
    error = np.abs(exact - theirs).max()
    passed, line = error < (SCORES if is_classifier else VECTORS), f"{name}: off by {error:.1e}"
    if quantise:
        int8, is_same_in_int8 = results(name, is_classifier, "int8")
        is_same &= is_same_in_int8
        if is_classifier:
            line += f"; int8's scores are off by {np.abs(int8 - exact).max():.3f}"
        else:
            cosines = (int8 * exact).sum(1)
            passed &= cosines.min() > COSINE
            line += f"; int8's cosines: least {cosines.min():.5f} (text {cosines.argmin()}), mean {cosines.mean():.5f}"
    print(f"{line}; {'the same' if is_same else 'OTHER'} bits alone", flush=True)
    return passed and is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("torch_python")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--exact", action="store_true", help="leave int8 out")
    options = parser.parse_args()
    logging.getLogger("npgpt.model").setLevel(logging.ERROR)  # the last text is meant to be cut
    models = {name: is_encoder_classifier(open_spec(name)) for name in options.models}
    with tempfile.TemporaryDirectory() as folder:
        path, task = Path(folder, "theirs.npz"), json.dumps([models, QUERY, TEXTS])
        subprocess.run([options.torch_python, "-c", REFERENCE, path], input=task, text=True, check=True)
        with np.load(path) as file:
            references = list(file.values())
    passed = [
        check(*model, theirs, not options.exact) for model, theirs in zip(models.items(), references, strict=True)
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
