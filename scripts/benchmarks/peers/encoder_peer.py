"""An embedder as a worker for scripts/benchmarks/encoders.py. Tokenising and pooling are timed with the model.

Usage: encoder_peer.py ENGINE float|int8 THREADS MODEL ONNX_MODEL PASSAGES.json
"""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np
import worker

QUERY = "Which ships took part in the battle of Jutland?"
BATCHES = 1, 4, 8, 16, 32, 64


def npgpt_embedders(kind, threads, name, *_):
    import npgpt

    return {"default": npgpt.load(name, quant="int8" if kind == "int8" else None, threads=threads).embed}


def torch_embedders(_, threads, name, *__):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(name, device="cpu")  # it sorts the texts by length itself
    return {
        f"batch={n}": lambda texts, n=n: model.encode(texts, batch_size=n, normalize_embeddings=True) for n in BATCHES
    }


def onnx_embedders(kind, threads, name, onnx_name, scratch):
    """The graph as it was exported, and with attention fused. A session optimises either further."""
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    settings = json.loads(Path(hf_hub_download(name, "sentence_bert_config.json")).read_text())
    tokenizer.enable_truncation(settings["max_seq_length"])
    graphs = {graph: str(scratch / f"{graph}-{kind}.onnx") for graph in ("exported", "fused")}
    Path(graphs["exported"]).write_bytes(Path(hf_hub_download(onnx_name, "onnx/model.onnx")).read_bytes())
    optimize_model(graphs["exported"], "bert").save_model_to_file(graphs["fused"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads

    def embed(session, batch, texts):
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(each) for each in ids]), []
        for start in range(0, len(ids), batch):
            rows = [ids[index] for index in order[start : start + batch]]
            mask = np.arange(len(rows[-1])) < np.array([[len(row)] for row in rows])
            padded = np.zeros(mask.shape, np.int64)
            padded[mask] = np.concatenate(rows)
            feed = {"input_ids": padded, "attention_mask": mask.astype(np.int64), "token_type_ids": padded * 0}
            hidden = session.run(None, feed)[0]
            vectors.append(np.einsum("btw,bt->bw", hidden, mask.astype(np.float32)))
        sums = np.concatenate(vectors)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    embedders = {}
    for graph, path in graphs.items():
        if kind == "int8":
            quantize_dynamic(path, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        embedders |= {f"{graph},batch={n}": lambda texts, s=session, n=n: embed(s, n, texts) for n in BATCHES}
    return embedders


def main(engine, kind, threads, name, onnx_name, file):
    build = {"npgpt": npgpt_embedders, "sentence-transformers": torch_embedders, "onnxruntime": onnx_embedders}[engine]
    embedders = build(kind, int(threads), name, onnx_name, Path(file).parent)
    passages = json.loads(Path(file).read_text())

    def seconds(embed, texts):
        start = time.perf_counter()
        embed(texts)
        return time.perf_counter() - start

    def measure(workload, setting):
        embed = embedders[setting]
        if workload == "vectors":
            return embed(passages[:32]).tolist()
        if workload == "query":
            return median(seconds(embed, [QUERY]) for _ in range(25))
        if workload == "trial":  # runs of neighbours in length, so that batches are padded as in the whole
            ordered = sorted(passages, key=len)
            starts = range(len(ordered) // 8, len(ordered), max(BATCHES[-1], len(ordered) // 4))
            return seconds(embed, [text for start in starts for text in ordered[start : start + BATCHES[-1]]])
        return seconds(embed, passages)

    worker.answer(embedders, version(engine), measure)


if __name__ == "__main__":
    main(*sys.argv[1:])
