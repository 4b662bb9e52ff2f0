"""Tiny chat models made to order, and a way to put a reply in a model's mouth."""

import json
import shutil

import numpy as np

from tests.support.tiny import TINY

ASK = {"role": "user", "content": "Hello"}
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}" + TURN + "{% endfor %}" + OPENING


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | values), "utf-8")


def chat_llama(folder, template=CHATML, added=(), special=True):
    """The tiny Llama with a long context, a chat template, and up to seven added tokens, whose ids start at 300."""
    shutil.copytree(TINY / "llama", folder)
    edit_json(folder / "config.json", max_position_embeddings=4096)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    own = json.loads((folder / "tokenizer.json").read_text("utf-8"))["added_tokens"]
    new = [own[0] | {"id": 300 + n, "content": text, "special": special} for n, text in enumerate(added)]
    edit_json(folder / "tokenizer.json", added_tokens=own + new)
    return folder


def tool(name, properties, required=()):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def prompt_ids(model, messages, **options):
    """The ids that the model is given for a conversation."""
    seen = []

    def watch(ids, logits):
        seen.append(list(ids))
        return logits

    out = model.chat(messages, max_tokens=1, logits_processor=watch, **options)
    return seen[0][: out.prompt_tokens]


def prompt_text(model, messages, **options):
    return model.tokenizer.decode(prompt_ids(model, messages, **options))


def wanting(model, reply, messages=(ASK,), end="<|im_end|>", **options):
    """Keywords for `chat` that make the model write `reply` and `end`. Forced off it, it closes what is open."""

    def ids_of(text):
        return model.tokenizer.encode(text, add_special_tokens=False)

    start, wanted = len(prompt_ids(model, list(messages), **options)), reply + end
    ways_out = [ids_of(text)[0] for text in ("0", '"', "]", "}", end)]

    def steer(ids, logits):
        row, written = np.zeros_like(logits), model.tokenizer.decode(ids[start:])
        row[ways_out] = 1, 2, 3, 4, 5
        if wanted.startswith(written) and written != wanted:
            row[ids_of(wanted[len(written) :])[0]] = 50
        return row

    return {"messages": list(messages), "logits_processor": steer, "temperature": 0, "max_tokens": 400, **options}
