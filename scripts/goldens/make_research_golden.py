"""Record transformers' beams, attention weights, steered logits and logit lens on the tiny checkpoints.

Run it in an environment with torch and transformers:  python -m scripts.goldens.make_research_golden
"""

import json
from collections import Counter
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

ROOT = Path(__file__).parents[2]
IDS = np.random.default_rng(0).integers(3, 300, 100).tolist()
ROWS = [0, 40, 99]  # that are kept, of IDS's
FAMILIES = "llama", "gpt2", "gpt_neox", "gpt_neo", "bloom", "mistral", "qwen3", "gpt_oss", "gemma3_capped", "gemma4"
HYBRIDS = "qwen3_5", "lfm2"


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def beams(model, prompt, count, max_tokens, length_penalty, ends):
    """Each beam's new tokens, best first."""
    model.generation_config = transformers.GenerationConfig(eos_token_id=ends or None, pad_token_id=0)
    rows = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        num_beams=count,
        num_return_sequences=count,
        max_new_tokens=max_tokens,
        length_penalty=length_penalty,
    )[:, len(prompt) :].tolist()
    return [row[: next((place + 1 for place, token in enumerate(row) if token in ends), None)] for row in rows]


@contextmanager
def steered(blocks, vectors):
    def adding(vector):
        return lambda _, inputs: (inputs[0] + torch.tensor(vector), *inputs[1:])

    hooks = [blocks[block].register_forward_pre_hook(adding(vector)) for block, vector in vectors.items()]
    yield
    for hook in hooks:
        hook.remove()


def beam_cases(model):
    """The end tokens are those that the beams hold most often, so that beams end at many lengths."""
    for (length, count), penalty in product([(5, 4), (30, 3), (64, 6)], [1.0, 0.0, 2.0]):
        case = {"prompt": IDS[:length], "beams": count, "max_tokens": 40, "length_penalty": penalty}
        endless = beams(model, *case.values(), [])
        common = [token for token, _ in Counter(token for row in endless for token in {*row[3:]}).most_common(3)]
        for ends in [[]] * (penalty == 1) + [common[:1], common]:
            yield case | {"ends": ends, "tokens": beams(model, *case.values(), ends)}


@torch.no_grad()
def main():
    ids, golden = torch.tensor([IDS]), {"ids": IDS, "rows": ROWS}
    for name in FAMILIES + HYBRIDS:
        model = load(ROOT / "models/tiny" / name)
        weights = torch.cat([each for each in model(ids, output_attentions=True).attentions if each is not None])
        if name in HYBRIDS:
            golden[f"beams {name}"] = beams(model, IDS[:30], 4, 12, 1.0, [])
        golden[f"attentions {name}"] = weights[:, :, ROWS[1:]].numpy()
    folder = ROOT / "models/encoders/bert"
    bert = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    text = transformers.AutoTokenizer.from_pretrained(folder)("a b c", return_tensors="pt")
    golden["encoder"] = torch.cat(bert(**text, output_attentions=True).attentions).numpy()
    llama = load(ROOT / "models/tiny/llama")
    middle = llama(ids, output_hidden_states=True).hidden_states[1][0, ROWS]
    golden["lens"] = llama.lm_head(llama.model.norm(middle)).numpy()
    golden["vectors"] = vectors = np.random.default_rng(1).normal(0, float(middle.std()), (2, 64)).astype(np.float32)
    with steered(llama.model.layers, {0: vectors[0], 2: vectors[1]}):
        golden["steered"] = llama(ids).logits[0, ROWS].numpy()
        golden["steered greedy"] = beams(llama, IDS[:70], 1, 12, 1.0, [])[0]
    golden["beams"] = json.dumps(list(beam_cases(llama)))
    np.savez_compressed(ROOT / "tests/engine/research.npz", **golden)
    for case in json.loads(golden["beams"]):
        print(case["ends"], [len(tokens) for tokens in case["tokens"]])


if __name__ == "__main__":
    main()
