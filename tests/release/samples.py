"""How the samples in stored/ were made, by the commit that names each folder.

scripts/goldens/record_release.py runs this on a release, so it uses only npgpt's public names and its command line.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

from click.testing import CliRunner

import npgpt
from npgpt.cli import main

STORED = Path(__file__).with_name("stored")
MODELS = Path(__file__).parents[2] / "models"
PRECISIONS = {"int4": "llama", "int8": "falcon_one_norm"}  # and the tiny model that each folder was made from
IDS = list(range(5, 290, 9))
ROWS = slice(3, None, 4)  # the logits that are kept
JOBS = {  # a job's flags, which name the files of `copy_models`
    "native": "-m gpt2",
    "numpy": "-m llama --backend numpy --temperature 1.2 --stop zz --stop yy",
    "folder": "-m int4 --backend numpy",
    "quant": "-m llama --backend numpy --quant int8",
    "options": "-m llama --backend numpy --adapter lora --tokenizer gpt2 --chat-template template.jinja "
    "--model-defaults --kv-cache float16 --activations float32",
}
SAMPLINGS = [
    {},
    {"temperature": 1.5, "top_p": 1},
    {"temperature": 2, "top_p": 0.5},
    {"temperature": 1, "top_k": 5},
    {"temperature": 1.5, "min_p": 0.1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.1, "logit_bias": {7: 2.0}},
]


def run(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def copy_models(release, folder):
    for source in MODELS / "tiny/gpt2", MODELS / "tiny/llama", MODELS / "adapters/lora", release / "int4":
        shutil.copytree(source, folder / source.name)
    (folder / "template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")


def fingerprints(folder):
    """What a job's state holds for each copied model. That covers paths and times, so samples have a placeholder."""
    found = {}
    for model in filter(Path.is_dir, folder.resolve().iterdir()):
        names = ("config.json", "adapter_config.json")
        files = sorted(file for file in model.iterdir() if file.name in names or file.suffix == ".safetensors")
        facts = "".join(f"{file}\0{file.stat().st_size}\0{file.stat().st_mtime_ns}\0" for file in files)
        found[f"<{model.name}>"] = hashlib.sha256(os.fsencode(facts)).hexdigest()[:40]
    return found


def run_job(name, *more):
    """Run a job in the current folder, and return its summary."""
    flags = "--seed", 7, "--max-tokens", 6, "--json", *JOBS[name].split(), *more
    return json.loads(run("batch", STORED / "in.jsonl", "-o", f"{name}.jsonl", *flags))


def seeded_tokens(name, prompt, backend="native"):
    with npgpt.load(MODELS / "tiny" / name, backend=backend) as model:
        return [
            model.generate(prompt, seed=seed, max_tokens=12, ignore_eos=True, **sampling).tokens
            for seed, sampling in enumerate(SAMPLINGS)
        ]
