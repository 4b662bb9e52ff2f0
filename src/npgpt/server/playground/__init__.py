"""Serves the playground: the static files beside this one."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response

# A path -> its file and its type. No other path leads to a file.
PLAYGROUND_FILES = {
    "/": ("index.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    "/playground.js": ("playground.js", "text/javascript"),
}
_HEADERS = {
    # The page may reach no other host, run no inline script, and sit in no frame.
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_playground(app: FastAPI) -> None:
    def send_file(request: Request) -> Response:
        name, media_type = PLAYGROUND_FILES[request.scope["route"].path]
        return Response(files(__name__).joinpath(name).read_bytes(), headers=_HEADERS, media_type=media_type)

    for path in PLAYGROUND_FILES:
        app.api_route(path, methods=["GET", "HEAD"])(send_file)
