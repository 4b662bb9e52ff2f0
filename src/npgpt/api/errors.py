"""Errors as a client is told of them, before a dialect gives them its shape."""

import logging

from npgpt.errors import ContextTooLong, InvalidRequest, NpgptError, Unavailable

logger = logging.getLogger(__name__)

# An error's class -> its status and its code. The first match counts, and any other error is a 500.
_STATUSES: dict[type[NpgptError], tuple[int, str | None]] = {
    ContextTooLong: (400, "context_length_exceeded"),  # apps look for this code, and shorten their history
    InvalidRequest: (400, None),
    Unavailable: (503, None),
}


class ApiError(NpgptError):
    """An error with its status, and perhaps the field at fault and a code for programs."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def as_api_error(error: BaseException) -> ApiError:
    """Give an error its status. The cause of a 500 may name the server's files, so it goes only to the log."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ApiError):
        return error
    for kind, (status, code) in _STATUSES.items():
        if isinstance(error, kind):
            return ApiError(str(error), status, code=code)
    logger.error("a request failed", exc_info=error)
    return ApiError("the server failed on this request; its log has the cause", 500)
