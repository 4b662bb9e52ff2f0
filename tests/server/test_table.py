"""Which models are loaded, and when: the budget, keep-alives and failures."""

import asyncio
import shutil
import threading
from contextlib import AsyncExitStack, closing
from dataclasses import replace

import pytest

import npgpt
from npgpt.api.errors import ApiError
from npgpt.engine.cache import coordinator
from npgpt.engine.driver import free_idle_pages
from npgpt.errors import BadCheckpoint, InvalidRequest, Unavailable
from npgpt.loading.options import LoadOptions
from npgpt.server import table as module
from npgpt.server.served import Served
from npgpt.server.table import ModelTable
from tests.support.tiny import TINY, stats_of


def served(name, folder=TINY / "llama", **keywords):
    return Served((name,), LoadOptions(folder, backend="numpy", threads=1, kv_memory="1MB"), **keywords)


@pytest.fixture
def run(monkeypatch):
    """Runs a scenario on a table that has room for two models."""
    monkeypatch.setattr(module, "share_cores", lambda: None)

    def run(scenario, *models):
        async def main():
            with closing(ModelTable(models or [served(name) for name in "abc"])) as table:
                await table.start()
                table.budget = int(2.5 * max(each.memory for each in table.models))
                await asyncio.wait_for(scenario(table, *table.models), 60)

        asyncio.run(main())

    return run


def loaded(table):
    return "".join(card.name for card in table.cards() if card.expires)


async def use(table, model, client="", keep_alive=None):
    async with table.use(model, client, keep_alive):
        return model.model.generate([5, 6], max_tokens=2, temperature=0).tokens


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_the_least_recently_used_model_makes_room_and_is_closed(run):
    async def scenario(table, a, b, c):
        seen = [loaded(table)]
        first = a.model
        for model in b, a, c, b, a:
            await use(table, model)
            seen.append(loaded(table))
        assert seen == ["a", "ab", "ab", "ac", "bc", "ab"]
        with pytest.raises(Exception, match="closed"):
            first.generate([5])

    run(scenario)


