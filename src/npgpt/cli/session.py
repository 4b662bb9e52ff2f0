"""A conversation that `npgpt chat --session` keeps in a file."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from npgpt.checkpoints.identity import identify
from npgpt.errors import InvalidRequest, WriteError
from npgpt.system.checks import short_repr
from npgpt.system.files import atomic_write, exclusive, lock_file, read_json
from npgpt.text.chat import check_message
from npgpt.text.reply_parser import ToolCall
from npgpt.text.tools import Message

VERSION = 1


class Session:
    """A file that is absent or empty starts a new one."""

    def __init__(self, path: str) -> None:
        self._path, self._identity = path, identify(Path(path))
        if self._identity and not os.path.isfile(path):
            raise InvalidRequest(f"the session {path} is not a regular file")
        try:
            self.messages = _messages(read_json(path, InvalidRequest)) if self._identity and self._identity.size else []
        except InvalidRequest as error:
            raise InvalidRequest(f"can't resume {path}: {error}. Mend the file, or name another") from error

    def save(self, messages: list[Message]) -> None:
        if identify(Path(self._path)) != self._identity:
            raise WriteError(f"{self._path} was changed during this chat, so this turn is not saved: start again")
        content = {"version": VERSION, "messages": messages}
        with atomic_write(self._path) as file:
            file.write(json.dumps(content, indent=2, ensure_ascii=False, default=ToolCall.for_openai).encode() + b"\n")
        self._identity = identify(Path(self._path))


@contextmanager
def open_session(path: str) -> Iterator[Session]:
    """Read a session, and keep other chats out of it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusive(lock_file(Path(os.path.realpath(path))), wait=False, remove=True))
        except OSError as error:
            why = "another chat is using it" if isinstance(error, BlockingIOError) else error.strerror or error
            raise WriteError(f"can't keep a session in {path}: {why}") from error
        yield Session(path)


def _messages(content: object) -> list[Message]:
    if not isinstance(content, dict) or "version" not in content:
        raise InvalidRequest(f'a session is a JSON object, such as {{"version": {VERSION}, "messages": []}}')
    if content["version"] != VERSION:
        raise InvalidRequest(f"it has version {short_repr(content['version'])}, and this npgpt reads version {VERSION}")
    if unknown := content.keys() - {"version", "messages"}:
        raise InvalidRequest(f"it has the unknown field {short_repr(min(unknown))}")
    if not isinstance(content.get("messages"), list):
        raise InvalidRequest('it needs a list of "messages"')
    return [check_message(message, f"messages[{index}]") for index, message in enumerate(content["messages"])]
