"""Looking inside a loaded model, in the ways that need its weights in this process."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from npgpt.backends.cache_layout import CacheLayout, cache_format, pages_for
from npgpt.backends.native.backend import NativeBackend
from npgpt.backends.native.team import Team
from npgpt.backends.numpy.backend import NumpyBackend
from npgpt.backends.numpy.ops import attention_maps
from npgpt.backends.ops import Stage
from npgpt.backends.stages import list_stage
from npgpt.backends.step import MAX_ROWS, Need, Output, Span
from npgpt.binding.memory import in_units
from npgpt.engine.request import ONLY_ENCODES, PromptReader, Request
from npgpt.errors import InvalidRequest, Unavailable
from npgpt.loading.load import Runtime
from npgpt.system.checks import float_array
from npgpt.system.host import available_memory


def attentions(runtime: Runtime, ids: Sequence[int], base: Request) -> np.ndarray:
    """float32 [attention layers, heads, tokens, tokens]. The kernels never hold these, so NumPy makes them anew."""
    main, network = _own_backend(runtime, "attentions"), runtime.spec.architecture
    ids, dims = runtime.engine.limits.check_ids(ids), network.dims
    size = 4 * (len(list_stage(network).attended) + 2) * dims.heads * len(ids) ** 2  # with the work on one layer
    if size > available_memory():
        raise Unavailable(f"the attentions of {len(ids)} tokens need {in_units(size)}, which is not free; give fewer")
    qkv: dict[int, np.ndarray] = {}

    def take(index: int, output: Output) -> None:
        for block, rows in (output.qkv or {}).items():
            if block not in qkv:
                qkv[block] = np.empty((len(ids), rows.shape[1]), np.float32)
            qkv[block][index : index + len(rows)] = rows

    runtime.engine.run([replace(base, prompt=ids, reader=PromptReader(take, need=Need.QKV), reuse=False)])
    return attention_maps(network, main.weights.norms, qkv, len(ids) > (dims.short_context or dims.context))


def unembed(runtime: Runtime, hidden: object) -> np.ndarray:
    """float32 [..., vocab]. Each call has a backend of its own, so it shares only the weights with other threads."""
    main, network = _own_backend(runtime, "unembed"), runtime.spec.architecture
    if not network.dims.causal:
        raise InvalidRequest(ONLY_ENCODES)
    if not runtime.spec.has_head:
        raise InvalidRequest("unembed needs a head (lm_head.weight), and this checkpoint has none")
    values = float_array("hidden", hidden, network.dims.width)
    rows = values.reshape(-1, network.dims.width)
    result = np.empty((len(rows), network.dims.vocab), np.float32)
    stage, pages = Stage(head=True), range(pages_for(MAX_ROWS))
    layout = CacheLayout.of(network, cache_format(None, False, None), stage, kind="full").with_pages(len(pages))
    parts = network, main.weights, stage, layout
    head = NativeBackend(*parts, Team(main.team.threads)) if isinstance(main, NativeBackend) else NumpyBackend(*parts)
    with closing(head):
        for start in range(0, len(rows), size := min(MAX_ROWS, network.dims.context)):
            some = rows[start : start + size]
            result[start : start + size] = head.step([Span(some, 0, 0, [pages], len(some))]).logits
    return result.reshape(*values.shape[:-1], network.dims.vocab)


def _own_backend(runtime: Runtime, call: str) -> NativeBackend | NumpyBackend:
    if not isinstance(backend := runtime.engine.backend, NativeBackend | NumpyBackend):
        raise InvalidRequest(f"{call} needs the weights in this process, so a pipeline can't give it: use npgpt.load")
    return backend
