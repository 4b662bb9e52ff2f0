"""Made-up weights and recordings, the same in the tests and in the reference's environment."""

import json
import math
import zlib

import numpy as np
from safetensors.numpy import save_file

TEXT = "Dr. Smith paid $20.50 for 3 apples, then left."
PRESETS = ("Low Voice", "High Voice")


def noise(name, shape):
    """Uniform with variance 1. A bit generator's raw stream, unlike its distributions, is stable across versions."""
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(-(-math.prod(shape) // 2)).view("<i4")
    return bits[: math.prod(shape)].astype(np.float32).reshape(shape) * np.float32(3**0.5 / 2**31)


def weight(name, shape):
    """No weight is an identity, and signals keep their size from layer to layer, so that every mistake shows."""
    values = noise(name, shape)
    if name == "mel_stats":
        return -5 + 0.5 * values
    if name.endswith("original0"):
        return (1 + 0.15 * values) * (0.7 if "resblocks" in name else 2)
    if name.endswith("bias") or name.endswith("running_mean"):
        return 0.1 * values
    if len(shape) == 1:
        return 1 + 0.15 * values
    if "embedding" in name or name.endswith("latents"):
        return 0.5 * values
    inputs = shape[0] if name.startswith("gpt.gpt.h.") else math.prod(shape[1:])
    return values * inputs**-0.5


def preset(name, width):
    speaker = noise(name + " speaker", (1, 512, 1))
    return {"gpt_cond_latent": noise(name, (1, 32, width)), "speaker_embedding": speaker / np.linalg.norm(speaker)}


def recording(seconds, rate, channels=1):
    """A wavering buzz with some hiss, as float32 [frames, channels]."""
    time = np.arange(int(seconds * rate))[:, None] / rate
    phase = 2 * np.pi * (140 + 20 * np.arange(channels)) * time + 9 * np.sin(7 * time)
    buzz = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12)) * (0.2 + 0.15 * np.sin(11 * time))
    return (buzz + 0.02 * noise("hiss", buzz.shape)).astype(np.float32)


def int4_name(name):
    """What the INT4 map calls a tensor of model.pth, or None if it leaves it out."""
    if name.startswith(("gpt.gpt.h.", "gpt.gpt.ln_f.", "gpt.final_norm.", "gpt.mel_head.")):
        return name.removeprefix("gpt.")
    tables = {"gpt.mel_embedding.weight": "gpt.wte.weight", "gpt.mel_pos_embedding.emb.weight": "gpt.wpe.emb.weight"}
    return tables.get(name)


def to_int4(values):
    """Codes from -7 to 7, and their one scale."""
    scale = np.abs(values).max() / np.float32(7)
    return np.rint(values / scale).astype(np.int8), float(scale)


def write_int4(folder, tensors):
    """The GPT alone, as two's complement codes with the low nibble first."""
    folder.mkdir(exist_ok=True)
    packed, metadata = {}, {}
    for name, values in tensors.items():
        if short := int4_name(name):
            codes, scale = to_int4(values)
            nibbles = codes.reshape(-1, 2).view(np.uint8) & 15
            packed[short] = nibbles[:, 0] | nibbles[:, 1] << 4
            metadata[short] = {"scale": scale, "shape": list(values.shape)}
    save_file(packed, folder / "model.safetensors")
    (folder / "int4_metadata.json").write_text(json.dumps(metadata))
    return folder
