"""Record what transformers makes of sampling keywords, and its perplexities of the tiny checkpoints.

Run it in an environment with torch and transformers:  python -m scripts.goldens.make_engine_golden
"""

import json
from pathlib import Path

import torch
import transformers
from transformers import generation

ROOT = Path(__file__).parents[2]
CASES = [
    {"temperature": 1.0, "top_p": 1.0},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 2.0, "top_p": 0.4},
    {"temperature": 1.5, "top_p": 0.8, "top_k": 6},
    {"temperature": 3.0, "top_p": 0.7, "min_p": 0.5},
    {"temperature": 1.0, "top_p": 1.0, "min_p": 0.1},
    {"temperature": 0.75, "top_p": 0.85, "top_k": 10, "repetition_penalty": 5.0},
]
TEXT = "The quick brown fox jumps over the lazy dog.\nPack my box with five dozen liquor jugs!\n" * 4
CONTEXT = 150
STRIDE = 40


def probabilities(logits, seen, case):
    """Through the processors that `generate` itself builds, so that their order is transformers' too."""
    config = generation.GenerationConfig(do_sample=True, **{"top_k": 0, **case})
    processors = load("gpt2")._get_logits_processor(config, input_ids_seq_length=len(seen), device="cpu")  # noqa: SLF001
    return processors(torch.tensor([seen]), logits[None].clone()).softmax(-1)[0].tolist()


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(ROOT / "models/tiny" / name, dtype=torch.float32)


def perplexities(ids):
    """The tiny llama, with the tiny gpt2 as its reference."""
    model, reference = load("llama"), load("gpt2")
    windows = torch.tensor([ids]).split(CONTEXT, dim=1)

    def perplexity(each):
        loss = sum(each(window, labels=window).loss.item() * (window.shape[1] - 1) for window in windows)
        return torch.tensor(loss / (len(ids) - len(windows))).exp().item()

    q, p = (torch.cat([each(w).logits[0] for w in windows]).double().log_softmax(-1) for each in (model, reference))
    return {
        "perplexity": perplexity(model),
        "tokens": len(ids) - len(windows),
        "reference_perplexity": perplexity(reference),
        "perplexity_ratio": perplexity(model) / perplexity(reference),
        "kl": torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item(),
        "top1_agreement": (q.argmax(-1) == p.argmax(-1)).double().mean().item(),
        "context": CONTEXT,
    }


def strided_perplexity(ids):
    """Each window's labels leave out the tokens that an earlier one scored."""
    model, loss, done = load("llama"), 0, 1
    for start in range(0, len(ids), STRIDE):
        window = torch.tensor([ids[start : start + CONTEXT]])
        labels = window.masked_fill(torch.arange(window.shape[1]) + start < done, -100)
        if fresh := start + window.shape[1] - done:
            loss += model(window, labels=labels).loss.item() * fresh
        done += fresh
    return {"perplexity": torch.tensor(loss / (done - 1)).exp().item(), "tokens": done - 1, "stride": STRIDE}


@torch.no_grad()
def main():
    logits = 2 * torch.randn(24, generator=torch.Generator().manual_seed(0))
    seen = [logits.argmax().item(), logits.argmin().item(), 3, 3]
    ids = transformers.AutoTokenizer.from_pretrained(ROOT / "models/tiny/llama")(TEXT).input_ids
    greedy = load("gpt2").generate(torch.tensor([ids[:20]]), do_sample=False, max_new_tokens=30, repetition_penalty=1.8)
    golden = {
        "logits": logits.tolist(),
        "seen": seen,
        "cases": [{"sampling": case, "probabilities": probabilities(logits, seen, case)} for case in CASES],
        "penalised": {"prompt": ids[:20], "repetition_penalty": 1.8, "tokens": greedy[0, 20:].tolist()},
        "text": TEXT,
        "against": perplexities(ids),
        "strided": strided_perplexity(ids),
    }
    (ROOT / "tests/engine/golden.json").write_text(json.dumps(golden) + "\n")


if __name__ == "__main__":
    main()
