"""Requests that the official client wouldn't send."""

import json
from contextlib import closing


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
