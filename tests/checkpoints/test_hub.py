"""The real Hub client, against a small Hub on this machine."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import tqdm
from huggingface_hub import HfFileSystem, constants, hf_hub_download

import npgpt
from npgpt.backends.stages import WeightLister
from npgpt.binding.spec import open_spec
from npgpt.checkpoints.hub import HubId, parse_id
from npgpt.checkpoints.locating import find_files, locate
from npgpt.checkpoints.store import choose_weights
from npgpt.errors import BadCheckpoint, InvalidRequest, NpgptError, Unavailable
from npgpt.inspection.report import inspect_model
from npgpt.loading.load import open_text_model
from npgpt.loading.options import LoadOptions
from npgpt.quantisation.folder import quantise_to
from npgpt.quantisation.recipe import Recipe
from tests.checkpoints.writers import save, save_gguf, save_int4, save_sharded, tiny
from tests.support import encoders
from tests.support.adapters import PACKED, assert_agrees, copy_adapter
from tests.support.gguf_writer import write_gguf
from tests.support.heads import sentence_transformer
from tests.support.tiny import TINY, assert_golden

MODEL, MAIN, OLD, LONG = "owner/name", "a" * 40, "b" * 40, "d" * 64


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        repository, _, rest = unquote(urlsplit(self.path).path).removeprefix("/api/models").partition("/name/")
        action, revision, *name = rest.split("/") if rest else ("", "")
        commits = {"main": MAIN, "old": OLD, "long": LONG} | {commit: commit for commit in (MAIN, OLD, LONG)}
        commit = commits.get(revision, MAIN if hub.lenient else None)
        if refusals := hub.refusals.get(action):
            return self.answer(*refusals.pop(0))
        if repository != "/owner" or commit is None:
            return self.answer(404, b"", {"x-error-code": "RevisionNotFound" if rest else "RepoNotFound"})
        if action == "revision":
            return self.answer(200, json.dumps({"id": MODEL, "sha": commit}).encode())
        if action == "tree":
            sizes = {p.relative_to(hub.files).as_posix(): p.stat().st_size for p in hub.files.rglob("*") if p.is_file()}
            files = [{"type": "file", "path": path, "size": size, "oid": ""} for path, size in sizes.items()]
            return self.answer(200, json.dumps(files).encode())
        name = "/".join(name)
        data = (hub.files / name).read_bytes()
        headers = {"x-repo-commit": commit, "etag": hashlib.sha1(data).hexdigest()}
        if span := self.headers["range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return self.answer(206, data[first : last + 1], headers)
        hub.sent += [name] * (self.command == "GET")
        return self.answer(200, data, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"content-length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = save_sharded(tmp_path / "files", *tiny("gpt2"))
    save(files, *tiny("gpt2"), "pytorch_model.bin")
    shutil.copy(TINY / "gpt2" / "tokenizer.json", files)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.sent, server.requests, server.lenient = files, [], 0, False
        server.refusals = {}
        server.home = tmp_path / "cache" / "models--owner--name"
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_ENDPOINT", address)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
        HfFileSystem.clear_instance_cache()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_only_what_is_needed_is_downloaded_and_weights_last(hub, capfd):
    source, shards = locate(MODEL), sorted(hub.files.glob("*.safetensors"))
    listing = source.listing()
    assert (listing.tensors["transformer.wte.weight"].shape, listing.problems) == ((307, 64), [])
    assert sorted(hub.sent) == ["config.json", "model.safetensors.index.json", "tokenizer.json"]
    assert (source.commit, source.download_bytes()) == (MAIN, sum(path.stat().st_size for path in shards))
    source.tensors()
    assert (sorted(hub.sent[3:]), source.download_bytes()) == ([path.name for path in shards], 0)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("listing", ["trees", None])
def test_a_cached_model_needs_no_network_and_no_client(hub, listing):
    """An older client keeps no listing."""
    assert_golden(MODEL, "gpt2")
    assert {path.name for path in hub.home.iterdir()} <= {"blobs", "refs", "snapshots", "trees"}
    if listing != "trees":
        shutil.rmtree(hub.home / "trees", ignore_errors=True)
    hub.requests = 0
    code = f"import sys, npgpt; npgpt.load({MODEL!r}, backend='numpy'); sys.exit('huggingface_hub' in sys.modules)"
    assert (subprocess.run([sys.executable, "-c", code]).returncode, hub.requests) == (0, 0)


def test_a_cache_that_another_program_began(hub, monkeypatch, caplog):
    for name in ("config.json", "pytorch_model.bin"):
        hf_hub_download(MODEL, name, cache_dir=hub.home.parent)
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert_golden(MODEL, "gpt2")
    assert "may not be all" in caplog.text
    assert_golden(MODEL, "gpt2")
    assert hub.sent == ["config.json", "pytorch_model.bin", "tokenizer.json"]


def test_an_adapter_on_the_hub(hub, tmp_path, monkeypatch):
    hub.files = copy_adapter("resized", tmp_path / "adapter")
    assert (inspect_model(MODEL).vocab, "adapter_model.safetensors" in hub.sent) == (312, False)
    options = LoadOptions(TINY / "llama", adapter=MODEL)
    assert options.pinned(open_text_model(options)).adapter_revision == MAIN
    for _ in range(2):
        with npgpt.load(MODEL, backend="numpy") as model:
            assert_agrees(model, "resized")
        go_offline(monkeypatch)


@pytest.mark.parametrize("name", ["gptq_desc_act", "compressed_actorder", "compressed"])
def test_packed_weights_are_inspected_without_a_download(hub, name):
    hub.files = PACKED / name
    assert (inspect_model(MODEL).problems, hub.sent) == ([], ["config.json"])


def test_per_tensor_int4_is_inspected_without_a_download(hub, tmp_path):
    hub.files = tmp_path / "int4"
    save_int4(hub.files, *tiny("gpt2"))
    assert (inspect_model(MODEL).problems, sorted(hub.sent)) == ([], ["config.json", "int4_metadata.json"])


def test_offline_errors(hub, monkeypatch):
    locate(MODEL)
    go_offline(monkeypatch)
    for attempt in (lambda: locate(MODEL).tensors(), lambda: locate(MODEL, "old"), lambda: locate("owner/other")):
        with pytest.raises(Unavailable, match="can't be downloaded: the Hub can't be reached"):
            attempt()


def test_revisions(hub):
    assert [locate(MODEL, revision).commit for revision in ("old", None, OLD, "old")] == [OLD, MAIN, OLD, OLD]
    assert [locate(MODEL, revision).commit for revision in ("long", LONG)] == [LONG, LONG]
    with pytest.raises(BadCheckpoint, match="is on the Hub, but has no revision 'typo'"):
        locate(MODEL, "typo")
    with pytest.raises(InvalidRequest, match="no branch"):
        locate(MODEL, "../refs/main")
    with pytest.raises(BadCheckpoint, match="owner/typo is not a local path, nor a model"):
        locate("owner/typo")


def test_a_mirror_that_answers_main_for_another_commit(hub):
    hub.lenient = True
    with pytest.raises(Unavailable, match="no commit, or another"):
        locate(MODEL, "c" * 40)


def test_the_disk_is_checked_first(hub, monkeypatch):
    source = locate(MODEL)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(NpgptError, match="GB free"):
        source.tensors()
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


def test_one_gguf_file_of_a_repository(hub):
    name = save_gguf(hub.files, "llama").name
    assert locate(f"{MODEL}/{name}").config["model_type"] == "llama"
    assert name not in hub.sent
    assert_golden(f"{MODEL}/{name}", "llama")
    assert_golden(MODEL, "gpt2")


@pytest.mark.parametrize("name", ["other.gguf", "other.safetensors"])
def test_with_no_listing_a_cached_file_does_not_stand_for_its_repository(hub, name):
    if name.endswith(".gguf"):
        write_gguf(hub.files / name, *tiny("llama"))
    else:
        config, tensors = tiny("gpt2")
        save(hub.files, config, {key: -tensor for key, tensor in tensors.items()}, name)
    locate(f"{MODEL}/{name}").tensors()
    shutil.rmtree(hub.home / "trees", ignore_errors=True)
    assert_golden(MODEL, "gpt2")


def test_a_repository_of_one_gguf_file_loads_offline_afterwards(hub, monkeypatch, caplog):
    shutil.rmtree(hub.files)
    hub.files.mkdir()
    model = f"{MODEL}/{save_gguf(hub.files, 'llama').name}"
    assert_golden(model, "llama")
    go_offline(monkeypatch)
    assert_golden(model, "llama")
    assert not caplog.messages


def test_a_split_gguf_file_is_inspected_without_a_download_then_fetched_whole(hub, monkeypatch):
    shutil.rmtree(hub.files)
    hub.files.mkdir()
    write_gguf(hub.files / "model-F32.gguf", *tiny("llama3"), most_tensors=8)
    source = open_spec(f"{MODEL}:F32")
    assert len(source.listing().tensors) == 21
    assert source.download_bytes() == sum(part.stat().st_size for part in hub.files.iterdir())
    assert_golden(MODEL, "llama3")
    go_offline(monkeypatch)
    assert_golden(MODEL, "llama3")


def test_a_second_name_for_a_cached_commit_is_remembered(hub, monkeypatch):
    locate(MODEL, MAIN).tensors()
    locate(MODEL)
    go_offline(monkeypatch)
    assert locate(MODEL).commit == MAIN


def test_our_own_quantised_folder(hub):
    (hub.files / "npgpt.json").write_text("{}")
    save(hub.files, *tiny("gpt2"), "npgpt-00001-of-00001.safetensors")
    source = locate(MODEL)
    assert source.quantised and source.metadata_files["npgpt.json"] == b"{}"
    assert {each.file.name for each in source.tensors().values()} == {"npgpt-00001-of-00001.safetensors"}


def test_all_files_of_a_quantised_folder_come_so_that_it_passes_its_check(hub, tiny_copy, tmp_path):
    source = tiny_copy("gpt2")
    (source / "merges.txt").write_text("#version: 0.2\n")
    quantise_to(open_spec(source), Recipe("int4"), tmp_path / "out", 1)
    shutil.copytree(tmp_path / "out", hub.files, dirs_exist_ok=True)
    with npgpt.load(MODEL) as model:
        assert model.info.precision == "int4"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", HubId("gpt2")),
        ("owner/name:q4_K_M", HubId(MODEL, tag="q4_K_M")),
        ("owner/name/a/b/", HubId(MODEL, "a/b")),
        ("hf.co/owner/name:Q8_0", HubId(MODEL, tag="Q8_0")),
        ("https://huggingface.co/owner/name/?library=x#usage", HubId(MODEL)),
        ("https://huggingface.co/owner/name/tree/refs%2Fpr%2F3", HubId(MODEL, revision="refs/pr/3")),
        ("https://huggingface.co/owner/name/resolve/v1/a%20b.gguf?download=true", HubId(MODEL, "a b.gguf", "", "v1")),
        ("https://huggingface.co/owner/name/blob/main/config.json", HubId(MODEL, revision="main")),
        ("hf://owner/name@v1/f.gguf", HubId(MODEL, "f.gguf", "", "v1")),
        ("hf://models/owner/name", HubId(MODEL)),
        ("huggingface.co/models/owner/name", HubId(MODEL)),
        ("https://huggingface.co/owner/name/raw/main/f.gguf", HubId(MODEL, "f.gguf", "", "main")),
        ("https://huggingface.co/owner/name/blame/v1/config.json", HubId(MODEL, revision="v1")),
        ("hf://datasets/owner/name", None),
        ("owner/name/a/README.md", HubId(MODEL, "a")),
        ("https://example.invalid/owner/name", None),
        ("owner/name/../other", None),
        ("https://huggingface.co/owner/name/blob/main/%2e%2e/other", None),
    ],
)
def test_ids_and_addresses(name, expected):
    assert parse_id(name) == expected


def test_a_subfolder_by_id_or_address_and_offline(hub, monkeypatch):
    shutil.copytree(TINY / "llama", hub.files / "runs" / "last")
    assert_golden(f"{MODEL}/runs/last", "llama")
    assert all(name.startswith("runs/last/") for name in hub.sent)
    assert locate(f"https://huggingface.co/{MODEL}/tree/old/runs/last").commit == OLD
    assert locate(f"{MODEL}/runs/last").fingerprint() != locate(MODEL).fingerprint()
    with pytest.raises(BadCheckpoint, match=r"one of last$"):
        locate(f"{MODEL}/runs")
    go_offline(monkeypatch)
    assert_golden(f"https://huggingface.co/{MODEL}/blob/main/runs/last/model.safetensors", "llama")


def test_choosing_among_gguf_files(hub, monkeypatch):
    shutil.rmtree(hub.files)
    (hub.files / "Q8_0").mkdir(parents=True)
    save_gguf(hub.files, "llama").rename(hub.files / "m.Q4_K.gguf")
    for name in ("m.Q4_K_M", "mmproj-Q4_K", "Q8_0/m-00001-of-00002", "Q8_0/m-00002-of-00002"):
        (hub.files / f"{name}.gguf").write_bytes(b"GGUF")
    choices = r"Q8_0/m-00001-of-00002\.gguf, m\.Q4_K\.gguf, m\.Q4_K_M\.gguf$"
    for name in (MODEL, f"{MODEL}:Q5_0", f"{MODEL}/m.Q5_0.gguf"):
        with pytest.raises(BadCheckpoint, match=choices):
            locate(name)
    store, file = find_files(f"{MODEL}:Q8_0")
    assert (store.folder.name, file, len(store.sizes)) == ("Q8_0", "m-00001-of-00002.gguf", 2)
    assert_golden(f"{MODEL}:q4_k", "llama")
    assert hub.sent == ["m.Q4_K.gguf"]
    go_offline(monkeypatch)
    assert_golden(f"{MODEL}:Q4_K", "llama")


RATE_LIMITED = 429, b"", {"ratelimit": '"api";r=0;t=55', "ratelimit-policy": '"fixed window";"api";q=500;w=300'}


@pytest.mark.parametrize("action", ["tree", "resolve"])
def test_a_rate_limit_is_waited_out(hub, monkeypatch, action):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.refusals[action] = [RATE_LIMITED] * 4  # a download is first tried with no wait
    assert locate(MODEL).listing().tensors["transformer.wte.weight"].shape == (307, 64)
    assert waits and all(55 <= wait <= 56 for wait in waits)


def test_a_rate_limit_at_the_first_request_says_how_long_to_wait(hub):
    hub.refusals["revision"] = [RATE_LIMITED]
    with pytest.raises(Unavailable, match=r"HTTP 429.* 55 seconds"):
        locate(MODEL)


def test_an_address_on_the_configured_endpoint(hub):
    assert locate(f"{constants.ENDPOINT}/{MODEL}/tree/old").commit == OLD


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_warm_load_chooses_its_weight_files_once_and_walks_the_network_twice(hub, backend):
    npgpt.load(MODEL, backend=backend).close()
    calls = Counter()
    sys.setprofile(lambda frame, event, _: calls.update([frame.f_code] * (event == "call")))
    try:
        npgpt.load(MODEL, backend=backend).close()
    finally:
        sys.setprofile(None)
    assert (calls[choose_weights.__code__], calls[WeightLister.__init__.__code__]) == (1, 2)  # weights, roles


def test_a_gated_repository(hub):
    hub.refusals["resolve"] = [(401, b"", {"x-error-code": "GatedRepo"})] * 9
    with pytest.raises(BadCheckpoint, match="is gated"):
        locate(MODEL)


@pytest.mark.parametrize("has_listing", [True, False])
def test_an_interrupted_download_names_the_last_whole_revision(hub, monkeypatch, has_listing):
    locate(MODEL, "old").tensors()
    locate(MODEL)
    if not has_listing:
        shutil.rmtree(hub.home / "trees", ignore_errors=True)
    go_offline(monkeypatch)
    with pytest.raises(Unavailable, match=f"interrupted.*revision {OLD}"):
        locate(MODEL).tensors()
    assert locate(MODEL, OLD).tensors()


def test_one_bar_counts_each_byte_once(hub, monkeypatch):
    source, counted = locate(MODEL), []
    size = source.download_bytes()
    monkeypatch.setattr(tqdm.tqdm, "update", lambda bar, n=1: counted.append(0 if bar.disable else n))
    source.tensors(progress=True)
    assert sum(counted) == size


def test_a_tokenizer_by_its_id_needs_no_weights(hub, monkeypatch):
    for _ in range(2):
        with npgpt.load(TINY / "gpt_neox", tokenizer=MODEL, backend="numpy") as model:
            assert model.tokenizer.encode(" the") == [262]
        shutil.rmtree(hub.home / "trees", ignore_errors=True)
        go_offline(monkeypatch)
    assert not [name for name in hub.sent if name.endswith((".safetensors", ".bin"))]


def test_dense_modules_are_downloaded_with_the_weights(hub, monkeypatch):
    encoders.embedder(hub.files / "dense", **encoders.SETTINGS["dense"])
    npgpt.load(f"{MODEL}/dense", backend="numpy").close()
    go_offline(monkeypatch)
    with npgpt.load(f"{MODEL}/dense", backend="numpy") as model:
        assert model.embed(["a"]).shape == (1, 20)


def test_a_pooling_config_is_downloaded_from_its_subfolder(hub):
    sentence_transformer(hub.files / "embedder", "last")
    with npgpt.load(f"{MODEL}/embedder", backend="numpy") as model:
        assert model.runtime.pooler._embedder(None).modes == ("last",)
