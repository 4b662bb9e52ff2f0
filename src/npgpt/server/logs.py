"""The server's log, as text or JSON, with a line for each request."""

import json
import logging
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from starlette.requests import Request

from npgpt.api.call import Timing
from npgpt.server.worker import Worker

logger = logging.getLogger(__name__)
status = logger.getChild("status")  # for the address, which only --quiet hides

_MAX_UNWRITTEN = 10_000  # lines
_PLAIN = re.compile(r"[\w./:+=@,-]{1,128}", re.ASCII)
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?(?:(?<!\\)\1(?!\w)|$)""")


class Record:
    """What the log says of a request. None of it is the request's text or its key."""

    def __init__(self, request: Request) -> None:
        given = request.headers.get("x-request-id", "")
        self.id = given if re.fullmatch(r"[ -~]{1,200}", given) else uuid.uuid4().hex
        self.timing = Timing()
        self.model = ""
        self.tokens = Counter[str]()
        self.ignored = ""  # the names of its fields that have no effect

    def headers(self) -> dict[str, str]:
        return {"x-request-id": self.id} | ({"x-ignored-fields": self.ignored} if self.ignored else {})

    def log(self, request: Request, code: int) -> None:
        timing, error = self.timing, request.scope.get("error")
        moments = {"waited": timing.started, "first_token": timing.first_token, "total": time.perf_counter()}
        fields: dict[str, object] = {"id": self.id, "model": self.model or None, "ignored": self.ignored or None}
        fields |= self.tokens
        fields |= {f"{name}_ms": round(1e3 * (at - timing.arrived), 1) for name, at in moments.items() if at}
        if error:  # a message may quote the request
            fields["error"] = _QUOTED.sub("'...'", str(error).partition("\n")[0][:500])
        route = {"method": request.method, "path": request.scope["path"][:200], "status": code}
        message = f"{code} for " + ascii(f"{request.method} {route['path']}")
        logger.log(logging.WARNING if error else logging.INFO, message, extra={"fields": fields, "json_only": route})


class _Handler(logging.Handler):
    """Writes from a thread, so that a stderr which nobody reads loses lines and stalls no request."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self.writer = Worker("npgpt-log")

    def emit(self, record: logging.LogRecord) -> None:
        level, message = record.levelname.lower(), self.format(record)
        fields = {name: value for name, value in getattr(record, "fields", {}).items() if value is not None}
        when = {"time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")}
        if self._as_json:
            line = json.dumps(when | {"level": level, "message": message} | getattr(record, "json_only", {}) | fields)
        else:
            pairs = (f"{name}={_spelt(value)}" for name, value in (fields and fields | when).items())
            shown = "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in message)
            line = " ".join([shown if record.name == status.name else f"npgpt: {level}: {shown}", *pairs])
        if self.writer.jobs.qsize() < _MAX_UNWRITTEN:
            self.writer.submit(os.write, 2, f"{line}\n".encode(errors="backslashreplace"))


def _spelt(value: object) -> str:
    return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(value)


@contextmanager
def logging_to_stderr(level: str, as_json: bool) -> Iterator[None]:
    """Write npgpt's and uvicorn's records in the server's format, in place of any other, while the block runs."""
    handler, loggers = _Handler(as_json), [logging.getLogger(name) for name in ("npgpt", "uvicorn", "asyncio")]
    before = [(each.handlers, each.level) for each in loggers]
    for each in loggers:
        each.handlers = [handler]
    loggers[0].setLevel(level.upper())
    try:
        yield
    finally:
        for each, (handlers, old_level) in zip(loggers, before, strict=True):
            each.handlers = handlers
            each.setLevel(old_level)
        with suppress(TimeoutError):
            handler.writer.submit(int).result(1)  # the lines before it have been written
