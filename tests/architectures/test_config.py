import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npgpt.architectures import build_architecture
from npgpt.backends.ops import Stage
from npgpt.backends.stages import forward, list_stage
from npgpt.binding.names import count_parameters, expected_shapes
from npgpt.errors import NpgptError
from tests.support.tiny import TEXT_MODELS, TINY, assert_golden, edit_config

CONFIGS = {name: json.loads((TINY / name / "config.json").read_text()) for name in TEXT_MODELS}


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gpt2", "model_type", "mamba"),
        ("gpt2", "model_type", None),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "pruned_heads", {"0": [1]}),
        ("gpt2", "activation_function", "quick_gelu"),
        ("gpt2", "n_layer", 10**9),
        ("gpt2", "n_embd", 64.5),
        ("gpt2", "n_head", True),
        ("gpt2", "layer_norm_epsilon", float("nan")),
        ("gpt2", "tie_word_embeddings", "no"),
        ("gpt_neo", "attention_types", [[["global"], 10**12]]),
        ("gpt_neo", "attention_types", [[["global", "sparse"], 1]]),
        ("gptj", "rope_scaling", {"type": "linear", "factor": 2}),
        ("gpt_neox", "rope_scaling", {"type": "dynamic", "factor": 2}),
        ("falcon_40b", "parallel_attn", False),
        ("falcon_rw", "apply_residual_connection_post_layernorm", True),
        ("llama", "rope_parameters", {"rope_type": "llama3"}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_interleaved", True),
        ("llama", "rope_scaling", {"rope_type": "dynamic", "factor": 2}),
        ("llama", "rope_scaling", "linear"),
        ("llama", "rope_scaling", {"rope_type": "linear", "factor": 0}),
        ("phi3", "rope_scaling", {"type": "longrope", "short_factor": [1], "long_factor": [1]}),
        ("mistral", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "layer_types", ["full_attention", "linear_attention"]),
        ("smollm3", "no_rope_layers", [1]),
        ("gemma3_text", "attn_logit_softcapping", 30.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("opt", "layer_norm_elementwise_affine", False),
        ("llama", "is_causal", False),
        ("qwen3_next", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3_next", "output_gate_type", "sigmoid"),
        ("qwen3_next", "mlp_only_layers", 1),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("lfm2", "conv_L_cache", 10**6),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 1),
        ("gemma4_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("granitemoehybrid", "layer_types", ["attention", "mamba"]),
        ("granitemoehybrid", "num_local_experts", 4),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(name, setting, value):
    with pytest.raises(NpgptError, match=setting):
        build_architecture(CONFIGS[name] | {setting: value})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"n_head": 5}, "64 can't be split among 5"),
        ("llama", {"num_key_value_heads": 3}, "among 3 key-value"),
        ("gptj", {"rotary_dim": 26}, "26 of a head's 24"),
        ("codegen", {"n_head": 6}, "4 groups"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "4 value heads can't be split among 3"),
        ("gemma4_text", {"num_global_key_value_heads": 3}, "among 3 key-value"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 300}, "less than the vocab"),
    ],
)
def test_sizes_that_do_not_divide(name, changes, message):
    with pytest.raises(NpgptError, match=message):
        build_architecture(CONFIGS[name] | changes)


@pytest.mark.parametrize(
    ("family", "need"),
    [
        *[("qwen4_exp", "Qwen4's"), ("muse_glimmer", "Muse's"), ("nemotron_h", "Mamba-2")],
        *[("deepseek_v3", "multi-head latent"), ("lfm2_moe", "a router")],
    ],
)
def test_a_family_that_we_lack_is_refused_with_what_it_needs(family, need):
    with pytest.raises(NpgptError, match=f"'{family}' .model_type., which needs {need}"):
        build_architecture({"model_type": family})


@pytest.mark.parametrize(("outer", "inner", "tied"), [(False, True, False), (True, False, True), (None, True, True)])
def test_a_model_with_vision_decides_whether_its_text_model_is_tied(outer, inner, tied):
    text = CONFIGS["qwen3_5"]["text_config"] | {"tie_word_embeddings": inner}
    architecture = build_architecture(CONFIGS["qwen3_5"] | {"tie_word_embeddings": outer, "text_config": text})
    assert (architecture.output is architecture.tokens) == tied


