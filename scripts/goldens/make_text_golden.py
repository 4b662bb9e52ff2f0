"""Records what transformers makes of the chat templates and tokenizers in tests/text/cases.py.

Run it in an environment with transformers:  python -m scripts.goldens.make_text_golden
It writes tests/text/golden.json.
"""

import json
import tempfile
from pathlib import Path

from tokenizers import Tokenizer
from transformers import GPT2Tokenizer, PreTrainedTokenizerFast

from tests.text import cases

FOLDER = Path(__file__).parents[2] / "tests/text"


def record(tokenizer, texts):
    ids = [tokenizer.encode(text) for text in texts]
    return {"ids": ids, "decoded": [tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in ids]}


def main():
    golden = {}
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
