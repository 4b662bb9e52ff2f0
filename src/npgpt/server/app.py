"""The FastAPI application: its routes and its middleware."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from npgpt.api.dialect import Body
from npgpt.api.dialects import DIALECTS
from npgpt.api.errors import ApiError, as_api_error
from npgpt.api.openai.bodies import SpeechBody
from npgpt.errors import NpgptError
from npgpt.model import Model
from npgpt.server import Settings
from npgpt.server.admission import Admission, check_access
from npgpt.server.metrics import Metrics
from npgpt.server.playground import PLAYGROUND_FILES, add_playground
from npgpt.server.runner import Runner
from npgpt.server.uploads import SMALL_BODY, Uploads
from npgpt.server.wire import CLIENT_LEFT, CancellableResponse, Work, error_response

if TYPE_CHECKING:
    from npgpt.speech import SpeechModel

M = TypeVar("M")
B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Served(Generic[M]):
    """A loaded model, and the names that it answers to. A request's `model` is only ever compared with these."""

    model: M
    names: tuple[str, ...]


def create_app(text: Served[Model] | None, speech: "Served[SpeechModel] | None", settings: Settings) -> FastAPI:
    """Build the application for a text model, a speech model, or both."""
    # No documentation pages, which load scripts from the internet, and no exporter that the environment could set up.
    app = FastAPI(title="npgpt", openapi_url=None, telemetry={"auto_configure": False})
    admission = Admission(settings)
    uploads = Uploads(settings)
    metrics = Metrics(text.model if text else None, admission, uploads)
    app.add_middleware(_Middleware, settings=settings, metrics=metrics, uploads=uploads)
    app.add_exception_handler(NpgptError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    _add_status_routes(app, [served for served in (text, speech) if served], metrics)

    def post(path: str, kind: type[B], served: Served[Any], prepare: Callable[[B, str], Work]) -> None:
        def accept(content: bytes, client: str) -> Work:
            body = kind.parse(content)
            _find_model(body.model, [served])
            return prepare(body, client)

        @app.post(path)
        async def route(request: Request) -> Response:
            upload = request.state.upload
            content = await uploads.read(request, upload)
            if len(content) < SMALL_BODY:  # parsing a large body here would hold up other requests
                return CancellableResponse(accept(content, upload.client))
            return CancellableResponse(await asyncio.to_thread(accept, content, upload.client))

    if text:
        runner = Runner(text.model, text.names[0], admission, metrics, settings)
        for dialect in DIALECTS:
            for path, kind in dialect.routes.items():
                post(path, kind, text, runner.prepare)
        add_playground(app)
    else:
        for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses"):
            app.post(path)(_missing("this server has only a speech model; use /v1/audio/speech"))
    if speech:
        from npgpt.server.speech import SpeechService

        speak = SpeechService(speech.model, admission).speak
        post("/v1/audio/speech", SpeechBody, speech, lambda body, client: functools.partial(speak, body, client))
    else:
        app.post("/v1/audio/speech")(_missing("this server has no speech model; start it with --speech-model"))
    return app


class _Middleware:
    """Checks a request's access, counts its body, and records its status and time.

    It is plain ASGI, which adds one call to a token.
    """

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics, uploads: Uploads) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics
        self._uploads = uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.perf_counter()
        sent_status = status = CLIENT_LEFT  # a status counts only once its body is complete

        async def observed_send(message: Message) -> None:
            nonlocal sent_status, status
            if "status" in message:
                sent_status = message["status"]
            elif not message.get("more_body"):
                status = sent_status
            await send(message)

        request = Request(scope)
        try:
            client = check_access(request, self._settings)
        except ApiError as refusal:
            await error_response(refusal, scope)(scope, receive, observed_send)
        else:
            with self._uploads.open(client) as request.state.upload:
                await self._app(scope, receive, observed_send)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the client's own text
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - arrived)


def _add_status_routes(app: FastAPI, models: list[Served[Any]], metrics: Metrics) -> None:
    started = int(time.time())

    def card(served: Served[Any]) -> dict[str, Any]:
        fields = {"id": served.names[0], "object": "model", "created": started, "owned_by": "npgpt"}
        if isinstance(served.model, Model):  # vLLM's name for it, and OpenRouter's
            fields |= dict.fromkeys(("max_model_len", "context_length"), served.model.runtime.engine.limits.longest)
        return fields

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(served) for served in models]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        return card(_find_model(name, models))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    def read_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error), request.scope)
    message = error.detail
    if error.status_code == 404:
        routes = ", ".join(route.path for route in request.app.routes if route.path not in PLAYGROUND_FILES)
        message = f"there is no route {request.scope['path']!r:.100}; this server has {routes}"
    return error_response(ApiError(message, error.status_code), request.scope, error.headers)


def _find_model(name: str | None, models: list[Served[Any]]) -> Served[Any]:
    for served in models:
        if not name or any(name in (own, PurePath(own).name) for own in served.names):
            return served
    known = " or ".join(repr(served.names[0]) for served in models)
    message = f"the model {name!r:.100} is not served here; ask for {known}, or start the server with --name"
    raise ApiError(message, 404, param="model", code="model_not_found")


def _missing(message: str) -> Callable[[], Awaitable[None]]:
    async def route() -> None:
        raise ApiError(message, 404, code="model_not_found")

    return route
