"""Targets for the files of a model, and for those that npgpt stores. Each takes a folder, and a way to run it."""

import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np

import npgpt
from npgpt.binding.memory import parse_size
from npgpt.binding.quantised_folder import stage_file
from npgpt.binding.spec import open_spec
from npgpt.checkpoints import hub, hub_client
from npgpt.checkpoints.readers.gguf import source as gguf_source
from npgpt.checkpoints.readers.gguf.header import read_header
from npgpt.checkpoints.readers.safetensors import read_table
from npgpt.checkpoints.readers.torch import read_pickle
from npgpt.inspection.report import inspect_model
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from npgpt.text.tokenizer import load_tokenizer
from tests.checkpoints.writers import save, save_gguf, save_int4, save_mixlab, save_sharded, tiny
from tests.fuzz.target import Target, of_json, of_text, start_of, table_of, whole
from tests.support import encoders
from tests.support.adapters import PACKED, copy_adapter
from tests.support.gguf_writer import vocabulary_settings, write_gguf
from tests.support.heads import sentence_transformer, without_head
from tests.support.tiny import GGUF as CONVERTED
from tests.support.tiny import TEXT_MODELS, TINY
from tests.support.torch_writer import write_torch


def runner(model, backend):
    def run():
        open_spec(model).listing()
        inspect_model(str(model))
        with npgpt.load(model, backend=backend, threads=1) as loaded:
            loaded.generate([1, 2], max_tokens=2, temperature=0)

    return run


def one_layer():
    config, tensors = tiny("gpt2")
    kept = {name: each for name, each in tensors.items() if ".h." not in name or ".h.0." in name}
    return config | {"n_layer": 1}, kept


def torch_pickle(folder, use):
    return pickle_of(save(folder, *one_layer(), "pytorch_model.bin") / "pytorch_model.bin", use)


def pickle_of(path, use):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (pickle,) = (name for name in members if name.endswith("/data.pkl"))

    def write(data):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (members | {pickle: data}).items():
                archive.writestr(name, content)

    return Target(members[pickle], write, use)


def torch_directory(folder, use):
    path = save(folder, *one_layer(), "pytorch_model.bin") / "pytorch_model.bin"
    body, mark, rest = path.read_bytes().partition(b"PK\1\2")
    return Target(mark + rest, lambda directory: path.write_bytes(body + directory), use)


def torch_legacy(folder, use):
    config, tensors = one_layer()
    path = save(folder, config, tensors, "pytorch_model.bin", legacy=True) / "pytorch_model.bin"
    return start_of(path, -sum(8 + each.nbytes for each in tensors.values()), use)


def mixlab(folder, file, part, use):
    save_mixlab(folder, *one_layer(), step=1)
    return part(folder / file, use)


def mixlab_map(folder, use):
    config, tensors = one_layer()
    path = save(folder, config, tensors) / "weight_map.json"
    path.write_text(json.dumps([{"hf": name, "shape": each.shape} for name, each in tensors.items()]))
    return whole(path, use)


def int4(folder, file, part, use):
    save_int4(folder, *one_layer(), offset=8)
    return part(folder / file, use)


def gguf(folder, name, kind, settings, use):
    return header_of(save_gguf(folder, name, kind, settings), use)


def header_of(path, use):
    data = path.read_bytes()
    entries = read_header(path, len(data), lambda offset, count: data[offset:][:count]).entries
    return start_of(path, min(each.offset for each in entries.values()), use)


def split_gguf(folder, use):
    write_gguf(folder / "model.gguf", *tiny("llama3"), most_tensors=8)
    return header_of(sorted(folder.iterdir())[1], use)


def packed_values(name, ending):
    """The tensors whose values, and not only their shapes, say how a matrix is laid out."""

    def build(folder, use):
        path = shutil.copytree(PACKED / name, folder, dirs_exist_ok=True) / "model.safetensors"
        tensor, data = next(each for key, each in read_table(path).items() if key.endswith(ending)), path.read_bytes()
        start, end = tensor.offset, tensor.offset + tensor.nbytes
        return Target(
            data[start:end], lambda new: path.write_bytes(data[:start] + new[: end - start] + data[end:]), use
        )

    return build


