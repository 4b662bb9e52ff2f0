"""Writes random float16 weights with the tensor names, shards and container of a map in models/weight-maps.

Tensors are streamed from one pool of random values at varying offsets, so writing runs at the disk's speed, and any
part of any tensor can be worked out again to check a reader.
"""

import json
import math
import re
import zlib
from pathlib import Path

import numpy as np

from npgpt.architectures import build_architecture
from npgpt.binding.names import expected_shapes
from npgpt.checkpoints.tensor import numpy_type
from tests.support.reflinks import BLOCK, ReflinkedFile
from tests.support.torch_writer import Streamed, write_torch

MAPS = Path(__file__).parents[2] / "models" / "weight-maps"
CHUNK = 1 << 22  # values
_SAFETENSORS_TYPES = {"float16": "F16", "bfloat16": "BF16", "uint8": "U8"}


def _sizes(layers, width, heads, vocab):
    return {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads, "vocab_size": vocab}


GEOMETRIES = {
    "codegen-16b": ("gptj-codegen-16b", {"model_type": "gptj", "rotary_dim": 64, **_sizes(34, 6144, 24, 51200)}),
    "falcon-40b": (
        "falcon-40b",
        {"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 8, **_sizes(60, 8192, 128, 65024)},
    ),
    # The map doesn't say which model this is. These sizes give its total size; the head count is a guess.
    "neox-80": ("neox-80-layers", {"model_type": "gpt_neox", "rotary_pct": 1.0, **_sizes(80, 8192, 64, 51200)}),
}


class RandomCheckpoint:
    def __init__(self, geometry, layers=None, narrow=1):
        """`narrow` divides the width, the heads and the vocabulary."""
        map_name, config = GEOMETRIES[geometry]
        self.config = config | {"torch_dtype": "float16", "max_position_embeddings": 2048}
        self.config["num_hidden_layers"] = layers = min(layers or 1024, config["num_hidden_layers"])
        for key in ("hidden_size", "num_attention_heads", "vocab_size"):
            self.config[key] //= narrow
        self.shards = {
            name: shard
            for name, shard in json.loads((MAPS / f"{map_name}.index.json").read_text())["weight_map"].items()
            if not (number := re.search(r"\.(\d+)\.", name)) or int(number[1]) < layers
        }
        architecture = build_architecture(self.config)
        self._tied = {}
        if architecture.output is architecture.tokens:
            self._tied = {"lm_head.weight": f"{architecture.prefix}{architecture.tokens.key}.weight"}
        shapes = expected_shapes(architecture)
        ours = {name: architecture.rename(self._tied.get(name, name)) for name in self.shards}
        self.shapes = {name: shapes[ours[name]] for name in self.shards if ours[name] in shapes}
        normal = np.random.default_rng(0).standard_normal(2 * CHUNK, np.float32)
        self._pool = (normal * self.config["hidden_size"] ** -0.5).astype(np.float16)

    def values(self, name, start, stop):
        """Part of a flattened tensor."""
        first = start // CHUNK
        chunks = [self._chunk(name, index) for index in range(first, -(-stop // CHUNK))]
        return np.concatenate(chunks)[start - first * CHUNK : stop - first * CHUNK]

    def write(self, folder, reflink=False):
        """With `reflink` the files hold the same bytes, and take a few percent of the disk."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))
        for shard in sorted(set(self.shards.values())):
            tensors = {name: self._tensor(name) for name, holder in self.shards.items() if holder == shard}
            with ReflinkedFile(folder / shard, self._pool) if reflink else (folder / shard).open("wb") as file:
                (write_torch if shard.endswith(".bin") else write_safetensors)(file, tensors)
        index = "pytorch_model.bin" if shard.endswith(".bin") else "model.safetensors"
        (folder / f"{index}.index.json").write_text(json.dumps({"weight_map": self.shards}, indent=1))

    def _chunk(self, name, index):
        shape, draw = self.shapes[name], zlib.crc32(f"{self._tied.get(name, name)} {index}".encode())
        offset = draw * (BLOCK // self._pool.itemsize) % CHUNK  # whole blocks of a disk, which reflinks can share
        values = self._pool[offset : offset + min(CHUNK, math.prod(shape) - index * CHUNK)]
        return values + 1 if len(shape) == 1 and name.endswith(".weight") else values

    def _tensor(self, name):
        if name not in self.shapes:  # a buffer: the causal mask, or a few numbers
            return np.tri(2048, dtype=bool)[None, None] if name.endswith(".bias") else np.zeros(1, np.float16)
        count = -(-math.prod(self.shapes[name]) // CHUNK)
        return Streamed("float16", self.shapes[name], (self._chunk(name, index) for index in range(count)))


def write_safetensors(file, tensors):
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + numpy_type(tensor.dtype).itemsize * math.prod(tensor.shape)
        header[name] = {"dtype": _SAFETENSORS_TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for tensor in tensors.values():
        file.writelines(tensor.chunks)
