import json

import pytest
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


def test_a_list_of_threads_gives_a_row_for_each():
    rows = json.loads(bench("--json", "--max-tokens", "4", "--threads", "1,3,2"))["rows"]
    alone = json.loads(bench("--json", "--max-tokens", "4", "--threads", "3"))
    assert [row["threads"] for row in rows] == [1, 3, 2] and alone["threads"] == 3
    assert all(row.keys() == alone.keys() for row in rows)
    *_, heading, first, second = map(str.split, bench("--max-tokens", "4", "--threads", "2,1").splitlines())
    assert (heading[0], first[0], second[0]) == ("threads", "2", "1") and first[2::2] == ["1.00x"] * 3


@pytest.mark.parametrize(
    "flags, cause",
    [("1,x", "'x'"), ("1,0", "0 is not in"), ("1,2 --profile", "one count"), ("1,2 --backend numpy", "native")],
)
def test_a_list_of_threads_that_cannot_be_timed_is_refused(flags, cause):
    result = CliRunner().invoke(main, ["bench", "-m", str(TINY / "gpt2"), "--threads", *flags.split()])
    assert result.exit_code == 2 and cause in result.stderr
