"""Requests that the official client wouldn't send."""

import asyncio
import json
import tracemalloc
from contextlib import closing

from npgpt.server import Settings
from tests.support.apps import app_for


def begin(server, body, path="/v1/completions", headers=None, method="POST"):
    """The connection of a request that has been sent, and whose reply hasn't been read."""
    connection = server.connect()
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    return connection


def call(*arguments, **keywords):
    """The status and the JSON of a reply."""
    with closing(begin(*arguments, **keywords)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


async def silence():
    await asyncio.Event().wait()


def run_app(model, path, body, on_message, **settings):
    """Send a request to an application in this process, which a test can patch."""
    incoming = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return incoming.pop() if incoming else await silence()

    async def send(message):
        on_message(message)

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    app = app_for(model, Settings(**settings))
    asyncio.run(app(scope, receive, send))


def peak_memory(model, path, body, on_message=lambda _: None):
    """The most bytes that Python holds while it answers a request."""
    tracemalloc.start()
    try:
        run_app(model, path, body, on_message)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def post(model, path, body):
    """The status and the JSON of a reply."""
    messages = []
    run_app(model, path, body, messages.append)
    return messages[0]["status"], json.loads(b"".join(message["body"] for message in messages[1:]))
