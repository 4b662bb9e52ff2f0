"""Each operation in plain NumPy: the oracle of the kernels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from npgpt.backends.ops import Activation, AttentionSpec, Convolution, DeltaRule, Experts, Network, Norm, Rotary
from npgpt.backends.stages import list_stage
from npgpt.backends.step import Span
from npgpt.kernels.calls import BYTE_BLOCK, OUTLIER
from npgpt.system.arrays import round_up
from npgpt.weights.format import FLOAT16, GROUP, PANEL, Format
from npgpt.weights.matrix import Matrix, hadamard
from npgpt.weights.projection import Affine, LowRank, Projection, Weights

_WEIGHTS_AT_ONCE = 1 << 20  # unpacked to float32
_QUERIES_AT_ONCE = 64  # of an attention map: they stay in the CPU's cache, and skip most of what is masked
_LARGEST_FLOAT16 = 65504
_ERFC = (0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196, 1.00002368)


def _gelu_erf(x: np.ndarray) -> np.ndarray:
    """NumPy has no erf. This Chebyshev fit of erfc has a relative error under 1.2e-7."""
    z = np.abs(x) * 0.5**0.5
    t = 1 / (1 + 0.5 * z)
    exponent = np.zeros_like(t)
    for coefficient in _ERFC:
        exponent += coefficient
        exponent *= t
    return np.maximum(x, 0) - 0.5 * np.abs(x) * t * np.exp(exponent - z * z - 1.26551223)


ACTIVATIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
    "gelu_erf": _gelu_erf,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),
}


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def normalise(x: np.ndarray, norm: Norm, norms: Mapping[str, Affine]) -> np.ndarray:
    affine = norm.affine(norms)
    if not norm.rms:
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon) * affine.weight
    return x if affine.bias is None else x + affine.bias


def _round_to_int8(x: np.ndarray, scale_type: type = np.float32, paired: bool = False) -> np.ndarray:
    """x as int8 codes can hold it, with one scale along its last axis. If `paired`, two neighbours' sum fits too."""
    fitting = np.concatenate([x, x[..., ::2] + x[..., 1::2]], axis=-1) if paired else x
    peak = np.maximum(np.abs(fitting).max(-1, keepdims=True), np.float32(1e-30))
    return np.rint(x * (127 / peak)) * (peak / 127).astype(scale_type)


def quantise_activations(x: np.ndarray, format: Format) -> np.ndarray:
    """x rotated, as int8 codes and a scale for each group can hold it."""
    return _round_to_int8(hadamard(x).reshape(len(x), -1, format.group), paired=format.paired).reshape(len(x), -1)


def round_activations(x: np.ndarray, run: int) -> np.ndarray:
    """x as int8 codes with a scale for each run can hold it. A group that has an outlier gets a second such term."""

    def rounded(groups: np.ndarray) -> np.ndarray:
        return _round_to_int8(groups.reshape(len(x), -1, run)).reshape(groups.shape)

    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % GROUP))).reshape(len(x), -1, GROUP)
    has_outlier = np.abs(groups).max(-1) > OUTLIER * np.abs(x).mean(-1, keepdims=True)
    first = rounded(groups)
    return (first + rounded(groups - first) * has_outlier[..., None]).reshape(len(x), -1)[:, : x.shape[1]]


