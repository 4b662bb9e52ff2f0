"""Records what transformers makes of the chat templates and tokenizers in tests/text/cases.py.

Run it in an environment with transformers:  python -m scripts.goldens.make_text_golden
It writes tests/text/golden.json, and the small SentencePiece models beside it.
"""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerFast

from tests.text import cases

FOLDER = Path(__file__).parents[2] / "tests/text"


def record(tokenizer, texts):
    ids = [tokenizer.encode(text) for text in texts]
    return {"ids": ids, "decoded": [tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in ids]}


def train_sentencepiece():
    lines = [
        line
        for line in (FOLDER.parents[1] / "src/npgpt/quantisation/sample.txt").read_text().splitlines()
        if line.isascii()
    ]
    as_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # the model records the rules' path
        rules = Path("rules.tsv")
        rules.write_text("FB01\t66 69\n9\t20\n")  # the ligature fi, and a tab
        for kind, settings in {"bpe": as_llama, "unigram": {"normalization_rule_tsv": str(rules)}}.items():
            model = io.BytesIO()
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(lines),
                model_writer=model,
                model_type=kind,
                vocab_size=400 if kind == "bpe" else 200,
                character_coverage=0.99,
                user_defined_symbols=["<sep>"],
                minloglevel=2,
                **settings,
            )
            cases.SENTENCEPIECE.mkdir(exist_ok=True)
            (cases.SENTENCEPIECE / f"{kind}.model").write_bytes(model.getvalue())


def from_folder(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return AutoTokenizer.from_pretrained(folder)


def main():
    train_sentencepiece()
    golden = {
        f"folder: {name}": record(from_folder(files), cases.FOLDER_TEXTS) for name, files in cases.folders().items()
    }
    for name, longest in cases.BATCH_CASES:
        settings = {"truncation": bool(longest), "max_length": longest, "return_token_type_ids": True}
        batch = from_folder(cases.folders()[name])(cases.BATCH, **settings)
        golden[f"batch: {name}, {longest}"] = {"ids": batch["input_ids"], "types": batch["token_type_ids"]}
    for name, definition in cases.DEFINITIONS.items():
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(definition)))
        golden[name] = record(tokenizer, cases.TEXTS)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in cases.LEGACY_FILES.items():
            Path(folder, name).write_bytes(content)
        golden["legacy"] = record(GPT2Tokenizer.from_pretrained(folder), cases.TEXTS)
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    golden["chats"] = {
        name: tokenizer.apply_chat_template(
            cases.MESSAGES, chat_template=template, tokenize=False, add_generation_prompt=True
        )
        for name, template in cases.TEMPLATES.items()
    }
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in golden.items()]
    (FOLDER / "golden.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
