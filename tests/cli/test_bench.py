import json

from click.testing import CliRunner

from npgpt.cli import main
from tests.support.tiny import TINY


def bench(*arguments):
    result = CliRunner().invoke(main, ["bench", "-m", str(TINY / "gpt2"), "--repeats", "1", *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_json_has_both_rates_and_keeps_within_the_context(backend):
    report = json.loads(bench("--json", "--backend", backend, "--max-tokens", "4", "--sequences", "3"))
    assert report["prefill_tokens_per_s"] > 0 and report["decode_tokens_per_s"] > 0
    assert report["prompt_tokens"] == json.loads((TINY / "gpt2" / "config.json").read_text())["n_positions"] - 1


def test_profile_names_each_operation():
    text = bench("--profile", "--quant", "int4")
    for line in (
        "share of bandwidth",
        "prefill share of peak",
        "one decode step",
        "one prefill step",
        "matmul mlp.c_fc",
        "quantise activations",
        "attention",
    ):
        assert line in text


def test_a_cache_too_small_for_the_workload_is_named():
    flags = ["--kv-memory", "100KB", "--prompt-tokens", "8"]
    assert "room for 1 x 81 tokens" in CliRunner().invoke(main, ["bench", "-m", str(TINY / "gpt2"), *flags]).stderr
