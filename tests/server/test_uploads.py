"""The budget for request bodies."""

import asyncio
from contextlib import ExitStack, closing

import pytest
from starlette.requests import Request

from npgpt.api.errors import ApiError
from npgpt.server import Settings
from npgpt.server.uploads import SMALL_BODY, Uploads
from tests.server.raw import begin, call, silence
from tests.support.server_process import wait_until

LARGE = 100_000  # bytes: the largest body here, of which a client may hold 16


def sending(size, finished=True):
    messages = [{"type": "http.request", "body": b" " * size, "more_body": not finished}]

    async def receive():
        return messages.pop() if messages else await silence()

    return Request({"type": "http", "headers": []}, receive)


async def status(uploads, upload, request):
    try:
        await uploads.read(request, upload)
    except ApiError as error:
        return error.status
    return 200


def test_a_body_that_never_arrives():
    uploads = Uploads(Settings(body_seconds=0.01))
    with uploads.open("") as upload:
        assert asyncio.run(status(uploads, upload, sending(5, finished=False))) == 408


def test_a_client_whose_whole_bodies_fill_its_share_leaves_room_for_others_and_for_small_ones():
    uploads = Uploads(Settings(max_body=LARGE))
    with ExitStack() as answering:

        def send(client, size):
            return asyncio.run(status(uploads, answering.enter_context(uploads.open(client)), sending(size)))

        assert [send("greedy", LARGE) for _ in range(18)] == [200] * 16 + [429] * 2
        assert send("greedy", SMALL_BODY - 1) == send("other", LARGE) == 200
        assert uploads.held == 17 * LARGE
    assert uploads.held == 0


def test_the_longest_silent_upload_of_the_same_client_gives_way():
    async def run():
        uploads = Uploads(Settings(max_body=LARGE))
        with ExitStack() as answering:

            def start(client, finished):
                upload = answering.enter_context(uploads.open(client))
                return asyncio.create_task(status(uploads, upload, sending(LARGE, finished)))

            stalled = [start(client, finished=False) for client in ["other"] + ["greedy"] * 15]
            assert await start("greedy", finished=True) == 200
            assert await stalled[1] == 429
            assert sum(task.done() for task in stalled) == 1

    asyncio.run(run())


@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize"])
def test_unfinished_uploads_stay_within_the_budget_and_lock_nobody_out(start_server, path):
    with start_server("--max-body", LARGE) as server:
        with ExitStack() as clients:
            for _ in range(40):
                unfinished = begin(server, b" " * (LARGE - 1), path, {"Content-Length": str(LARGE)})
                clients.enter_context(closing(unfinished))
            wait_until(lambda: server.log().count("429 for") == 24, "all but 16 to be refused", seconds=20)
            assert server.metrics()["npgpt_body_bytes"] <= 16 * LARGE
            assert call(server, b'{"prompt": "a"}'.ljust(LARGE), path)[0] == 200
        wait_until(lambda: not server.metrics()["npgpt_body_bytes"], "the budget to be free")
