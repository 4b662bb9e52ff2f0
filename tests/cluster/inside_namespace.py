"""The tests that start Ray. To run them alone:

python -m tests.support.loopback pytest tests/cluster/inside_namespace.py
"""

import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import npgpt
from npgpt import NpgptError, cluster
from npgpt.bulk.job import run_job
from npgpt.cluster import pipeline, workers
from npgpt.cluster.connection import connect
from npgpt.cluster.loader import answer_on_stages
from npgpt.cluster.nodes import Share
from npgpt.kernels.sets import chosen_set
from npgpt.loading.options import LoadOptions
from tests.bulk.jobs import GPT2, SEEDED, prompts, read_results, results_of, write_rows
from tests.support import loopback
from tests.support.drafts import draft_eagerly
from tests.support.server_process import serve, wait_until
from tests.support.tiny import TINY, backend_of, edit_config, golden

pytestmark = pytest.mark.skipif(not loopback.is_isolated(), reason="needs tests/support/loopback.py")

NPGPT = [sys.executable, "-m", "npgpt"]
LONG = {"seed": 3, "max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def nodes():
    with loopback.two_nodes() as started, connect(started.address):
        yield started


@pytest.fixture(scope="module")
def alone():
    with npgpt.load(GPT2, threads=1) as model:
        yield model


def processes(model):
    return [report.worker.process for report in backend_of(model).infos]


def test_ray_local_speaks_to_loopback_alone(tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    input, output, trace = write_rows(tmp_path / "in.jsonl", prompts(20)), tmp_path / "out.jsonl", tmp_path / "trace"
    expected, home = results_of(input), tmp_path / "home"
    home.mkdir()
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o", trace]
    job = ["batch", input, "-o", output, "-m", GPT2, "--seed", "7", "--max-tokens", "6", "--ray", "local"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    printed = subprocess.check_output([*strace, *NPGPT, *job, "--json"], env=environment | {"HOME": str(home)})

    assert json.loads(printed)["rows"] == 20
    assert read_results(output) == expected
    found = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text(errors="replace"))
    assert len(found) > 20
    assert {each for each in found if not ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback} == set()
    assert "htons(53)" not in trace.read_text(errors="replace")  # a name lookup, even through a local resolver
    assert not list(home.iterdir())


def test_an_address_where_no_ray_is():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address, message in [
            (f"127.0.0.1:{unused.getsockname()[1]}", "no Ray cluster answers"),
            ("x", "HOST:PORT"),
        ]:
            command = [*NPGPT, "generate", "a", "-m", GPT2, "--ray", address, "--stages", "2"]
            outcome = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert outcome.returncode == 1 and message in outcome.stderr and "Traceback" not in outcome.stderr


def test_a_killed_worker_loses_no_row_and_repeats_none(nodes, tmp_path, monkeypatch):
    rows = [*prompts(300), "{oops", {"prompt": "a text to score", "score": True}, {"prompt": "a", "logprobs": 3}]
    input, output, killed = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out", tmp_path / "killed"

    class Doomed(workers.Worker):
        def _answer(self, block):
            reply = super()._answer(block)
            if any(result["line"] == 150 for result in reply[0]) and not killed.exists():
                wait_until(lambda: output.stat().st_size, "the first results to be written")
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return reply

    monkeypatch.setattr(workers, "Worker", Doomed)
    run_job(input, output, LoadOptions(GPT2), LONG, pool := workers.Workers(None))
    assert killed.exists() and len(pool.seen) >= 2
    assert read_results(output) == results_of(input, LONG)


def test_workers_map_a_quantised_folder_round_after_round(nodes, tmp_path, monkeypatch):
    folder, input = tmp_path / "int4", write_rows(tmp_path / "in.jsonl", prompts(21))
    subprocess.run([*NPGPT, "quantize", GPT2, "-o", folder, "--quant", "int4"], check=True)

    class Watched(workers.Worker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            shutil.copyfile("/proc/self/maps", tmp_path / f"{os.getpid()}.maps")

    monkeypatch.setattr(workers, "Worker", Watched)
    monkeypatch.setattr(workers, "_ROUND_ROWS", 20)
    run_job(input, tmp_path / "out", LoadOptions(folder), SEEDED, workers.Workers(None))
    assert read_results(tmp_path / "out") == results_of(input, model=folder)
    assert [str(folder) in maps.read_text() for maps in tmp_path.glob("*.maps")] == [True] * 3  # two, and then one
    with cluster.load(folder, stages=2) as staged, npgpt.load(folder) as whole:
        assert replace(staged.info, kv_memory=0) == replace(whole.info, threads=None, kernel_set=None, kv_memory=0)
        assert np.array_equal(staged.logits(ids := golden("gpt2").ids), whole.logits(ids))


def test_what_a_node_cannot_load_is_one_clear_error(nodes, tmp_path, tiny_copy):
    input, broken = write_rows(tmp_path / "in.jsonl", prompts(1)), edit_config(tiny_copy("gpt2"), n_layer=4)
    with pytest.raises(NpgptError, match=r"^on the node .*don't match its config"):
        cluster.load(broken, stages=1)
    with pytest.raises(NpgptError, match=r"^on the node .*don't match its config"):
        run_job(input, tmp_path / "out", LoadOptions(broken), SEEDED, workers.Workers(None))
    with pytest.raises(NpgptError, match="room for 2 workers of 1 threads, not 3"):
        run_job(input, tmp_path / "out", LoadOptions(GPT2), SEEDED, workers.Workers(None, 3))
    with pytest.raises(NpgptError, match="is connected to the Ray cluster"):
        cluster.load(GPT2, stages=2, address="local")
    failure = workers.Worker(LoadOptions(GPT2, digest="of other files"), Share(1, 1), {})._failure
    assert "not the one that the job began with" in str(failure)


def test_a_pipeline_gives_the_same_bits_and_outlives_its_stages(nodes, alone):
    ids, texts = golden("gpt2").ids, [row["prompt"] for row in prompts(40)]
    with cluster.load(GPT2, stages=3, tokenizer=TINY / "llama") as model:  # the same tokens, and a chat template
        assert model.chat([{"role": "user", "content": "Hi"}], max_tokens=1).tokens
        assert np.array_equal(model.embed(texts, "mean"), alone.embed(texts, "mean"))
        assert np.array_equal(model.logits(ids), alone.logits(ids))
        assert np.array_equal(model.hidden_states(ids), alone.hidden_states(ids))
        assert model.generate_batch(texts, logprobs=2, **SEEDED) == alone.generate_batch(texts, logprobs=2, **SEEDED)

        prompt, expected = ids[:140], alone.generate(ids[:140], logprobs=1, **SEEDED)
        for stage in range(3):
            model.generate(prompt, max_tokens=1)
            streams, before = [model.stream(prompt, **LONG) for _ in range(2)], processes(model)
            next(streams[0])
            assert streams[0].result().cached_tokens
            os.kill(before[stage], signal.SIGKILL)
            for stream in streams:
                with pytest.raises(cluster.StageLost, match="send the request again"):
                    list(stream)
            again = model.generate(prompt, logprobs=1, **SEEDED)
            assert again == expected and not again.cached_tokens
            assert [old != new for old, new in zip(before, processes(model), strict=True)] == [
                each == stage for each in range(3)
            ]
        last = processes(model)
    wait_until(lambda: not any(os.path.exists(f"/proc/{each}") for each in last), "the stages to end")


def test_a_pipeline_checks_drafts_from_a_model_in_this_process(nodes, alone, monkeypatch):
    draft_eagerly(monkeypatch)
    with cluster.load(GPT2, stages=2, draft=GPT2) as model:
        out = model.generate([1, 2, 3], logprobs=1, **LONG)
    assert out == alone.generate([1, 2, 3], logprobs=1, **LONG) and out.accepted_tokens > 0


def test_a_frozen_stage_is_no_hang(nodes, alone):
    with cluster.load(GPT2, stages=1, step_timeout=3) as model:
        os.kill(frozen := processes(model)[0], signal.SIGSTOP)
        try:
            with pytest.raises(cluster.StageLost, match="no answer in 3 seconds"):
                model.generate("a")
        finally:
            os.kill(frozen, signal.SIGCONT)
        assert model.generate("a", **SEEDED) == alone.generate("a", **SEEDED)


@pytest.mark.parametrize(("dims", "layers"), [("falcon-40b", 60), ("neox-80", 80)])
def test_each_of_four_stages_holds_a_quarter(nodes, tmp_path, monkeypatch, dims, layers):
    from tests.support.random_checkpoint import RandomCheckpoint

    RandomCheckpoint(dims, narrow={"falcon-40b": 16, "neox-80": 32}[dims]).write(tmp_path / "model")
    with cluster.load(tmp_path / "model", stages=4) as staged, npgpt.load(tmp_path / "model", threads=1) as whole:
        shares = [report.weight_bytes / backend_of(whole).weight_bytes for report in backend_of(staged).infos]
        print(dims, shares)
        assert staged.info.layers == layers
        assert shares == pytest.approx([0.25] * 4, abs=0.02)
        assert np.array_equal(staged.logits(ids := list(range(5, 45))), whole.logits(ids))
    shutil.rmtree(tmp_path / "model")


def test_a_bulk_job_on_stages_outlives_one(nodes, tmp_path, monkeypatch):
    input, step, steps = write_rows(tmp_path / "in.jsonl", prompts(80)), pipeline.Pipeline.step, iter(range(10**6))

    def killing_once(self, *spans, **keywords):
        if next(steps) == 8:
            os.kill(self.infos[0].worker.process, signal.SIGKILL)
        return step(self, *spans, **keywords)

    monkeypatch.setattr(pipeline.Pipeline, "step", killing_once)
    options = LoadOptions(TINY / "llama", quant="int8")
    run_job(input, tmp_path / "out", options, SEEDED, lambda *job: answer_on_stages(nodes.address, 2, *job))
    assert next(steps) > 9
    assert read_results(tmp_path / "out") == results_of(input, model=TINY / "llama", quant="int8")


def test_generate_and_serve_on_stages(nodes, alone):
    flags, expected = ["--ray", nodes.address, "--stages", "2"], alone.generate("Once", temperature=0, max_tokens=8)
    command = [*NPGPT, "generate", "Once", "-m", GPT2, "--temperature", "0", "--max-tokens", "8", "--json", *flags]
    assert json.loads(subprocess.check_output(command, timeout=120))["tokens"] == expected.tokens
    with serve(GPT2, *flags) as server:
        body = json.dumps({"model": server.name, "prompt": "Once", "temperature": 0, "max_tokens": 8})
        (connection := server.connect()).request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        assert json.load(connection.getresponse())["choices"][0]["text"] == expected.text
        connection.close()


def test_an_odd_node_is_reported_and_a_lost_one_replaced(nodes, alone, monkeypatch, caplog):
    if chosen_set().name == "portable":
        pytest.skip("needs a CPU with two kernel sets")
    with monkeypatch.context() as patch:
        patch.setenv("NPGPT_ISA", "portable")
        odd = nodes.add_node(num_cpus=1, resources={"TPU": 0})
    with cluster.load(GPT2, stages=3) as model:
        assert "different kernel sets" in caplog.text and "portable on" in caplog.text
        monkeypatch.setattr(pipeline, "_PLACING_SECONDS", 3)
        nodes.remove_node(odd)
        for _ in range(2):  # the loss, and then the lack of a node to take its place
            with pytest.raises(cluster.StageLost):
                model.generate("a")
        spare = nodes.add_node(num_cpus=1, resources={"TPU": 0})
        monkeypatch.undo()
        assert model.generate("a", **SEEDED) == alone.generate("a", **SEEDED)
    nodes.remove_node(spare)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_states_and_side_streams_cross_stages_and_outlast_them(nodes, tmp_path, name):
    prompts = [golden(name).ids[:100], golden(name).ids[:5] * 8]
    with npgpt.load(TINY / name) as whole, cluster.load(TINY / name, stages=2, prefix_dir=tmp_path) as staged:
        assert staged.generate_batch(prompts, **LONG) == (expected := whole.generate_batch(prompts, **LONG))
    if name == "qwen3_5":  # stages are slow to start
        with cluster.load(TINY / name, stages=2, prefix_dir=tmp_path) as restarted:
            again = restarted.generate(prompts[0], **LONG)
        assert again.cached_tokens and again.tokens == expected[0].tokens


def test_stages_with_experts_and_windows_of_their_own(nodes, tmp_path):
    """Of the two stages, one has only a sliding layer, and the other only a full one."""
    folder = edit_config(shutil.copytree(TINY / "gpt_oss_mxfp4", tmp_path / "model"), max_position_embeddings=4096)
    prompts = [np.random.default_rng(length).integers(300, size=length).tolist() for length in (900, 40)]
    with npgpt.load(folder) as whole, cluster.load(folder, stages=2, kv_memory="500kB") as staged:
        assert staged.generate_batch(prompts, **LONG) == whole.generate_batch(prompts, **LONG)
