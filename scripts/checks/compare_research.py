"""Compare beams, attention weights and steered logits with transformers', on a real model of GPT-2's family.

Run it where npgpt, torch and transformers are installed:  python -m scripts.checks.compare_research [MODEL]
"""

import sys

import numpy as np
import torch

import npgpt
from scripts.goldens.make_research_golden import beams, load, steered

PROMPTS = "The capital of France is", "In a shocking finding, scientists discovered a herd of unicorns. " * 3 + "They"


@torch.no_grad()
def main(name="distilbert/distilgpt2"):
    theirs, ours = load(name), npgpt.load(name)
    end, stops = [theirs.config.eos_token_id], ours.tokenizer.encode(".\n")  # the model's own end comes seldom
    for prompt in map(ours.tokenizer.encode, PROMPTS):
        for ends, penalty in ([], 1.0), (end, 1.0), (end + stops, 1.0), (end + stops, 2.0), (end + stops, -0.5):
            outs = ours.beam_search(prompt, 4, 20, penalty, ignore_eos=not ends, stop_token_ids=ends[1:])
            assert [out.tokens for out in outs] == beams(theirs, prompt, 4, 20, penalty, ends), (ends, penalty)
            print(f"equal beams: ends {ends}, length_penalty {penalty}, lengths {[len(out.tokens) for out in outs]}")

    ids, steer = torch.tensor([prompt]), {3: np.random.default_rng(0).normal(0, 2, ours.info.width).astype(np.float32)}
    plain = theirs(ids, output_attentions=True, output_hidden_states=True)
    with steered(theirs.transformer.h, steer):
        moved = theirs(ids).logits[0]
    lens = theirs.lm_head(theirs.transformer.ln_f(plain.hidden_states[3][0]))
    for what, found, expected in (
        ("attentions", ours.attentions(prompt), torch.cat(plain.attentions)),
        ("steered logits", ours.logits(prompt, steer=steer), moved),
        ("logit lens", ours.unembed(ours.hidden_states(prompt)[3]), lens),
    ):
        error = np.abs(found - expected.numpy()).max() / expected.abs().max().item()
        print(f"{what}: the largest difference is {error:.1e} of the largest value")
        assert error < 1e-4


if __name__ == "__main__":
    main(*sys.argv[1:])
