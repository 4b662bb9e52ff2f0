"""One file a family: its config, its tensor names and its forward pass."""

from collections.abc import Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, NamedTuple

from npgpt.architectures.base import Architecture
from npgpt.architectures.config import Config
from npgpt.architectures.rope import YarnRotary
from npgpt.backends.stages import list_stage
from npgpt.errors import BadCheckpoint


class Family(NamedTuple):
    kind: str  # "file:Class", so that a start imports only the family that it runs
    gguf: str = ""  # its general.architecture, unless its GGUF files have that of another family
    with_vision: str = ""  # the model_type of a model that sees or hears too, and has this text model by default

    def load(self) -> type[Architecture]:
        return resolve_name(f"{__name__}.{self.kind}")


FAMILIES = {  # by model_type
    "gpt2": Family("gpt2:GPT2", gguf="gpt2"),
    "gpt_neo": Family("gpt_neo:GPTNeo"),
    "gpt_bigcode": Family("gpt_bigcode:GPTBigCode", gguf="starcoder"),
    "gptj": Family("gptj:GPTJ", gguf="gptj"),
    "codegen": Family("gptj:CodeGen"),
    "gpt_neox": Family("gpt_neox:GPTNeoX", gguf="gptneox"),
    "falcon": Family("falcon:Falcon", gguf="falcon"),
    "RefinedWeb": Family("falcon:Falcon"),
    "RefinedWebModel": Family("falcon:Falcon"),
    "llama": Family("llama:Llama", gguf="llama"),
    "mistral": Family("mistral:Mistral", with_vision="mistral3"),
    "ministral3": Family("mistral:Ministral3", gguf="mistral3"),
    "qwen2": Family("qwen:Qwen2", gguf="qwen2"),
    "qwen3": Family("qwen:Qwen3", gguf="qwen3"),
    "qwen3_moe": Family("qwen:Qwen3MoE", gguf="qwen3moe"),
    "qwen3_next": Family("qwen3_5:Qwen3Next", gguf="qwen3next"),
    "qwen3_5_text": Family("qwen3_5:Qwen35", gguf="qwen35", with_vision="qwen3_5"),
    "qwen3_5_moe_text": Family("qwen3_5:Qwen35MoE", gguf="qwen35moe", with_vision="qwen3_5_moe"),
    "gpt_oss": Family("gpt_oss:GPTOSS", gguf="gpt-oss"),
    "smollm3": Family("smollm3:SmolLM3", gguf="smollm3"),
    "phi": Family("phi:Phi", gguf="phi2"),
    "phi3": Family("phi3:Phi3", gguf="phi3"),
    "gemma2": Family("gemma:Gemma2", gguf="gemma2"),
    "gemma3_text": Family("gemma:Gemma3", gguf="gemma3", with_vision="gemma3"),
    "gemma4_text": Family("gemma4:Gemma4", gguf="gemma4", with_vision="gemma4"),
    "gemma4_unified_text": Family("gemma4:Gemma4Unified", with_vision="gemma4_unified"),
    "lfm2": Family("lfm:LFM2", gguf="lfm2", with_vision="lfm2_vl"),
    "lfm3": Family("lfm:LFM3", gguf="lfm3", with_vision="lfm3_vl"),
    "granite": Family("granite:Granite", gguf="granite"),
    "granitemoehybrid": Family("granite:GraniteHybrid"),
    "olmo2": Family("olmo:OLMo2", gguf="olmo2"),
    "olmo3": Family("olmo:OLMo3"),
    "starcoder2": Family("starcoder2:StarCoder2", gguf="starcoder2"),
    "opt": Family("opt:OPT"),
    "bloom": Family("bloom:Bloom", gguf="bloom"),
    "xtts": Family("xtts:XTTS"),
    "bert": Family("bert:Bert", gguf="bert"),
    "roberta": Family("bert:Roberta"),
    "xlm-roberta": Family("bert:Roberta"),
    "distilbert": Family("bert:DistilBert"),
    "mpnet": Family("bert:MPNet"),
    "modernbert": Family("modernbert:ModernBert", gguf="modern-bert"),
    "nomic_bert": Family("bert:NomicBert", gguf="nomic-bert"),
}
_SANTACODER = Family("gpt_bigcode:SantaCoder")  # these two have the model_type of another
_EMBEDDING_GEMMA = Family("gemma:EmbeddingGemma", gguf="gemma-embedding")
GGUF_FAMILIES = {family.gguf: family for family in (*FAMILIES.values(), _EMBEDDING_GEMMA) if family.gguf}
WITH_VISION = {family.with_vision: name for name, family in FAMILIES.items() if family.with_vision}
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
    kind = FAMILIES[family].load()
    if family == "gpt2" and values.get("attention_head_type") == "multiquery":
        kind = _SANTACODER.load()
    elif family == "gemma3_text" and values.get("use_bidirectional_attention"):
        kind = _EMBEDDING_GEMMA.load()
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
