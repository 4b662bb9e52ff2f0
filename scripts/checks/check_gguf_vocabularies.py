"""Check that the tokenizers which npgpt builds from GGUF headers give llama.cpp's ids.

    python -m scripts.checks.check_gguf_vocabularies LLAMA_PYTHON LLAMA_SOURCE

LLAMA_PYTHON has llama-cpp-python, and LLAMA_SOURCE is a checkout of llama.cpp, whose models/ folder has vocabularies
and their test vectors. A splitting rule that has none there is put on Llama 3's vocabulary, and compared with llama.cpp
itself on the same texts. So are XLM-R's unigram model, and Gemma 2 and 3's kind of SentencePiece on Gemma 4's pieces.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf

from npgpt.checkpoints.locating import locate
from npgpt.checkpoints.readers.gguf.header import read_header
from npgpt.text.tokenizer import load_tokenizer
from tests.support.gguf_writer import add_settings

WITH_VECTORS = (
    *("gpt-2", "mpt", "falcon", "starcoder", "refact", "llama-spm", "llama-bpe", "phi-3", "qwen2"),
    *("deepseek-coder", "deepseek-llm", "qwen35", "gemma-4", "bert-bge"),
)
WITHOUT_VECTORS = (
    *("gpt-4o", "tekken", "bloom", "dbrx", "smaug-bpe", "deepseek-r1-qwen", "smollm", "falcon3", "midm-2.0", "mellum"),
    *("a.x-4.0", "trillion", "f2llmv2", "kormo", "megrez", "seed-coder", "minerva-7b", "minicpm5", "poro-chat"),
    *("gpt3-finnish", "lfm2", "modern-bert", "roberta-bpe", "granite-docling"),
)
# These models' own tokenizers keep a word that is in the vocabulary whole, as npgpt does. llama.cpp applies the merges
# to it, so a text where that matters is left out.
WHOLE_WORDS = ("gpt-4o", "smaug-bpe")
SEPARATOR = "\n__ggml_vocab_test__\n"
MORE_TEXTS = ["HTTPServer's camelCase isn't CamelCASE'S", "a/b//\n/c;\n/ 1234567", "so… (yes|no)。中文，好"]
TOKENIZE = """
import json, sys, llama_cpp as llama
model = llama.Llama(sys.argv[1], vocab_only=True, verbose=False)
print(json.dumps([model.tokenize(text.encode(), add_bos=False) for text in json.load(sys.stdin)]))
"""


def vectors(path):
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    return texts, [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]


def changed(original, path, change):
    """Copy a vocabulary's file. `change` gives new values for its settings; None removes one."""
    data = original.read_bytes()
    settings = read_header(original, len(data), lambda offset, count: data[offset : offset + count]).settings
    settings |= {f"tokenizer.ggml.{key}": value for key, value in change(settings).items()}
    out = gguf.GGUFWriter(path, settings.pop("general.architecture"))
    add_settings(out, settings)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return path


def as_gemma3(settings):
    """Gemma 3's files have scores in place of merges, and runs of white space as tokens that are matched first."""
    tokens, types = list(settings["tokenizer.ggml.tokens"]), list(settings["tokenizer.ggml.token_type"])
    for number, token in enumerate(tokens):
        if set(token) in ({"\n"}, {"\t"}) or (set(token) == {"▁"} and len(token) > 1):
            tokens[number], types[number] = token.replace("▁", " "), int(gguf.TokenType.USER_DEFINED)
    scores = [-float(number) for number in range(len(tokens))]
    return {"model": "llama", "merges": None, "tokens": tokens, "token_type": types, "scores": scores}


def llama_ids(options, path, texts):
    command = [options.llama_python, "-c", TOKENIZE, path]
    return json.loads(subprocess.check_output(command, input=json.dumps(texts).encode()))


def compare(label, path, texts, expected):
    tokenizer = load_tokenizer(locate(path).metadata_files)
    wrong = [t for t, ids in zip(texts, expected, strict=True) if tokenizer.encode(t, add_special_tokens=False) != ids]
    print(f"{label}: {len(texts) - len(wrong)} of {len(texts)}", *(f"{text!r:.100}" for text in wrong), flush=True)
    return bool(texts) and not wrong


def check(options, scratch):
    files = {
        name: options.llama_source / "models" / f"ggml-vocab-{name}.gguf" for name in (*WITH_VECTORS, "nomic-bert-moe")
    }
    for name in WITH_VECTORS:
        yield compare(f"{name}, on its vectors", files[name], *vectors(files[name]))
    path = changed(files["llama-bpe"], scratch, lambda _: {"pre": None})
    yield compare("llama-bpe with no rule named, on its vectors", path, *vectors(files["llama-bpe"]))

    texts = vectors(files["llama-bpe"])[0] + MORE_TEXTS
    bare = llama_ids(options, changed(files["llama-bpe"], scratch, lambda _: {"pre": "dbrx"}), texts)
    whole = llama_ids(options, files["llama-bpe"], texts)
    merged = [text for text, first, second in zip(texts, bare, whole, strict=True) if first == second]
    variants = {pre: ("llama-bpe", lambda _, pre=pre: {"pre": pre}) for pre in WITHOUT_VECTORS}
    variants |= {"Gemma 2 and 3": ("gemma-4", as_gemma3), "XLM-R": ("nomic-bert-moe", lambda _: {})}
    for label, (name, change) in variants.items():
        path = changed(files[name], scratch, change)
        tried = merged if label in WHOLE_WORDS else texts
        yield compare(f"{label}, against llama.cpp", path, tried, llama_ids(options, path, tried))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_python")
    parser.add_argument("llama_source", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        results = list(check(parser.parse_args(), Path(folder) / "vocabulary.gguf"))
    raise SystemExit(not all(results))
