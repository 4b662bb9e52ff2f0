"""llama.cpp on GGUF files.

Usage: llama_cpp_peer.py speed FILE THREADS            a worker for the benchmark
       llama_cpp_peer.py quality IDS.npy THREADS EXACT FILE...   each file's KL from the exact one, on windows of ids
       llama_cpp_peer.py experts FILE                  the experts of the decode workload: [layers, tokens, chosen]
"""

import ctypes
import json
import re
import sys
from collections import defaultdict

import llama_cpp as llama
import numpy as np
from worker import BATCH, DECODE, PREFILLS, Steps, answer

QUIET = llama.llama_log_callback(lambda *_: None)


def load(path):
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    return model or sys.exit(f"llama.cpp could not load {path}")


class Engine:
    def __init__(
        self, model, threads, context, sequences=1, flash_attention=True, unified=True, int8_cache=False, observer=None
    ):
        options = llama.llama_context_default_params()
        if observer:
            options.cb_eval = observer
        options.n_ctx, options.n_seq_max, options.kv_unified = context, sequences, unified
        options.n_threads = options.n_threads_batch = threads
        options.n_batch = max(PREFILLS.values())
        options.flash_attn_type = int(flash_attention)
        if int8_cache:
            options.type_k = options.type_v = llama.GGML_TYPE_Q8_0
        self.context = llama.llama_init_from_model(model, options)
        self.batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self.vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(self, ids, position, all_logits=False):
        if position == 0:
            llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        batch, tokens = self.batch, ids.shape[1]
        batch.n_tokens = ids.size
        for i, token in enumerate(ids.ravel().tolist()):
            batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, position + i % tokens, 1
            batch.seq_id[i][0], batch.logits[i] = i // tokens, all_logits or i % tokens == tokens - 1
        if llama.llama_decode(self.context, batch):
            sys.exit("llama_decode failed")
        rows = ids.size if all_logits else len(ids)
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), (rows, self.vocab))

    def log_probabilities(self, ids):
        logits = self.step(ids[None], 0, all_logits=True).astype(np.float64)
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def speed(path, threads):
    """Settings: either attention path; for a batch, one cache for all sequences or one each; and a Q8_0 cache."""
    loaded, engines = load(path), {}
    context = min(llama.llama_model_n_ctx_train(loaded), 4608)

    def rate(workload, setting):
        flash, unified, int8_cache = "flash" in setting, "split" not in setting, "q8" in setting
        batched = workload == "batch"
        if not (batched or unified) or (int8_cache and not workload.startswith("long")):
            return 0  # not a setting of this workload
        if (batched, setting) not in engines:
            size = (1024 if unified else 256 * BATCH, BATCH) if batched else (context, 1)
            engine = Engine(loaded, int(threads), *size, flash, unified, int8_cache)
            engines[batched, setting] = Steps(engine.step, context)
        return engines[batched, setting].rate(workload)

    answer(["flash", "plain", "flash,split", "plain,split", "flash,q8"], f"llama-cpp-python {llama.__version__}", rate)


def experts(path):
    from llama_cpp._ggml import libggml as ggml

    ggml.ggml_get_name.restype, chosen = ctypes.c_char_p, defaultdict(list)

    @llama.ggml_backend_sched_eval_callback
    def observer(address, asking, _):
        """Called with each node of the graph to ask if it is wanted, and again once a wanted one is computed."""
        tensor = ctypes.c_void_p(address)
        name = ggml.ggml_get_name(tensor)
        if asking:
            return bool(re.fullmatch(rb"ffn_moe_topk-\d+", name)) and ggml.ggml_nrows(tensor) == 1
        ids = (ctypes.c_int32 * ggml.ggml_nelements(tensor))()
        ggml.ggml_backend_tensor_get(tensor, ids, ctypes.c_size_t(0), ctypes.c_size_t(ctypes.sizeof(ids)))
        chosen[name].append(list(ids))
        return True

    Steps(Engine(load(path), 1, 512, observer=observer).step, 512).rate("decode")
    print(json.dumps([tokens[-DECODE:] for tokens in chosen.values()]))


def quality(ids_file, threads, *paths):
    exact, *rounded = (Engine(load(path), int(threads), 512) for path in paths)
    divergences = []
    for window in np.load(ids_file):
        p = exact.log_probabilities(window)
        divergences.append([(np.exp(p) * (p - each.log_probabilities(window))).sum(-1).mean() for each in rounded])
    print(json.dumps(np.mean(divergences, axis=0).tolist()))


if __name__ == "__main__":
    llama.llama_log_set(QUIET, None)
    llama.llama_backend_init()
    {"speed": speed, "quality": quality, "experts": experts}[sys.argv[1]](*sys.argv[2:])
