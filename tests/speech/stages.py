"""npgpt's result at each stage of speech, and its distance from the reference's."""

from pathlib import Path

import numpy as np

from npgpt.engine.request import PromptReader, Request
from npgpt.speech.languages import LANGUAGES

GOLDEN = Path(__file__).parent / "golden"
TOLERANCE = 1e-3  # of the reference's peak


def record(model, voice, text, count):
    (ids,) = model._components.tokenizer.encode(text, LANGUAGES["en"])
    prefix = model._components.prefix(voice, model._components.add_special_tokens(ids))
    codes, latents = model.codes(prefix, temperature=0, max_tokens=count)
    logits = []
    reader = PromptReader(lambda _, output: logits.extend(output.logits.copy()))
    model._engine.run([Request([model._architecture.start, *codes[:-1]], 0, prefix=prefix, reader=reader)])
    return {
        "token ids": np.array(ids),
        "conditioning latents": voice.latents,
        "speaker embedding": voice.speaker,
        "logits": np.array(logits),
        "greedy codes": np.array(codes),
        "latents": latents,
        "waveform": model.speak(text, voice=voice, temperature=0, max_tokens=count).samples,
    }


def error(ours, reference):
    """The largest difference as a share of the reference's peak; for ids, 0 or infinity."""
    if ours.shape != reference.shape:
        return np.inf
    if reference.dtype.kind != "f":
        return 0.0 if np.array_equal(ours, reference) else np.inf
    return float(np.abs(ours - reference).max() / np.abs(reference).max())
