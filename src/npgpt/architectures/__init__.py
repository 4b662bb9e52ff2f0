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
from npgpt.architectures.gemma2 import Gemma2
from npgpt.architectures.gemma3 import Gemma3
from npgpt.architectures.gemma4 import Gemma4, Gemma4Unified
from npgpt.architectures.gpt2 import GPT2
from npgpt.architectures.gpt_bigcode import GPTBigCode, SantaCoder
from npgpt.architectures.gpt_neo import GPTNeo
from npgpt.architectures.gpt_neox import GPTNeoX
from npgpt.architectures.gpt_oss import GPTOSS
from npgpt.architectures.gptj import GPTJ
from npgpt.architectures.granite import Granite, GraniteHybrid
from npgpt.architectures.lfm import LFM2, LFM3
from npgpt.architectures.llama import Llama
from npgpt.architectures.mistral import Ministral3, Mistral
from npgpt.architectures.modernbert import ModernBert
from npgpt.architectures.nomic_bert import NomicBert
from npgpt.architectures.olmo import OLMo2, OLMo3
from npgpt.architectures.opt import OPT
from npgpt.architectures.phi import Phi
from npgpt.architectures.phi3 import Phi3
from npgpt.architectures.qwen import Qwen2, Qwen3, Qwen3MoE
from npgpt.architectures.qwen3_5 import Qwen3Next, Qwen35, Qwen35MoE
from npgpt.architectures.rope import YarnRotary
from npgpt.architectures.smollm3 import SmolLM3
from npgpt.architectures.starcoder2 import StarCoder2
from npgpt.architectures.xtts import XTTS
from npgpt.backends.stages import list_stage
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
    "ministral3": Ministral3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3MoE,
    "qwen3_next": Qwen3Next,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35MoE,
    "gpt_oss": GPTOSS,
    "smollm3": SmolLM3,
    "phi": Phi,
    "phi3": Phi3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "lfm2": LFM2,
    "lfm3": LFM3,
    "granite": Granite,
    "granitemoehybrid": GraniteHybrid,
    "olmo2": OLMo2,
    "olmo3": OLMo3,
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
    "qwen3next": Qwen3Next,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35MoE,
    "gpt-oss": GPTOSS,
    "smollm3": SmolLM3,
    "phi2": Phi,
    "phi3": Phi3,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "lfm2": LFM2,
    "lfm3": LFM3,
    "granite": Granite,
    "mistral3": Ministral3,
    "olmo2": OLMo2,  # and OLMo 3
    "starcoder2": StarCoder2,
    "bloom": Bloom,
    "bert": Bert,  # and RoBERTa, XLM-R and DistilBERT
    "modern-bert": ModernBert,
    "nomic-bert": NomicBert,
    "gemma-embedding": EmbeddingGemma,
}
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
        known = ", ".join(FAMILIES | WITH_VISION)
        raise BadCheckpoint(
            f"unknown architecture {family!r:.80} (model_type){unsupported(family)}; npgpt runs {known}"
        )
    config.require("add_cross_attention", False)
    config.require("pruned_heads", {})
    kind = FAMILIES[family]
    if family == "gpt2" and values.get("attention_head_type") == "multiquery":
        kind = SantaCoder
    elif family == "gemma3_text" and values.get("use_bidirectional_attention"):
        kind = EmbeddingGemma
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