def _multiply(x: np.ndarray, matrix: Matrix, float_activations: bool) -> np.ndarray:
    format = matrix.format
    if matrix.input_map:
        x = x[:, matrix.input_map.order] * np.array(matrix.input_map.scale, np.float32)
        matrix = replace(matrix, input_map=None)
    if format.rotated:
        x = quantise_activations(x, format)
    elif format.coded and not float_activations:
        x = round_activations(x, format.run)
    rows = round_up(max(1, _WEIGHTS_AT_ONCE // x.shape[1]), 16)
    slabs = (matrix.read_rotated(row, min(row + rows, matrix.rows)) for row in range(0, matrix.rows, rows))
    return np.concatenate([x @ slab.T for slab in slabs], axis=1)


def project(x: np.ndarray, projection: Projection, float_activations: bool = False) -> np.ndarray:
    """Multiply rows by a projection, as its docstring says, without its adapters."""
    inputs = x if projection.shift is None else x - projection.shift
    inputs = inputs if projection.scale is None else inputs * projection.scale
    y = np.concatenate([_multiply(inputs, part, float_activations) for part in projection.parts], axis=1)
    if projection.bias is not None:
        y += projection.bias
    if projection.mean_row is not None:
        y += (x @ projection.mean_row)[:, None]
    return y


def adapt(x: np.ndarray, y: np.ndarray, adapter: LowRank) -> np.ndarray:
    """What an adapter makes of a projection's outputs y for rows x."""
    y = y.copy()
    reduced = _multiply(x, adapter.a, True) * adapter.scales if adapter.b else x
    for row, column, matrix in adapter.b:
        y[:, row : row + matrix.rows] += _multiply(reduced[:, column : column + matrix.columns], matrix, True)
    return y if adapter.affine is None else y * adapter.affine[0] + adapter.affine[1]


def route(logits: np.ndarray, experts: Experts) -> tuple[np.ndarray, np.ndarray]:
    """[tokens, chosen] twice: each token's experts, best first, and their shares of its output."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : experts.chosen]
    weights = np.exp(logits - logits.max(1, keepdims=True))
    shares = np.take_along_axis(weights, chosen, axis=1)
    return chosen, shares / (shares if experts.renormalise else weights).sum(1, keepdims=True)


def expert_hidden(x: np.ndarray, experts: Experts, index: int, weights: Weights) -> np.ndarray:
    """What one expert's gate and up matrices make of these rows."""
    gate, up = (
        project(x, weights.projections[each.key].expert(index, each.outputs), weights.float_activations)
        for each in (experts.gate, experts.up)
    )
    if (limit := experts.limit) is None:
        return ACTIVATIONS[experts.activation](gate) * up
    return ACTIVATIONS["silu"](1.702 * np.minimum(gate, limit)) / 1.702 * (up.clip(-limit, limit) + 1)


def mix_experts(x: np.ndarray, logits: np.ndarray, experts: Experts, weights: Weights) -> np.ndarray:
    chosen, shares = route(logits, experts)
    if experts.scales:
        shares *= weights.norms[experts.scales.key].weight[chosen]
    y = np.zeros((len(x), experts.down.outputs), np.float32)
    for index in np.unique(chosen).tolist():
        tokens, ranks = np.nonzero(chosen == index)
        down = weights.projections[experts.down.key].expert(index, experts.down.outputs)
        hidden = expert_hidden(x[tokens], experts, index, weights)
        y[tokens] += shares[tokens, ranks, None] * project(hidden, down, weights.float_activations)
    return y


def convolve(layer: Convolution, affine: Affine, earlier: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One token's step: the rows that the next token needs, and the output."""
    rows = np.concatenate([earlier, row[None]])
    y = (rows * affine.weight.reshape(-1, layer.taps).T).sum(0) + (0 if affine.bias is None else affine.bias)
    return rows[1:], ACTIVATIONS[layer.activation](y) if layer.activation else y


def apply_delta_rule(
    rule: DeltaRule, norms: Mapping[str, Affine], state: np.ndarray, row: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One token's step, whose row ends with its gates: the new state, and the output."""
    qk, v, gates = np.split(row, [2 * rule.key_heads * rule.key_size, -2 * rule.value_heads])
    qk = qk.reshape(2, rule.key_heads, 1, -1)
    qk = qk / np.sqrt(np.square(qk).sum(-1, keepdims=True) + 1e-6)
    q, k = qk.repeat(rule.value_heads // rule.key_heads, axis=1)
    b, a = gates.reshape(2, -1, 1, 1)
    log_decay, step_bias = (norms[each.key].weight[:, None, None] for each in (rule.log_decay, rule.step_bias))
    state = state * np.exp(-np.exp(log_decay) * np.logaddexp(0, a + step_bias))
    state = state + k.transpose(0, 2, 1) * (sigmoid(b) * (v.reshape(len(k), 1, -1) - k @ state))
    return state, (q @ state).ravel() * np.float32(rule.key_size**-0.5)


def prepare_heads(
    x: np.ndarray, attention: AttentionSpec, norms: Mapping[str, Affine], span: Span, are_keys: bool
) -> np.ndarray:
    """A span's queries or keys, as [tokens, heads, size], with their norm and RoPE applied."""
    if attention.qk_norms:
        x = normalise(x, attention.qk_norms[are_keys], norms)
    if rotary := attention.rotary:
        x = _apply_rope(x, rotary, rotary.table(span.slot + np.arange(len(x)), span.long))
    if attention.query_growth and not are_keys:
        x = x * attention.query_gains(span.slot + np.arange(len(x)))[:, None, None]
    return x


def _apply_rope(x: np.ndarray, rotary: Rotary, table: np.ndarray) -> np.ndarray:
    cos, sin = table.transpose(1, 0, 2)[:, :, None]
    dims, half = rotary.dims, rotary.dims // 2
    first, second = (slice(0, dims, 2), slice(1, dims, 2)) if rotary.adjacent else (slice(half), slice(half, dims))
    rotated = x.copy()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated


def attention_weights(
    q: np.ndarray,
    k: np.ndarray,
    attention: AttentionSpec,
    norms: Mapping[str, Affine],
    causal: bool,
    frames: np.ndarray | None = None,
) -> np.ndarray:
    """[heads, queries, keys]: how the last len(q) tokens of a sequence attend to its keys."""
    if frames is not None:
        axes = frames[:, 1, : q.shape[2]].repeat(attention.heads // attention.kv_heads, axis=0)
        q = _round_off_axis(q, axes, partial(_round_to_int8, paired=True))
    slots = np.arange(len(k))
    distance = slots[-len(q) :, None] - slots
    grouped = q.transpose(1, 0, 2).reshape(attention.kv_heads, -1, q.shape[2])
    scores = (grouped @ k.transpose(1, 2, 0)).reshape(attention.heads, len(q), -1)
    scores *= np.float32(attention.scale)
    if cap := attention.soft_cap:
        scores = np.tanh(scores / cap) * cap
    if attention.alibi:
        scores += attention.alibi_bias(slots)[:, None]
    if attention.buckets:
        scores += attention.relative_bias(norms[attention.buckets.key].weight, -distance)
    seen = ((distance >= 0) | (not causal)) & (np.abs(distance) < (attention.window or len(k)))
    scores += np.where(seen, 0, -np.inf).astype(np.float32)
    sink = norms[attention.sinks.key].weight[:, None, None] if attention.sinks else np.float32(-np.inf)
    peak = np.maximum(scores.max(-1, keepdims=True), sink)
    scores -= peak
    probs = np.exp(scores, out=scores)
    probs /= probs.sum(-1, keepdims=True) + np.exp(sink - peak)
    return probs


def attention_maps(
    network: Network, norms: Mapping[str, Affine], qkv: Mapping[int, np.ndarray], long: bool
) -> np.ndarray:
    """[attention layers, heads, tokens, tokens], from `Output.qkv` of all the tokens of a sequence."""
    attended, span = list_stage(network).attended, Span((), 0, 0, (), 0, long=long)
    tokens = len(qkv[min(attended)])
    at_once = _QUERIES_AT_ONCE if network.dims.causal else tokens
    maps = np.zeros((len(attended), network.dims.heads, tokens, tokens), np.float32)
    for out, (block, (attention, entry)) in zip(maps, attended.items(), strict=True):
        own, stored = (qkv[each].reshape(tokens, -1, attention.head_size) for each in (block, entry))
        q = prepare_heads(own[:, : attention.heads], attention, norms, span, are_keys=False)
        k = stored[:, attention.heads : attention.heads + attention.kv_heads]
        k = prepare_heads(k, list_stage(network).stored[entry], norms, span, are_keys=True)
        for start in range(0, tokens, at_once):
            rows, seen = slice(start, start + at_once), slice(start + at_once)
            out[:, rows, seen] = attention_weights(q[rows], k[seen], attention, norms, network.dims.causal)
    return maps


def mix_values(probs: np.ndarray, v: np.ndarray, rounded: bool) -> np.ndarray:
    """[queries, heads x size]. With an int8 cache, the probabilities are `rounded`."""
    heads, queries, slots = probs.shape
    probs = probs.reshape(v.shape[1], -1, slots)
    mixed = (_round_probabilities(probs, v) if rounded else probs) @ v.transpose(1, 0, 2)
    return mixed.reshape(heads, queries, -1).transpose(1, 0, 2).reshape(queries, -1)


def round_for_cache(k: np.ndarray, v: np.ndarray, format: Format, frames: np.ndarray | None) -> list[np.ndarray]:
    """Keys and values as a cache in this format holds them. Only int8 has `key_frames`."""
    if format == FLOAT16:
        return [x.clip(-_LARGEST_FLOAT16, _LARGEST_FLOAT16).astype(np.float16) for x in (k, v)]
    if frames is None:
        return [k, v]
    offsets, axes = frames[..., : k.shape[2]].transpose(1, 0, 2)
    return [_round_off_axis(k - offsets, axes, partial(_round_to_int8, scale_type=np.float16)), _round_to_int8(v)]


def _round_off_axis(x: np.ndarray, axes: np.ndarray, round_groups: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Rotate and round heads, but for their component along each one's axis, which gets a dimension of its own."""
    along = (x * axes).sum(-1, keepdims=True)
    rounded = round_groups(hadamard((x - along * axes).reshape(-1, x.shape[2])).reshape(-1, GROUP))
    return np.concatenate([rounded.reshape(*x.shape[:2], -1), along], axis=-1)


def _round_probabilities(probs: np.ndarray, v: np.ndarray) -> np.ndarray:
    """[KV heads, queries, slots], as bytes hold their products with the values' scales: see int8_attention.py."""
    scales = np.abs(v).max(-1).T[:, None].clip(1e-20)
    weights = np.pad(probs * scales, ((0, 0), (0, 0), (0, -len(v) % BYTE_BLOCK)))
    blocks = weights.reshape(*probs.shape[:2], -1, BYTE_BLOCK // PANEL, PANEL)
    top = blocks.sum(-2, keepdims=True).max(-1, keepdims=True).clip(1e-30)
    return (np.rint(blocks * (255 / top)) * (top / 255)).reshape(weights.shape)[..., : len(v)] / scales