def test_requests_that_come_together_share_a_load_which_outlasts_one_that_leaves(run):
    async def scenario(table, a, b, c):
        tasks = [asyncio.create_task(use(table, b)) for _ in range(4)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        assert await asyncio.gather(*tasks[1:]) == [await use(table, a)] * 3
        assert (b.loads, b.users) == (1, 0)

    run(scenario)


def test_a_model_in_use_stays_and_a_load_that_has_waited_long_goes_before_new_requests(run, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_SECONDS", 0)

    async def scenario(table, a, b, c):
        async with AsyncExitStack() as holding_b, AsyncExitStack() as holding_a:
            await holding_a.enter_async_context(table.use(a, ""))
            await holding_b.enter_async_context(table.use(b, ""))
            waiting = asyncio.create_task(use(table, c))
            await asyncio.sleep(0.05)
            late = asyncio.create_task(use(table, a))
            await asyncio.sleep(0.05)
            assert (loaded(table), waiting.done(), late.done()) == ("ab", False, False)
            await holding_a.aclose()
            assert await waiting == await late
            assert (a.loads, b.loads, c.loads) == (2, 1, 1)

    run(scenario)


def test_a_load_that_nobody_waits_for_any_more_unloads_nothing(run):
    async def scenario(table, a, b, c):
        async with table.use(a, ""), table.use(b, ""):
            waiting = asyncio.create_task(use(table, c))
            await asyncio.sleep(0.02)
            waiting.cancel()
            await until(lambda: not c.loading)
        assert (loaded(table), c.loads) == ("ab", 0)

    run(scenario)


def test_a_requests_keep_alive_counts_only_if_no_other_key_has_used_the_model(run):
    async def scenario(table, a, b, c):
        await use(table, a, "one", 0)
        assert loaded(table) == ""
        await use(table, a, "one", 0.01)
        await until(lambda: not a.model)
        await use(table, a, "one", 1000)
        await use(table, a, "two", 0)
        await use(table, a, "one", 0)
        assert (loaded(table), table.cards()[0].expires) == ("a", float("inf"))

    run(scenario)


def test_the_operators_keep_alive_starts_when_the_last_request_ends(run):
    async def scenario(table, a):
        async with table.use(a, ""):
            await use(table, a)
            await asyncio.sleep(0.1)
            assert loaded(table) == "a"
        await until(lambda: not a.model)
        assert table.ready

    run(scenario, served("a", keep_alive=0.02))


def test_a_model_that_fails_harms_no_other_and_can_be_mended(run, tmp_path):
    weights = shutil.copytree(TINY / "llama", tmp_path / "secret") / "model.safetensors"
    good = weights.read_bytes()
    weights.write_bytes(good[:-100])

    async def scenario(table, missing, damaged, sound):
        assert loaded(table) == "sound"
        with pytest.raises(ApiError, match="could not be loaded"):
            table.find("missing")
        with pytest.raises(ApiError, match="could not be loaded") as caught:
            await use(table, damaged)
        assert "secret" not in str(caught.value)
        weights.write_bytes(good)
        assert await use(table, damaged) == await use(table, sound)

    run(scenario, served("missing", tmp_path / "none"), served("damaged", weights.parent), served("sound"))


def test_a_lone_model_that_fails_stops_the_start(run, tmp_path):
    with pytest.raises(BadCheckpoint, match="does not exist"):
        run(None, served("missing", tmp_path / "none"))


def test_a_loaded_model_answers_while_another_loads(run, monkeypatch):
    go_on = threading.Event()

    async def scenario(table, a, b, c):
        load = b.load
        monkeypatch.setattr(b, "load", lambda: go_on.wait(60) and load())
        waiting = asyncio.create_task(use(table, b))
        await asyncio.sleep(0.02)
        expected = await use(table, a)
        assert not waiting.done()
        go_on.set()
        assert await waiting == expected

    run(scenario)


def test_names_are_keys_and_an_exact_one_comes_first(run):
    async def scenario(table, first, second):
        found = [table.find(name)[0] for name in (None, "x/Tiny", "tiny", "TINY:latest", "y/Tiny:latest")]
        assert found == [first, first, second, first, first]
        with pytest.raises(ApiError, match="not served"):
            table.find(str(TINY / "llama"))

    run(scenario, served("x/Tiny"), served("tiny"))
    with pytest.raises(InvalidRequest, match="named 'a'"):
        ModelTable([served("a"), served("a")])


def test_every_model_is_downloaded_once_at_the_start_and_never_for_a_request(run, monkeypatch):
    asked = []

    def download(self):
        asked.append(self.names[0])
        if self.names[0] != "b":
            raise Unavailable("no network")

    async def scenario(table, a, b, c):
        await until(lambda: len(asked) == 3)
        with pytest.raises(ApiError) as caught:
            await use(table, c)
        assert (caught.value.status, loaded(table)) == (503, "b")
        await use(table, c)  # its files have come by other means
        assert (asked, loaded(table)) == (["a", "b", "c"], "bc")

    monkeypatch.setattr(Served, "download", download)
    run(scenario)


@pytest.mark.parametrize("others", ["", "b"])
def test_a_model_whose_files_left_the_cache_is_not_asked_of_the_hub(run, monkeypatch, tmp_path, others):
    snapshot, asked = tmp_path / "models--owner--a" / "snapshots" / ("1" * 40), []
    shutil.copytree(TINY / "llama", snapshot)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda _, name, **__: asked.append(name))
    model = served("a", "owner/a", keep_alive=0)
    model.options = replace(model.options, revision=snapshot.name)

    async def scenario(table, a, *_):
        tokens = await use(table, a)
        snapshot.rename(tmp_path / "aside")
        with pytest.raises(ApiError) as caught:
            await use(table, a)
        assert (asked, caught.value.status) == ([], 503)
        (tmp_path / "aside").rename(snapshot)
        assert await use(table, a) == tokens

    run(scenario, model, *map(served, others))


def test_a_hybrid_model_with_no_room_to_spare_still_gets_the_cache_of_one_page():
    model = Served(("a",), LoadOptions(TINY / "qwen3_5", backend="numpy", threads=1))
    model.describe(budget=1)
    assert model.card.context == 32
    with model.load() as loaded:
        assert len(loaded.generate([5] * 30, max_tokens=2, ignore_eos=True).tokens) == 2


def test_a_text_model_does_not_need_the_speech_models_base(run, tmp_path):
    async def scenario(table, a, b):
        assert loaded(table) == "a"

    run(scenario, served("a", speech_base=str(tmp_path / "none")), served("b"))


def test_a_load_takes_the_memory_of_other_models_prefixes_if_it_must(monkeypatch):
    with npgpt.load(TINY / "llama", backend="numpy") as model:
        model.generate(list(range(10, 110)), max_tokens=1)
        monkeypatch.setattr(coordinator, "spare_memory", lambda: 10**12)
        free_idle_pages(10**9)
        assert stats_of(model).pages_cached >= 3
        free_idle_pages(10**12)
        assert stats_of(model).pages_cached == 0
