"""Have GPTQModel and compressed-tensors pack the tiny checkpoints in models/packed, and record what they unpack.

Run it from the repository's root, in an environment with torch, transformers, peft, gptqmodel, optimum and
compressed-tensors 0.14 (later ones write no g_idx):
    python -m scripts.goldens.make_packed_golden [NAME ...]
To pack a real model in one of these ways, by plain rounding:
    python -m scripts.goldens.make_packed_golden NAME --model HUB_ID --group 128 --output FOLDER
"""

import argparse
import copy
import hashlib
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear, dequantize_gemm
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.quantization.awq.modules.act import ScaledActivation
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

from scripts.goldens.make_adapter_golden import ADAPTERS, ROWS, TOKENS, merged

PACKED = Path("models", "packed")


class Recipe(NamedTuple):
    method: str
    base: str = "llama"  # in models/tiny
    bits: int = 4
    group: int = 32
    symmetric: bool = False
    desc_act: bool = False
    down_bits: int | None = None  # of the MLP's last matrix, if it has its own
    adapters: tuple[str, ...] = ()  # in models/adapters; without any, the model is cut to one layer


RECIPES = {
    "gptq": Recipe("gptq", group=64, symmetric=True),
    "gptq_desc_act": Recipe("gptq", desc_act=True, adapters=("lora", "patterns")),
    "gptq_8bit": Recipe("gptq", bits=8, group=-1),
    "gptq_3bit": Recipe("gptq", bits=3, down_bits=2),
    "gptq_v2": Recipe("gptq_v2", group=64, down_bits=8),
    "gptq_conv1d": Recipe("gptq", "gpt2", adapters=("lora_conv1d", "dora_conv1d", "biases")),
    "awq": Recipe("awq"),
    "awq_groups_of_16": Recipe("awq", group=16),
    "awq_scaled": Recipe("awq", "gpt_neox"),
    "compressed": Recipe("compressed-tensors", symmetric=True, down_bits=8),
    "compressed_actorder": Recipe("compressed-tensors", desc_act=True),
    "compressed_8bit": Recipe("compressed-tensors", bits=8, group=-1),
}


def block_matrices(model):
    kinds = torch.nn.Linear, transformers.Conv1D
    return {name: each for name, each in model.named_modules() if isinstance(each, kinds) and "." in name}


def bits_of(name, recipe):
    return recipe.down_bits if recipe.down_bits and name.endswith("down_proj") else recipe.bits


def round_to_nearest(weight, bits, recipe, dtype=torch.float16):
    """Choose scales and zeros [outputs, groups], and each input's group."""
    inputs = weight.shape[1]
    groups = torch.arange(inputs, dtype=torch.int32) // (recipe.group if recipe.group > 0 else inputs)
    if recipe.desc_act:  # matrices with the same input get the same order, as they would from their activations
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    pieces = [weight[:, groups == group].float() for group in range(groups.max() + 1)]
    low = torch.stack([piece.amin(1) for piece in pieces], 1).clamp(max=0)
    high = torch.stack([piece.amax(1) for piece in pieces], 1).clamp(min=1e-4)
    if recipe.symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).to(dtype).float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if recipe.symmetric else (-low / scales).round()
    return scales, zeros.clamp(0, 2**bits - 1), groups


def pack_with_gptqmodel(model, recipe):
    """Pack in place. Return the quantization_config, and each matrix as GPTQModel unpacks it, with float32 scales."""
    is_awq, unpacked = recipe.method == "awq", {}
    formats = {"method": "awq", "format": "gemm"} if is_awq else {"format": recipe.method}
    own_bits = {"dynamic": {r"+:.*down_proj": {"bits": recipe.down_bits}}} if recipe.down_bits else {}
    shared = {"group_size": recipe.group, "sym": recipe.symmetric, "desc_act": recipe.desc_act}
    config = QuantizeConfig(bits=recipe.bits, offload_to_disk=False, **shared, **formats, **own_bits)
    for name, module in block_matrices(model).items():
        is_conv1d, bits = isinstance(module, transformers.Conv1D), bits_of(name, recipe)
        weight = module.weight.T if is_conv1d else module.weight
        scales, zeros, groups = round_to_nearest(weight, bits, recipe)
        sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1], "bias": module.bias is not None}
        if is_awq:
            codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)  # its packer doesn't clamp
            weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
            packed = AwqTorchLinear(bits, **shared, **sizes)
            packed.pack(module, scales, zeros)
            values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), bits, recipe.group)
        else:
            packed = TorchLinear(bits, **shared, **sizes)
            packed.pack_original(module, scales, zeros, groups)
            if recipe.method == "gptq":
                convert_gptq_v2_to_v1_format_module(packed, config)
            reloaded = copy.deepcopy(packed).float()
            if recipe.method == "gptq":
                convert_gptq_v1_to_v2_format_module(reloaded, bits, torch.int32)
            values = reloaded.dequantize_weight()
        unpacked[f"{name}.weight"] = values if is_conv1d else values.T
        model.set_submodule(name, packed)
    return {key: value for key, value in config.to_dict().items() if key != "meta"}, unpacked


