"""The FastAPI application: its routes and its middleware."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from npgpt.api.dialect import Body, Listing
from npgpt.api.dialects import DIALECTS
from npgpt.api.errors import ApiError, as_api_error
from npgpt.api.openai import model_object
from npgpt.server import Settings
from npgpt.server.admission import Admission, allowed_origin, check_access
from npgpt.server.logs import Record
from npgpt.server.metrics import Metrics
from npgpt.server.playground import PLAYGROUND_FILES, add_playground
from npgpt.server.runner import Runner
from npgpt.server.table import ModelTable
from npgpt.server.uploads import SMALL_BODY, Uploads
from npgpt.server.wire import CLIENT_LEFT, CancellableResponse, error_response


def create_app(table: ModelTable, settings: Settings) -> FastAPI:
    # No documentation pages, which load scripts from the internet, and no exporter that the environment could set up.
    app = FastAPI(title="npgpt", openapi_url=None, telemetry={"auto_configure": False})
    admission = Admission(settings)
    uploads = Uploads(settings)
    metrics = Metrics(table, admission, uploads)
    runner = Runner(table, admission, metrics, settings)
    app.add_middleware(_Middleware, settings=settings, metrics=metrics, uploads=uploads)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = error.detail
        if error.status_code == 404:
            paths = (route.path for route in request.app.routes if route.include_in_schema)
            routes = ", ".join(path for path in paths if path not in PLAYGROUND_FILES)
            message = f"there is no route {request.scope['path']!r:.100}; this server has {routes}"
        return error_response(ApiError(message, error.status_code), request.scope, error.headers)

    def post(path: str, kind: type[Body]) -> None:
        @app.post(path)
        async def route(request: Request) -> Response:
            await table.described.wait()
            content = await uploads.read(request, request.state.upload)
            prepare = partial(runner.prepare, kind, content, request.state.upload.client, request.state.record)
            # Parsing a large body here would hold up other requests.
            return CancellableResponse(prepare() if len(content) < SMALL_BODY else await asyncio.to_thread(prepare))

    def get(path: str, listing: Listing) -> None:
        @app.get(path)
        async def route() -> Response:
            await table.described.wait()
            return JSONResponse(listing(table.cards()))

    async def forbidden() -> None:
        raise ApiError("no request can add, change or remove a model; the server's flags choose them", 403)

    for dialect in DIALECTS:
        for path, kind in dialect.routes.items():
            post(path, kind)
        for path, listing in dialect.listings.items():
            get(path, listing)
        for path in dialect.forbidden:
            app.api_route(path, methods=["POST", "DELETE", "HEAD"], include_in_schema=False)(forbidden)

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        await table.described.wait()
        return JSONResponse(model_object(table.find(name)[1]))

    @app.get("/live")
    async def live() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"}) if table.ready else JSONResponse({"status": "loading"}, 503)

    @app.get("/metrics")
    def read_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_playground(app)
    return app


@dataclass
class _Middleware:
    """Checks a request's access, counts its body, answers its errors, adds the headers of all replies, and logs it.

    It is plain ASGI, which adds one call to a token.
    """

    app: ASGIApp
    settings: Settings
    metrics: Metrics
    uploads: Uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        request.state.record = record = Record(request)
        sent_status, status = 0, CLIENT_LEFT  # a status counts only once its body is complete
        headers = {"vary": "Origin"} if self.settings.origins else {}
        if origin := allowed_origin(request, self.settings):
            headers |= {"access-control-allow-origin": origin, "access-control-expose-headers": "*"}

        async def observed_send(message: Message) -> None:
            nonlocal sent_status, status
            if "status" in message:
                sent_status = message["status"]
                MutableHeaders(scope=message).update(record.headers() | headers)
            elif not message.get("more_body"):
                status = sent_status
            await send(message)

        try:
            app = _preflight(request) if origin and request.method == "OPTIONS" else self.app
            with self.uploads.open(check_access(request, self.settings)) as request.state.upload:
                await app(scope, receive, observed_send)
        except Exception as error:
            if sent_status:
                raise
            await error_response(as_api_error(error), scope)(scope, receive, observed_send)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the client's own text
            self.metrics.requests.labels(route, status, record.model).inc()
            self.metrics.seconds.labels(route, record.model).observe(time.perf_counter() - record.timing.arrived)
            record.log(request, status)


def _preflight(request: Request) -> Response:
    """Tell a browser that a page which the operator allows may send what it asks to."""
    asked = request.headers.get("access-control-request-headers", "")
    allowed = {"methods": "GET, HEAD, POST", "headers": asked, "private-network": "true"}
    headers = {f"access-control-allow-{name}": value for name, value in allowed.items()}
    return Response(None, 204, headers | {"access-control-max-age": "600"})
