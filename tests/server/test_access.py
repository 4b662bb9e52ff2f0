"""API keys, which keep clients apart, and the host names that the server answers to."""

import json
import random
from contextlib import closing

import pytest
from click.testing import CliRunner

from npgpt.cli.serve import command
from npgpt.errors import InvalidRequest
from tests.server.raw import begin, call
from tests.support.tiny import TINY, copy_with_tools

KEYS = ("a", "ab", "a b")  # joined carelessly with these salts, some would be the same
SALTS = (None, "", "b", " b", '", "b')
ROUTES = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/engines/any/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/embeddings": lambda text: {"input": text},
    "/infill": lambda text: {"input_prefix": text, "input_suffix": text, "max_tokens": 1},
}


def get(server, path, **headers):
    with closing(begin(server, None, path, headers, "GET")) as connection:
        return connection.getresponse().status


@pytest.fixture(scope="module")
def keyed(start_server, tmp_path_factory):
    folder = copy_with_tools(tmp_path_factory.mktemp("keyed") / "model")
    markers = {f"<|fim_{name}|>": token for token, name in enumerate(("prefix", "suffix", "middle"), 300)}
    (folder / "added_tokens.json").write_text(json.dumps(markers))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")  # no opening that two routes share
    env = {"NPGPT_API_KEY": "a\r\nab\n\na b\n"}
    with start_server("--pooling", "last", model=folder, env=env) as server:
        yield server


@pytest.mark.parametrize("path", ROUTES)
def test_a_prefix_is_reused_only_under_the_same_key_and_salt(keyed, path):
    rng = random.Random(path)
    text = " ".join(rng.choices("abcdefgh", k=60))
    callers = [(key, salt) for key in KEYS for salt in SALTS] * 2
    rng.shuffle(callers)
    seen, total = set(), keyed.metrics({"Authorization": "Bearer a"})["npgpt_cached_tokens_total"]
    for key, salt in callers:
        headers = {"Authorization": f"Bearer {key}"}
        status, reply = call(keyed, ROUTES[path](text) | {"cache_salt": salt}, path, headers)
        assert status == 200, reply
        before, total = total, keyed.metrics(headers)["npgpt_cached_tokens_total"]
        assert (total > before) == ((key, salt or "") in seen), (key, salt)
        seen.add((key, salt or ""))


def test_each_line_of_the_variable_is_a_key(keyed):
    statuses = [get(keyed, "/v1/models", Authorization=f"Bearer {key}") for key in (*KEYS, "b", "")]
    assert statuses == [200, 200, 200, 401, 401]


def test_repeated_flags_are_all_keys_and_replace_the_variable(start_server):
    with start_server("--api-key", "one", "--api-key", "two", env={"NPGPT_API_KEY": "three"}) as server:
        statuses = [get(server, "/v1/models", Authorization=f"Bearer {key}") for key in ("one", "two", "three")]
    assert statuses == [200, 200, 401]


def test_with_no_key_a_salt_keeps_callers_apart(server):
    def cached(salt):
        body = {"prompt": [211, *range(100, 170)], "max_tokens": 1, "cache_salt": salt}
        return call(server, body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in (None, "x", "y", "x", None)] == [0, 0, 0, 70, 70]


@pytest.mark.parametrize(
    ("flags", "variable", "message"),
    [
        ([], " \n", "API key"),
        (["--api-key", "good", "--api-key", ""], None, "API key"),
        (["--api-key", "two\nlines"], None, "API key"),
        (["--allow-host", "http://llm.lan:80"], None, "--allow-host"),
    ],
)
def test_keys_and_hosts_that_could_never_match_are_refused(flags, variable, message):
    arguments = ["-m", str(TINY / "missing"), "--port", "0", *flags]
    with pytest.raises(InvalidRequest, match=message):
        CliRunner().invoke(command, arguments, env={"NPGPT_API_KEY": variable}, catch_exceptions=False)


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/health", "/"])
def test_with_no_key_only_the_servers_own_names_are_answered(server, path):
    own = ["localhost", "LocalHost.:80", "127.0.0.1:8000", "[::1]:8000", "192.0.2.7"]
    others = ["site.example:8000", "localhost.site.example", "127.0.0.1.site.example", "site.example@localhost", "["]
    assert [get(server, path, Host=host) for host in own + others] == [200] * 5 + [403] * 5


def test_an_allowed_name_is_answered_and_so_is_its_page(start_server):
    with start_server("--allow-host", "LLM.lan", "--allow-host", "other") as server:
        assert [get(server, "/", Host=host) for host in ("llm.lan:80", "other", "x.llm.lan")] == [200, 200, 403]
        assert get(server, "/v1/models", Host="llm.lan", Origin="http://llm.lan") == 200
        assert get(server, "/v1/models", Host="llm.lan", Origin="http://site.example") == 403


def test_with_a_key_any_name_is_answered(keyed):
    assert get(keyed, "/v1/models", Host="site.example", Authorization="Bearer a") == 200