def pack_with_compressed_tensors(model, recipe, folder):
    def scheme(target, bits):
        strategy = {"strategy": "group", "group_size": recipe.group} if recipe.group > 0 else {"strategy": "channel"}
        weights = {"num_bits": bits, "symmetric": recipe.symmetric, "actorder": "group" if recipe.desc_act else None}
        return {"targets": [target], "weights": weights | strategy}

    groups = {"group_0": scheme("Linear", recipe.bits)}
    if recipe.down_bits:
        groups["group_1"] = scheme("re:.*down_proj", recipe.down_bits)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, module in block_matrices(model).items():
        bits = bits_of(name, recipe)
        scales, zeros, groups = round_to_nearest(module.weight, bits, recipe, torch.bfloat16)
        module.weight_scale.copy_(scales)
        module.weight_zero_point.copy_(zeros - 2 ** (bits - 1))
        if recipe.desc_act:
            module.weight_g_idx.copy_(groups)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    reloaded = copy.deepcopy(model)
    compressor.update_config(folder)
    compressor.decompress_model(reloaded)
    unpacked = {f"{name}.weight": module.weight for name, module in block_matrices(reloaded).items()}
    return json.loads((folder / "config.json").read_text())["quantization_config"], unpacked


def scale_activations(*models):
    """Give each MLP the divisors that AWQ puts after GPT-NeoX's activation."""
    for layers in zip(*(model.gpt_neox.layers for model in models), strict=True):
        scales = (0.5 + torch.rand(models[0].config.intermediate_size)).half().float()
        for layer in layers:
            layer.mlp.act = ScaledActivation(layer.mlp.act, scales)


def pack(model, recipe, folder):
    """Write the packed checkpoint. Return the same model with the weights that its packer unpacks, and those."""
    model.config.save_pretrained(folder)
    config, reference = json.loads((folder / "config.json").read_text()), copy.deepcopy(model)
    if recipe.method == "compressed-tensors":
        dtype, (settings, unpacked) = torch.bfloat16, pack_with_compressed_tensors(model, recipe, folder)
    else:
        dtype, (settings, unpacked) = torch.float16, pack_with_gptqmodel(model, recipe)
    if recipe.method == "awq" and config["model_type"] == "gpt_neox":
        scale_activations(model, reference)
    tied = {"lm_head.weight"} if model.config.tie_word_embeddings else set()
    tensors = {name: each for name, each in model.state_dict().items() if name not in tied}
    tensors = {
        name: (each.to(dtype) if each.is_floating_point() else each).contiguous() for name, each in tensors.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config |= {"quantization_config": settings, "dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config, indent=1, sort_keys=True, default=str) + "\n")
    reference.load_state_dict(tensors | unpacked, strict=False)
    return reference, unpacked


def record(folder, reference, unpacked, adapters=()):
    ids = torch.randint(3, 300, (1, TOKENS))
    golden = {"ids": ids[0].numpy().astype(np.int16), "rows": ROWS, "logits": reference(ids).logits[0, ROWS].numpy()}
    for name in adapters:
        adapted = peft.PeftModel.from_pretrained(copy.deepcopy(reference), ADAPTERS / name).eval()
        golden[name] = merged(adapted, ids)[0, ROWS].numpy()
    np.savez(folder / "golden.npz", **golden)
    assert all(each.dtype == torch.float32 for each in unpacked.values())
    digests = {name: hashlib.sha256((each + 0).numpy().tobytes()).hexdigest()[:16] for name, each in unpacked.items()}
    (folder / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(RECIPES)}; all by default")
    parser.add_argument("--model")
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in options.names or RECIPES:
        torch.manual_seed(zlib.crc32(name.encode()))
        recipe, folder = RECIPES[name], options.output or PACKED / name
        if options.model:
            recipe = recipe._replace(group=options.group, down_bits=None, adapters=())
        layers = {} if options.model or recipe.adapters else {"num_hidden_layers": 1}
        base = options.model or Path("models", "tiny", recipe.base)
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **layers)
        record(folder, *pack(model, recipe, folder), recipe.adapters)
        if options.model:
            transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
        print(name, flush=True)


if __name__ == "__main__":
    main()
