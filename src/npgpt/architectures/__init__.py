"""One file a family: its config, its tensor names and its forward pass."""

from collections import UserDict
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, cast

from npgpt.architectures.base import Architecture
from npgpt.architectures.config import Config
from npgpt.architectures.rope import YarnRotary
from npgpt.backends.stages import list_stage
from npgpt.errors import BadCheckpoint


def _imported(name: str) -> type[Architecture]:
    module, _, kind = name.partition(":")
    return cast(type[Architecture], getattr(import_module(f"{__name__}.{module}"), kind))


class _Families(UserDict[str, Any]):
    """Each value is a class, or its name as "file:Class", so that a start imports only the family that it runs."""

    def __getitem__(self, key: str) -> type[Architecture]:
        family: str | type[Architecture] = self.data[key]
        return _imported(family) if isinstance(family, str) else family


FAMILIES = _Families(
    {  # by model_type
        "gpt2": "gpt2:GPT2",
        "gpt_neo": "gpt_neo:GPTNeo",
        "gpt_bigcode": "gpt_bigcode:GPTBigCode",
        "gptj": "gptj:GPTJ",
        "codegen": "codegen:CodeGen",
        "gpt_neox": "gpt_neox:GPTNeoX",
        "falcon": "falcon:Falcon",
        "RefinedWeb": "falcon:Falcon",
        "RefinedWebModel": "falcon:Falcon",
        "llama": "llama:Llama",
        "mistral": "mistral:Mistral",
        "ministral3": "mistral:Ministral3",
        "qwen2": "qwen:Qwen2",
        "qwen3": "qwen:Qwen3",
        "qwen3_moe": "qwen:Qwen3MoE",
        "qwen3_next": "qwen3_5:Qwen3Next",
        "qwen3_5_text": "qwen3_5:Qwen35",
        "qwen3_5_moe_text": "qwen3_5:Qwen35MoE",
        "gpt_oss": "gpt_oss:GPTOSS",
        "smollm3": "smollm3:SmolLM3",
        "phi": "phi:Phi",
        "phi3": "phi3:Phi3",
        "gemma2": "gemma2:Gemma2",
        "gemma3_text": "gemma3:Gemma3",
        "gemma4_text": "gemma4:Gemma4",
        "gemma4_unified_text": "gemma4:Gemma4Unified",
        "lfm2": "lfm:LFM2",
        "lfm3": "lfm:LFM3",
        "granite": "granite:Granite",
        "granitemoehybrid": "granite:GraniteHybrid",
        "olmo2": "olmo:OLMo2",
        "olmo3": "olmo:OLMo3",
        "starcoder2": "starcoder2:StarCoder2",
        "opt": "opt:OPT",
        "bloom": "bloom:Bloom",
        "xtts": "xtts:XTTS",
        "bert": "bert:Bert",
        "roberta": "bert:Roberta",
        "xlm-roberta": "bert:Roberta",
        "distilbert": "bert:DistilBert",
        "mpnet": "bert:MPNet",
        "modernbert": "modernbert:ModernBert",
        "nomic_bert": "nomic_bert:NomicBert",
    }
)
WITH_VISION = {  # by model_type: that of the text model, unless its `text_config` has one
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "mistral3": "mistral",
}
GGUF_FAMILIES = _Families(
    {  # by general.architecture
        "gpt2": "gpt2:GPT2",
        "starcoder": "gpt_bigcode:GPTBigCode",
        "gptj": "gptj:GPTJ",
        "gptneox": "gpt_neox:GPTNeoX",
        "falcon": "falcon:Falcon",
        "llama": "llama:Llama",  # and Mistral
        "qwen2": "qwen:Qwen2",
        "qwen3": "qwen:Qwen3",
        "qwen3moe": "qwen:Qwen3MoE",
        "qwen3next": "qwen3_5:Qwen3Next",
        "qwen35": "qwen3_5:Qwen35",
        "qwen35moe": "qwen3_5:Qwen35MoE",
        "gpt-oss": "gpt_oss:GPTOSS",
        "smollm3": "smollm3:SmolLM3",
        "phi2": "phi:Phi",
        "phi3": "phi3:Phi3",
        "gemma2": "gemma2:Gemma2",
        "gemma3": "gemma3:Gemma3",
        "gemma4": "gemma4:Gemma4",
        "lfm2": "lfm:LFM2",
        "lfm3": "lfm:LFM3",
        "granite": "granite:Granite",
        "mistral3": "mistral:Ministral3",
        "olmo2": "olmo:OLMo2",  # and OLMo 3
        "starcoder2": "starcoder2:StarCoder2",
        "bloom": "bloom:Bloom",
        "bert": "bert:Bert",  # and RoBERTa, XLM-R and DistilBERT
        "modern-bert": "modernbert:ModernBert",
        "nomic-bert": "nomic_bert:NomicBert",
        "gemma-embedding": "embedding_gemma:EmbeddingGemma",
    }
)
_LACKING = {  # and how the names begin of the families that need it
    "Qwen4's residual streams and indexed attention": ("qwen4",),
    "Muse's gated attention and norms": ("muse",),
    "Mamba-2 layers": ("mamba2", "nemotron_h", "bamba", "zamba2", "falcon_h1", "falcon-h1", "granitehybrid"),
    "multi-head latent attention (MLA)": ("deepseek_v", "deepseek2", "mistral4", "minicpm3", "kimi"),
    "a router with sigmoid scores": ("lfm2_moe", "lfm2moe"),
}