def quantised(folder, file, part, use):
    with tempfile.TemporaryDirectory() as original:
        quantise_to(open_spec(save(Path(original), *one_layer())), Recipe("int4", False, None), folder, 1, False)
    manifest = json.loads((folder / "npgpt.json").read_text())
    manifest["held_out"] = {"tokens": 64, "kl": 0.5, "top1_agreement": 0.5}
    manifest["digests"].pop(file, None)  # or no damage would reach the file's parser
    (folder / "npgpt.json").write_text(json.dumps(manifest))
    return part(folder / file, lambda: (str(inspect_model(str(folder), verify=True).held_out), use()))


def config_of(name):
    return lambda folder, use: whole(shutil.copytree(TINY / name, folder, dirs_exist_ok=True) / "config.json", use)


def adapter(folder, file, part, use):
    return part(copy_adapter("patterns", folder) / file, use)


def packed(name, file, part):
    return lambda folder, use: part(shutil.copytree(PACKED / name, folder, dirs_exist_ok=True) / file, use)


def trainer_pickle(folder, _):
    path = Path(shutil.copy(Path(__file__).parents[1] / "checkpoints/samples/trainer.pth", folder))
    return pickle_of(path, lambda: read_pickle(path))


def nanogpt(folder, use):
    config, tensors = one_layer()
    width = config["n_embd"]
    shapes = {"c_attn": (3 * width, width), "c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    state = {name: each for name, each in tensors.items() if not name.endswith(".bias")}
    state |= {name: np.zeros(shape, np.float32) for name in state for part, shape in shapes.items() if part in name}
    sizes = {name: config[name] for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
    write_torch(folder / "ckpt.pt", {"model": state, "model_args": sizes | {"block_size": config["n_positions"]}})
    return pickle_of(folder / "ckpt.pt", use)


def sentencepiece_settings():
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"]
    own = {"model": "llama", "tokens": pieces, "scores": [0.0] * 6, "token_type": [2, 3, 3, 1, 1, 1], "bos_token_id": 1}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def generation_config(folder, _):
    path = shutil.copytree(TINY / "llama", folder, dirs_exist_ok=True) / "generation_config.json"
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 3, "num_beams": 1, "max_new_tokens": 2}
    path.write_text(json.dumps(settings | {"eos_token_id": [0, 2], "bos_token_id": 1}))

    def run():
        with npgpt.load(folder, backend="numpy", model_defaults=True) as model:
            model.generate("", max_tokens=2)

    return whole(path, run)


def pooled(make, file, method):
    def build(folder, _):
        def run():
            with npgpt.load(folder / "model", backend="numpy") as model:
                getattr(model, method)(["The cat"])

        return whole(make(folder / "model") / file, run)

    return build


def embedder(file):
    return pooled(lambda folder: sentence_transformer(folder, "mean"), file, "embed")


def encoder_runner(model, *methods, **keywords):
    def run():
        inspect_model(str(model))
        with npgpt.load(model, backend="numpy", threads=1, **keywords) as loaded:
            for method in methods:
                getattr(loaded, method)(*["a cat"] * (method == "rerank"), ["The cat"])

    return run


def encoder(family, file, part, *methods):
    """An encoder with a classifier's head, a pooling, prompts and Dense modules."""

    def build(folder, _):
        pooling = {"pooling_mode": ["weightedmean"], "include_prompt": False}
        settings = encoders.SETTINGS["prompts"] | encoders.SETTINGS["dense"] | {"pooling": pooling}
        model = encoders.embedder(folder / "model", family, **settings)
        return part(model / file, encoder_runner(model, *methods))

    return build


def fits_gguf(value):
    items = value if isinstance(value, list) else [value]
    kinds = set(map(type, items))
    return kinds in ({bool}, {float}, {str}, set()) or (kinds == {int} and all(abs(each) < 1 << 63 for each in items))


def settings_of(path, use):
    """A GGUF file's settings as JSON, so that their values change, where changed bytes mostly hit their names."""
    data = path.read_bytes()
    header = read_header(path, len(data), lambda offset, count: data[offset:][:count])

    def run(**values):
        settings = {key: value for key, value in values.items() if fits_gguf(value)}
        with mock.patch.object(gguf_source, "read_header", return_value=header._replace(settings=settings)):
            use()

    return of_json({key: value for key, value in header.settings.items() if not key.startswith("tokenizer.")}, run)


def converted(path):
    return lambda folder, use: settings_of(Path(shutil.copy(path, folder)), use)


def converted_encoder(family, part):
    def build(folder, _):
        path = Path(shutil.copy(encoders.ENCODERS / f"{family}.gguf", folder))
        methods = ("embed", "rerank") if family == "roberta" else ("embed",)
        return part(path, encoder_runner(path, *methods, tokenizer=encoders.ENCODERS / family))

    return build


def gguf_vocabulary(kind, **own):
    """An encoder's kinds of tokenizer, in a file with a model that is quick to run."""
    pieces = ["[UNK]", "[CLS]", "[SEP]", "▁", "a", "▁a"]
    own |= {"model": kind, "tokens": pieces, "token_type": [2, 3, 3, 1, 1, 1], "unknown_token_id": 0}
    settings = {f"tokenizer.ggml.{key}": value for key, value in own.items()}

    def build(folder, _):
        path = write_gguf(folder / "model.gguf", *one_layer(), settings=settings)
        return header_of(path, lambda: load_tokenizer(open_spec(path).metadata_files).encode("a A"))

    return build


def unmerged(name, base, file, part):
    """An adapter that stays beside its base: named, or else on a base that is quantised."""

    def build(folder, _):
        keywords = {"adapter": folder} if base.parent == PACKED else {"adapters": {"a": folder}}

        def run():
            with npgpt.load(base, backend="numpy", threads=1, **keywords) as model:
                model.generate([1, 2], max_tokens=2, adapter="a" if "adapters" in keywords else None)

        return part(copy_adapter(name, folder) / file, run)

    return build


def quantised_with_heads(file, part):
    """A folder of version 3."""

    def build(folder, _):
        source, model = encoders.embedder(folder / "source", **encoders.SETTINGS["dense"]), folder / "model"
        quantise_to(open_spec(source), Recipe("int8", False, None), model, 1, False)
        manifest = json.loads((model / "npgpt.json").read_text())
        manifest["held_out"] = {"texts": 4, "mean_cosine": 0.5, "least_cosine": 0.5}
        manifest["digests"].pop(file, None)
        (model / "npgpt.json").write_text(json.dumps(manifest))
        return part(model / file, encoder_runner(model, "embed", "rerank"))

    return build


def hub_cache(folder, part):
    """A model in a cache of the Hub's. Whatever would ask the Hub itself is told that there is no network."""
    home, commit = folder / "models--owner--name", "a" * 40
    for name in ("snapshots", "refs", "trees"):
        (home / name).mkdir(parents=True)
    snapshot = save(home / "snapshots" / commit, *one_layer())
    sizes = {path.name: path.stat().st_size for path in snapshot.iterdir()} | {"sub/name.Q4_0.gguf": 9}
    (home / "refs/main").write_text(commit)
    listing = home / "trees" / f"{commit}.json"
    listing.write_text(json.dumps({"files": {name: {"size": size} for name, size in sizes.items()}}))
    offline = mock.Mock(side_effect=npgpt.Unavailable)

    def run(name="owner/name"):
        offline.reset_mock()
        calls = dict.fromkeys(("list_repository", "resolve", "download", "read_range"), offline)
        with mock.patch.dict(os.environ, HF_HUB_CACHE=str(folder)), mock.patch.multiple(hub_client, **calls):
            if (hub_id := hub.parse_id(name)) is None:
                raise npgpt.NpgptError("no id")
            store = hub.HubStore(hub_id, None)
            store.fetch(store.weights)
            if offline.called:
                raise npgpt.NpgptError("the cache did not suffice")

    return whole(listing, run) if part == "listing" else of_text("https://hf.co/owner/name/blob/main/config.json", run)


TORCH = {
    "torch-pickle": torch_pickle,
    "torch-directory": torch_directory,
    "torch-legacy": torch_legacy,
    "torch-trainer": trainer_pickle,
    "torch-nanogpt": nanogpt,
}
SAFETENSORS = {
    "safetensors": lambda folder, use: table_of(save(folder, *one_layer()) / "model.safetensors", use),
    "stacked-experts": lambda folder, use: table_of(save(folder, *tiny("gpt_oss")) / "model.safetensors", use),
    "index": lambda folder, use: whole(save_sharded(folder, *one_layer()) / "model.safetensors.index.json", use),
    "mixlab-config": lambda folder, use: mixlab(folder, "small.json", whole, use),
    "mixlab-table": lambda folder, use: mixlab(folder, "weights.safetensors", table_of, use),
    "mixlab-map": mixlab_map,
    "int4-map": lambda folder, use: int4(folder, "int4_metadata.json", whole, use),
    "int4-table": lambda folder, use: int4(folder, "model.safetensors", table_of, use),
}
GGUF = {
    "gguf": lambda folder, use: gguf(folder, "llama", "Q4_0", vocabulary_settings(TINY / "llama", "smollm"), use),
    "gguf-sentencepiece": lambda folder, use: gguf(folder, "gemma3_text", "BF16", sentencepiece_settings(), use),
    "gguf-split": split_gguf,
    "gguf-experts": lambda folder, use: gguf(folder, "qwen3_moe", "F16", None, use),
    **{f"config-gguf-{path.stem}": converted(path) for path in sorted(CONVERTED.glob("*.gguf"))},
    **{f"config-gguf-{name}-encoder": converted_encoder(name, settings_of) for name in encoders.GGUF_FAMILIES},
    "gguf-settings": lambda folder, use: settings_of(save_gguf(folder, "qwen3_yarn"), use),
    "gguf-encoder": converted_encoder("roberta", header_of),
    "gguf-wordpiece": gguf_vocabulary("bert"),
    "gguf-unigram": gguf_vocabulary("t5", scores=[-1.0] * 6, add_space_prefix=True, remove_extra_whitespaces=True),
}
PACKED_AND_ADAPTERS = {
    "adapter-config": lambda folder, use: adapter(folder, "adapter_config.json", whole, use),
    "adapter-table": lambda folder, use: adapter(folder, "adapter_model.safetensors", table_of, use),
    "unmerged-config": unmerged("patterns", PACKED / "gptq_desc_act", "adapter_config.json", whole),
    "unmerged-table": unmerged("dora_conv1d", PACKED / "gptq_conv1d", "adapter_model.safetensors", table_of),
    "named-adapter-config": unmerged("patterns", TINY / "llama", "adapter_config.json", whole),
    "named-adapter-table": unmerged("lora", TINY / "llama", "adapter_model.safetensors", table_of),
    **{f"{name}-config": packed(name, "config.json", whole) for name in ("gptq_v2", "compressed")},
    **{f"{name}-table": packed(name, "model.safetensors", table_of) for name in ("gptq_v2", "awq", "compressed")},
    "gptq-groups": packed_values("gptq_v2", "g_idx"),
    "compressed-shape": packed_values("compressed", "weight_shape"),
}
CONFIGS = {
    **{f"config-{name}": config_of(name) for name in TEXT_MODELS},
    **{f"config-encoder-{name}": encoder(name, "config.json", whole, "embed") for name in encoders.FAMILIES},
    "generation-config": generation_config,
    "modules": embedder("modules.json"),
    "pooling-config": embedder("1_Pooling/config.json"),
    "sentence-bert-config": embedder("sentence_bert_config.json"),
    "sentence-transformers-config": embedder("config_sentence_transformers.json"),
    "classifier-config": pooled(lambda folder: without_head(folder, "gpt2", labels=2), "config.json", "classify"),
    "reranker-config": encoder("modernbert", "config.json", whole, "rerank"),
    "reranker-table": encoder("bert", "model.safetensors", table_of, "rerank"),
    "dense-modules": encoder("bert", "modules.json", whole, "embed"),
    "dense-config": encoder("bert", "2_Dense/config.json", whole, "embed"),
    "dense-table": encoder("bert", "2_Dense/model.safetensors", table_of, "embed"),
    "listed-poolings": encoder("bert", "1_Pooling/config.json", whole, "embed"),
}
STORED = {
    "quantised-manifest": lambda folder, use: quantised(folder, "npgpt.json", whole, use),
    "quantised-table": lambda folder, use: quantised(folder, stage_file(1), table_of, use),
    "quantised-config": lambda folder, use: quantised(folder, "config.json", whole, use),
    "quantised-encoder-manifest": quantised_with_heads("npgpt.json", whole),
    "quantised-heads": quantised_with_heads("npgpt_heads.safetensors", table_of),
    "hub-listing": lambda folder, _: hub_cache(folder, "listing"),
    "hub-id": lambda folder, _: hub_cache(folder, "id"),
    "size": lambda *_: of_text("1.5 GiB", parse_size),
}
