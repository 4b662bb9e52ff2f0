"""pull, list and remove, against a small Hub on this machine, and the ways to name a model."""

import json
import shutil

import pytest
from click.shell_completion import BashComplete
from click.testing import CliRunner

import npgpt
from npgpt.cli import main
from npgpt.quantisation import cache
from tests.checkpoints.test_hub import MODEL, OLD, go_offline, hub  # noqa: F401
from tests.checkpoints.writers import save_gguf
from tests.support.tiny import TINY, assert_golden, edit_config


@pytest.fixture
def server(hub, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("NPGPT_CACHE", str(tmp_path / "own"))
    return hub


def run(*arguments, typed=None, **environment):
    return CliRunner().invoke(main, list(map(str, arguments)), input=typed, env=environment, catch_exceptions=False)


def listed(field="name"):
    return [model[field] for model in json.loads(run("list", "--json").stdout)["models"]]


def test_what_is_pulled_is_listed_and_runs_offline(server, monkeypatch):
    assert listed() == []
    run("inspect", MODEL)
    assert listed() == []  # its weights are not there
    assert run("pull", MODEL).exit_code == 0
    server.requests, size = 0, sum(path.stat().st_size for path in server.files.glob("*.safetensors"))
    assert (listed(), listed("bytes"), listed("revision"), server.requests) == ([MODEL], [size], [None], 0)
    assert run("list").stdout.split()[::3] == [MODEL, "gpt2"]
    go_offline(monkeypatch)
    assert_golden(MODEL, "gpt2")


def test_a_missing_shard_or_an_unknown_family_is_not_listed(server):
    run("pull", MODEL, "--revision", "old")
    assert listed("revision") == [OLD]
    snapshot = server.home / "snapshots" / OLD
    edit_config(snapshot, model_type="t5")
    assert listed() == []
    edit_config(snapshot, model_type="gpt2")
    next(snapshot.glob("*.safetensors")).unlink()
    assert listed() == []


def test_remove_says_what_goes_and_asks(server):
    run("pull", MODEL, "--quant", "int8")
    (copy,) = cache.entries()
    for typed in "n\n", "\n", "":
        result = run("remove", MODEL, "--quiet", typed=typed)
        assert result.exit_code == 1 and str(server.home) in result.stdout and str(copy.folder) in result.stdout
        assert (listed(), cache.entries()) == ([MODEL], [copy])
    assert run("remove", MODEL, typed="y\n").exit_code == 0
    assert not server.home.exists() and not cache.entries()


def test_remove_spares_other_names_for_the_same_commit(server):
    run("pull", MODEL)
    others = [f"other{n}/name" for n in range(6)]
    for name in others:
        shutil.copytree(server.home, server.home.with_name(f"models--{name.replace('/', '--')}"), symlinks=True)
    assert run("remove", MODEL, "--yes").exit_code == 0 and listed() == others


def test_remove_takes_the_copies_of_a_repositorys_files(server, tmp_path):
    (files := tmp_path / "gguf").mkdir()
    server.files = files
    run("pull", f"{MODEL}/{save_gguf(files, 'llama', 'F16').name}", "--quant", "int8")
    assert cache.entries() and run("remove", MODEL, "-y").exit_code == 0 and not cache.entries()


def test_remove_spares_the_copy_of_a_local_folder_of_the_same_name(server):
    run("pull", MODEL)
    server.home.rename(server.home.with_name("models--gpt2"))
    run("pull", TINY / "gpt2", "--quant", "int8")
    (copy,) = cache.entries()
    assert run("remove", "gpt2", "-y").exit_code == 0 and (listed(), cache.entries()) == ([], [copy])


def test_one_gguf_file_of_several(server, tmp_path):
    (files := tmp_path / "gguf").mkdir()
    server.files, names = files, [f"{MODEL}/{save_gguf(files, 'llama', kind).name}" for kind in ("F16", "Q8_0")]
    for name in names:
        run("pull", name)
    assert listed() == names
    assert run("remove", f"{MODEL}:Q8_0", "-y").exit_code == 0 and listed() == names[:1]
    assert len(list((server.home / "blobs").iterdir())) == 1
    assert run("remove", names[0], "-y").exit_code == 0 and listed() == []


@pytest.mark.parametrize(("pulled", "removed"), [("/{}", ":Q8_0"), (":q8_0", "/{}"), (":q8_0", ":Q8_0")])
def test_remove_takes_the_copy_of_a_gguf_file_by_any_of_its_names(server, tmp_path, pulled, removed):
    (files := tmp_path / "gguf").mkdir()
    server.files, name = files, save_gguf(files, "llama", "Q8_0").name
    run("pull", f"{MODEL}/{save_gguf(files, 'llama', 'F16').name}", "--quant", "int8")
    (other,) = cache.entries()
    run("pull", MODEL + pulled.format(name), "--quant", "int8")
    assert len(cache.entries()) == 2
    assert run("remove", MODEL + removed.format(name), "-y").exit_code == 0 and cache.entries() == [other]


def test_remove_takes_the_copy_of_a_repository_with_its_only_file(server, tmp_path):
    (files := tmp_path / "gguf").mkdir()
    server.files, name = files, save_gguf(files, "llama", "F16").name
    run("pull", MODEL, "--quant", "int8")
    assert cache.entries() and run("remove", f"{MODEL}/{name}", "-y").exit_code == 0 and not cache.entries()


@pytest.mark.parametrize("name", ["owner/other", f"{MODEL}/absent", f"{MODEL}/../..", f"{MODEL}:Q4_0", TINY / "gpt2"])
def test_remove_deletes_only_what_was_downloaded(server, name):
    run("pull", MODEL)
    result = run("remove", name, "--yes")
    assert result.exit_code == 1 and "not a downloaded model" in result.stderr and listed() == [MODEL]


def test_a_function_hears_of_the_download_and_the_load(server, capsys):
    heard = []
    npgpt.load(MODEL, backend="numpy", progress=lambda *each: heard.append(each)).close()
    size = sum(path.stat().st_size for path in server.files.glob("*.safetensors"))
    assert {("downloading", 0, size), ("downloading", size, size)} <= {*heard}
    loading = [(done, total) for what, done, total in heard if what == "loading"]
    assert loading == [(done, len(loading) - 1) for done in range(len(loading))] and loading[-1][0] > 10
    heard.clear()
    npgpt.load(MODEL, backend="numpy").close()
    assert not heard and not capsys.readouterr().err


def test_that_function_may_cancel_a_download(server):
    def cancel(what, done, total):
        if done and total > 100_000:
            raise LookupError("cancelled")

    with pytest.raises(LookupError, match="cancelled"):
        npgpt.load(MODEL, backend="numpy", progress=cancel)
    assert listed() == []
    assert_golden(MODEL, "gpt2")


def test_completion_offers_downloaded_models_and_files(server):
    def offered(*words):
        items = BashComplete(main, {}, "npgpt", "_NPGPT_COMPLETE").get_completions(list(words[:-1]), words[-1])
        return [item.value if item.type == "plain" else item.type for item in items]

    run("pull", MODEL)
    assert offered("chat", "-m", "ow") == offered("remove", "") == offered("inspect", "o") == ["file", MODEL]
    assert offered("chat", "-m", "./") == offered("chat", "--session", "") == offered("perplexity", "") == ["file"]
    assert (offered("chat", "--system", ""), offered("pu")) == ([], ["pull"])


def test_the_environment_names_the_default_model():
    llama, gpt2 = str(TINY / "llama"), str(TINY / "gpt2")
    chat = "chat", "Hi", "--backend=numpy", "--max-tokens=2", "--seed=0"
    assert run(*chat, NPGPT_MODEL=llama).stdout == run(*chat, "-m", llama, NPGPT_MODEL=gpt2).stdout != ""
    for arguments, expected in ([], llama), ([gpt2], gpt2), (["-m", gpt2], gpt2):
        assert json.loads(run("inspect", "--json", *arguments, NPGPT_MODEL=llama).stdout)["model"] == expected


def test_quiet_leaves_only_warnings_and_errors():
    generate = "generate", "-m", TINY / "gpt2", "--backend=numpy", "--max-tokens=2", "--seed=0"
    for quiet in run(*generate, "--quiet", typed="a"), run("-q", *generate, typed="a"):
        loud = run(*generate, typed="a")
        assert (quiet.stdout, quiet.stderr) == (loud.stdout, "") and "tokens" in loud.stderr
    assert "warning: --truncate" in run(*generate, "-q", "--truncate", typed="x" * 300).stderr
    assert "error: " in run(*generate, "-q", typed="x" * 300).stderr
