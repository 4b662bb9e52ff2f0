import json

import pytest
from click.testing import CliRunner

import npgpt
from npgpt.cli import main
from npgpt.tasks.perplexity import Windows, compare
from tests.engine.toy import GOLDEN
from tests.support.tiny import TINY

EXPECTED = GOLDEN["against"]


@pytest.fixture
def run(tmp_path):
    def run(*flags, text=GOLDEN["text"], encoding="utf-8"):
        (tmp_path / "text").write_bytes(text.encode(encoding))
        arguments = ["perplexity", tmp_path / "text", "-m", TINY / "llama", "--backend", "numpy", "--context", 150]
        return CliRunner().invoke(main, list(map(str, [*arguments, *flags])), catch_exceptions=False)

    return run


def test_against_a_reference_as_transformers_computes_it(run, backend):
    figures = json.loads(run("--against", TINY / "gpt2", "--backend", backend, "--json").stdout)
    assert figures == pytest.approx(EXPECTED, rel=1e-4)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_alone(run, newline, encoding):
    figures = json.loads(run("--json", text=GOLDEN["text"].replace("\n", newline), encoding=encoding).stdout)
    assert figures == pytest.approx({name: EXPECTED[name] for name in ("perplexity", "tokens", "context")}, rel=1e-4)


def test_text_in_another_encoding(run):
    saved = {"text": "Привет, как дела?", "encoding": "cp1251"}
    assert "--encoding" in run(**saved).stderr
    assert run("--encoding", "cp1251", **saved).stdout == run(text=saved["text"]).stdout != ""


def test_overlapping_windows_as_transformers_computes_them(run):
    expected = GOLDEN["strided"]
    with npgpt.load(TINY / "llama") as model:
        ours = model.perplexity(GOLDEN["text"], context=150, stride=expected["stride"])
        assert model.perplexity(GOLDEN["text"], 150).perplexity == pytest.approx(EXPECTED["perplexity"], rel=1e-4)
    assert (ours.perplexity, ours.tokens) == (pytest.approx(expected["perplexity"], rel=1e-4), expected["tokens"])
    for more in ([], ["--against", TINY / "gpt2"]):
        figures = json.loads(run("--stride", expected["stride"], "--json", *more).stdout)
        assert (figures["perplexity"], figures["tokens"]) == (pytest.approx(ours.perplexity, rel=1e-4), ours.tokens)


def test_a_model_against_itself_and_a_last_window_of_one_token(run):
    words = " ".join(run("--against", TINY / "llama", "--max-tokens", 151).stdout.split())
    assert "tokens scored 149 " in words and words.endswith("ratio 1.0000 mean KL 0 top-1 agreement 100.00%")


def test_the_reference_is_not_quantised(run):
    assert 0 < json.loads(run("--against", TINY / "llama", "--quant", "int8", "--json").stdout)["kl"] < 0.1


def test_no_token_is_computed_twice():
    model, reference = (npgpt.load(TINY / "gpt2", backend="numpy") for _ in range(2))
    compare(model.runtime.engine, reference.runtime.engine, list(range(300)), Windows(192, 192, ()), lambda _: None)
    stats = reference.runtime.engine.stats()
    assert stats.prompt_tokens - stats.cached_tokens == 300


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ([], "", "at least 2 tokens"),
        (["--context", 193], "ab", "193, and the context"),
        (["--context", 1], "ab", "--context"),
        (["--stride", 151], "ab", "stride must be a whole number from 1 to 150"),
        (["-m", TINY / "gpt_neox"], "ab", "no tokenizer"),
    ],
)
def test_refusals(run, flags, text, message):
    result = run(*flags, text=text)
    assert result.exit_code and message in result.stderr