def test_the_old_falcon_decoder_has_one_kv_head_whatever_num_kv_heads_says():
    config = {"hidden_size": 4544, "num_attention_heads": 71, "num_kv_heads": 71, "multi_query": True}
    assert build_architecture(CONFIGS["falcon_7b"] | config).dims.kv_heads == 1


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {"n_embd": None, "hidden_size": 64, "n_layer": None, "num_hidden_layers": 3}),
        ("gpt_neo", {"attention_types": None, "attention_layers": ["global", "local"]}),
        ("phi3_long", {"rope_scaling": {"type": "su", "short_factor": [1, 1.2, 1.5], "long_factor": [1.1, 3, 9]}}),
        ("smollm3", {"no_rope_layer_interval": None, "no_rope_layers": [1, 0]}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1], "block_ff_dim": 40, "intermediate_size": 7}),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}),  # which transformers ignores in this family
        ("gemma4_text", {"vocab_size_per_layer_input": 0}),
        ("qwen3_next", {"layer_types": None, "full_attention_interval": 2}),
        (
            "gemma4_text",
            {"global_head_dim": 99, "per_layer_config": {"01": {"head_dim": 16, "num_key_value_heads": 1}}},
        ),
        ("llama", {"rope_theta": 7}),  # rope_parameters wins
        ("refinedweb", {"hidden_size": None, "n_embed": 32, "auto_map": {"AutoModel": "modelling_RW.RWModel"}}),
    ],
)
def test_other_spellings(tiny_copy, name, changes):
    assert_golden(edit_config(tiny_copy(name), **changes), name)


@pytest.mark.parametrize(("setting", "value"), [("multi_query", False), ("scale_attn_by_inverse_layer_idx", True)])
def test_santacoders_first_files_have_one_kv_head_and_one_scale(setting, value):
    with pytest.raises(NpgptError, match=setting):
        build_architecture({"model_type": "gpt2", "attention_head_type": "multiquery", setting: value})


def test_mistral_has_a_window_unless_its_config_says_null():
    config = {key: value for key, value in CONFIGS["mistral"].items() if key != "sliding_window"}
    assert list_stage(build_architecture(config)).stored[0].window == 4096
    assert list_stage(build_architecture(config | {"sliding_window": None})).stored[0].window is None


def test_parameters_of_gpt2():
    assert count_parameters(build_architecture({"model_type": "gpt2"})) == 124_439_808


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.integers() | st.floats() | st.sampled_from(["local", "gelu"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["rope_theta", "type"]), inner),
    max_leaves=4,
)


class Widths:
    """Operations on tensors that are only their widths, which must suit the weights."""

    def __init__(self):
        self.streams = {}

    def embed(self, tokens, positions=None, types=None, gain=1):
        return (tokens or positions).inputs

    def linear(self, x, weight, activation=None, times=None, add=None):
        assert (x, sum(weight.sections)) in ((weight.inputs, 0), (weight.inputs, weight.outputs))
        assert {times, add} <= {None, weight.outputs}
        return weight.outputs

    def norm(self, x, norm, add=None):
        assert x % norm.width == 0
        return self.scale(x, 1, add)

    def scale(self, x, factor, add=None):
        assert add in (None, x)
        return x

    def gate(self, x, gates, add=None):
        assert x % gates == 0
        return self.scale(x, 1, add)

    def columns(self, x, start, stop):
        assert 0 <= start < stop <= x
        return stop - start

    def join(self, *parts):
        return sum(parts)

    def experts(self, x, experts, by=None, add=None):
        return self.linear(self.linear(x, experts.gate), experts.down, add=add)

    def causal_conv(self, x, convolution):
        assert x == convolution.channels
        return x

    def gated_delta(self, qkv, gates, rule):
        values = rule.value_heads * rule.value_size
        assert (qkv, gates) == (2 * rule.key_heads * rule.key_size + values, 2 * rule.value_heads)
        return values

    def store_kv(self, qkv, heads, entry):
        assert qkv == (heads.heads + 2 * heads.kv_heads) * heads.head_size

    def attend(self, queries, heads, entry):
        assert queries >= heads.heads * heads.head_size
        return heads.heads * heads.head_size


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(TEXT_MODELS), st.data())
def test_any_config_is_consistent_or_refused(name, data):
    config = CONFIGS[name].get("text_config", CONFIGS[name])
    changes = data.draw(st.dictionaries(st.sampled_from(sorted(config)), VALUES, min_size=1, max_size=2))
    try:
        architecture = build_architecture(config | changes)
    except NpgptError:
        return
    assert all(size > 0 for shape in expected_shapes(architecture).values() for size in shape)
    forward(architecture, Widths(), Stage.whole(architecture.dims), None)