def unsupported(family: object) -> str:
    """What npgpt lacks for a family that it knows of, by model_type or by GGUF's name, as part of a message."""
    return next((f", which needs {need}" for need, names in _LACKING.items() if str(family).startswith(names)), "")


def build_architecture(values: Mapping[str, Any]) -> Architecture:
    """Build the family that a config.json names. Of a model that sees or hears too, it builds the text model."""
    config, family = Config(values), values.get("model_type")
    if isinstance(family, str) and family in WITH_VISION:
        family = config.find("text_config.model_type", default=family)[1]
        family = WITH_VISION.get(str(family), family)
        tied = config.find("tie_word_embeddings", "text_config.tie_word_embeddings")[1]
        config = config.section("text_config").over(**({} if tied is None else {"tie_word_embeddings": tied}))
    if not isinstance(family, str) or family not in FAMILIES:
        known = ", ".join([*FAMILIES, *WITH_VISION])
        raise BadCheckpoint(
            f"unknown architecture {family!r:.80} (model_type){unsupported(family)}; npgpt runs {known}"
        )
    config.require("add_cross_attention", False)
    config.require("pruned_heads", {})
    kind = FAMILIES[family]
    if family == "gpt2" and values.get("attention_head_type") == "multiquery":
        kind = _imported("gpt_bigcode:SantaCoder")
    elif family == "gemma3_text" and values.get("use_bidirectional_attention"):
        kind = _imported("embedding_gemma:EmbeddingGemma")
    config.require("is_causal", kind.causal)
    architecture = kind(config)
    used = list_stage(architecture)
    rotaries = [attention.rotary for attention in used.stored.values() if attention.rotary]
    stretched = [rotary.context for rotary in rotaries if isinstance(rotary, YarnRotary)]
    short_contexts = {rotary.short_context for rotary in rotaries if rotary.short_context}
    if len(short_contexts) > 1:
        raise BadCheckpoint("config.json gives its layers different original_max_position_embeddings")
    architecture.dims = replace(
        architecture.dims,
        context=max([architecture.dims.context, *stretched]),
        short_context=min(short_contexts, default=None),
        causal=kind.causal,
        experts=max((experts.gate.experts for experts in used.mixtures), default=0),
    )
    return architecture
