"""One file a family: its config, its tensor names and its forward pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from npgpt.architectures.base import Architecture
from npgpt.architectures.bert import Bert, DistilBert, MPNet, Roberta
from npgpt.architectures.bloom import Bloom
from npgpt.architectures.codegen import CodeGen
from npgpt.architectures.config import Config
from npgpt.architectures.embedding_gemma import EmbeddingGemma
from npgpt.architectures.falcon import Falcon
from npgpt.architectures.gemma3 import Gemma3
from npgpt.architectures.gpt2 import GPT2
from npgpt.architectures.gpt_bigcode import GPTBigCode, SantaCoder
from npgpt.architectures.gpt_neo import GPTNeo
from npgpt.architectures.gpt_neox import GPTNeoX
from npgpt.architectures.gpt_oss import GPTOSS
from npgpt.architectures.gptj import GPTJ
from npgpt.architectures.llama import Llama
from npgpt.architectures.mistral import Mistral
from npgpt.architectures.modernbert import ModernBert
from npgpt.architectures.nomic_bert import NomicBert
from npgpt.architectures.opt import OPT
from npgpt.architectures.phi import Phi
from npgpt.architectures.phi3 import Phi3
from npgpt.architectures.qwen import Qwen2, Qwen3
from npgpt.architectures.qwen_moe import Qwen3MoE
from npgpt.architectures.rope import YarnRotary
from npgpt.architectures.smollm3 import SmolLM3
from npgpt.architectures.starcoder2 import StarCoder2
from npgpt.architectures.xtts import XTTS
from npgpt.errors import BadCheckpoint

FAMILIES: dict[str, type[Architecture]] = {  # by model_type
    "gpt2": GPT2,
    "gpt_neo": GPTNeo,
    "gpt_bigcode": GPTBigCode,
    "gptj": GPTJ,
    "codegen": CodeGen,
    "gpt_neox": GPTNeoX,
    "falcon": Falcon,
    "RefinedWeb": Falcon,
    "RefinedWebModel": Falcon,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3MoE,
    "gpt_oss": GPTOSS,
    "smollm3": SmolLM3,
    "phi": Phi,
    "phi3": Phi3,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "starcoder2": StarCoder2,
    "opt": OPT,
    "bloom": Bloom,
    "xtts": XTTS,
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "distilbert": DistilBert,
    "mpnet": MPNet,
    "modernbert": ModernBert,
    "nomic_bert": NomicBert,
}
GGUF_FAMILIES: dict[str, type[Architecture]] = {  # by general.architecture
    "gpt2": GPT2,
    "starcoder": GPTBigCode,
    "gptj": GPTJ,
    "gptneox": GPTNeoX,
    "falcon": Falcon,
    "llama": Llama,  # and Mistral
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3MoE,
    "gpt-oss": GPTOSS,
    "smollm3": SmolLM3,
    "phi2": Phi,
    "phi3": Phi3,
    "gemma3": Gemma3,
    "starcoder2": StarCoder2,
    "bloom": Bloom,
    "bert": Bert,  # and RoBERTa, XLM-R and DistilBERT
    "modern-bert": ModernBert,
    "nomic-bert": NomicBert,
    "gemma-embedding": EmbeddingGemma,
}


def build_architecture(values: Mapping[str, Any]) -> Architecture:
    """Build the family that a config.json names."""
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise BadCheckpoint(f"unknown architecture {family!r:.80} (model_type); npgpt runs {', '.join(FAMILIES)}")
    config = Config(values)
    config.require("add_cross_attention", False)
    config.require("pruned_heads", {})
    kind = FAMILIES[family]
    if family == "gpt2" and values.get("attention_head_type") == "multiquery":
        kind = SantaCoder
    elif family == "gemma3_text" and values.get("use_bidirectional_attention"):
        kind = EmbeddingGemma
    config.require("is_causal", kind.causal)
    architecture = kind(config)
    rotaries = [layer.attention.rotary for layer in architecture.layers if layer.attention.rotary]
    stretched = [rotary.context for rotary in rotaries if isinstance(rotary, YarnRotary)]
    short_contexts = {rotary.short_context for rotary in rotaries if rotary.short_context}
    if len(short_contexts) > 1:
        raise BadCheckpoint("config.json gives its layers different original_max_position_embeddings")
    context = max([architecture.dims.context, *stretched])
    dims = replace(architecture.dims, context=context, short_context=min(short_contexts, default=None))
    return architecture.replace(dims=replace(dims, causal=kind.causal))
