"""Mean KL from float32, and size on disk, of npgpt's quantised folders beside llama.cpp's files.

    python -m scripts.benchmarks.quality WIKITEXT.txt            prints the table
    python -m scripts.benchmarks.quality WIKITEXT.txt --write    also writes it to the docs
    python -m scripts.benchmarks.quality A.txt B.py --models ID... --formats int8 Q8_0

It reads the first 8 x 512 tokens of each text. Each engine is compared with its own float32. The quantised
files are kept in ~/.cache/npgpt-peers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import npgpt
from npgpt.binding.spec import open_spec
from npgpt.quantisation.cache import entry_folder
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from npgpt.system.files import read_text
from npgpt.system.host import default_threads
from scripts.benchmarks.environments import DOCS, HOME, command, write_between_marks
from scripts.benchmarks.models import MODELS, SPLITTING, model_files

RECIPES = {"int4 thorough": Recipe("int4", True), "int4 quick": Recipe("int4"), "int8": Recipe("int8")}
FORMATS = "int4 thorough", "int4 quick", "Q4_K_M", "IQ4_XS"
USUAL_MODELS = MODELS["gpt2"], "HuggingFaceTB/SmolLM2-135M-Instruct", MODELS["SmolLM2-360M"], MODELS["SmolLM2-1.7B"]


def log_probabilities(model, window, last):
    logits = model.logits(window.tolist())[-last:].copy()
    for row in logits:
        row -= row.max()
        row -= np.log(np.exp(row).sum(dtype=np.float64))
    return logits


def divergences(exact, rounded, windows, last=None):
    """Each rounded model's mean KL, over the `last` tokens of each window, or over all."""
    sums, last = dict.fromkeys(rounded, 0.0), min(last or windows.size, windows.shape[1])
    for window in windows:
        p = log_probabilities(exact, window, last)
        for label, model in rounded.items():
            q = log_probabilities(model, window, last)
            sums[label] += sum(float((np.exp(a) * (a - b)).sum(dtype=np.float64)) for a, b in zip(p, q, strict=True))
    return {label: total / (len(windows) * last) for label, total in sums.items()}


def quantised_folder(spec, recipe):
    if not recipe.thorough:  # as `quant=` makes it, in npgpt's own cache
        npgpt.load(spec.name, quant=recipe.quant).close()
        return entry_folder(spec, recipe.quant)
    folder = HOME / f"{spec.name.replace('/', '--')}.{recipe.key(spec)}"
    if not folder.exists():
        quantise_to(spec, recipe, folder, default_threads())
    return folder


def measure(name, texts, formats, windows):
    """Each format's bytes, and its KL on each text. llama.cpp can't run every family."""
    spec = open_spec(name)
    folders = {label: quantised_folder(spec, RECIPES[label]) for label in formats if label in RECIPES}
    types = [label for label in formats if label not in RECIPES and spec.config["model_type"] in SPLITTING]
    files = model_files(name, ["F32", *types]) if types else [None]
    sizes = {label: sum(file.stat().st_size for file in folder.iterdir()) for label, folder in folders.items()}
    sizes |= {label: file.stat().st_size for label, file in zip(types, files[1:], strict=True)}
    results = []
    for text in texts:
        with ExitStack() as stack:
            exact = stack.enter_context(npgpt.load(name))
            ids = np.array(exact.tokenizer.encode(read_text(text)[:100_000])[: windows * 512], np.int32)
            rounded = {label: stack.enter_context(npgpt.load(folder)) for label, folder in folders.items()}
            results.append(divergences(exact, rounded, ids.reshape(-1, 512)) if rounded else {})
        if types:
            with tempfile.TemporaryDirectory() as scratch:
                np.save(saved := Path(scratch, "ids.npy"), ids.reshape(-1, 512))
                peer = [*command("llama.cpp"), "quality", saved, str(default_threads()), *files]
                results[-1] |= zip(types, json.loads(subprocess.check_output(peer)), strict=True)
    return {label: (size, [each[label] for each in results]) for label, size in sizes.items()}


def table(results, formats):
    def cell(size, kl):
        return f"{' / '.join(f'{each:.4f}' for each in kl)} in {size / 1e6:,.1f} MB"

    lines = [f"| model | {' | '.join(formats)} |", "|---|" + "--:|" * len(formats)]
    for name, measured in results.items():
        cells = [cell(*measured[label]) if label in measured else "" for label in formats]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--models", nargs="+", default=USUAL_MODELS)
    parser.add_argument("--formats", nargs="+", default=FORMATS, help=f"{', '.join(RECIPES)}, or GGUF's types")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--write", action="store_true")
    options, results = parser.parse_args(arguments), {}
    print(table({}, options.formats))
    for model in options.models:
        results[model.rpartition("/")[2]] = measure(model, options.texts, options.formats, options.windows)
        print(table(results, options.formats).splitlines()[-1], flush=True)
    if options.write:
        write_between_marks(DOCS / "quantisation.md", "quality", table(results, options.formats))
    return results


if __name__ == "__main__":
    main(sys.argv[1:])
