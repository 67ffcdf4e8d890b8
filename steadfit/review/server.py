"""Serves the review page on the loopback interface, behind a secret URL token.

Any web page, and any other user of this machine, can send requests to a loopback port.
"""

import re
import secrets
import threading
import webbrowser
from contextlib import suppress

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steadfit.review.api import create_app
from steadfit.review.background import BackgroundWorker
from steadfit.review.pipeline_run import PipelineRunner
from steadfit.review.session import ReviewSession
from steadfit.runtime.serving.server import create_listening_socket

MAX_REQUEST_BYTES = 8 * 2**20  # about 100,000 decisions
# Any port is allowed, because ssh may forward a different one. Other host names are rejected,
# because DNS rebinding can resolve them to this machine.
_ALLOWED_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve_review_page(session: ReviewSession, port: int, open_browser: bool) -> None:
    """Run the server and the background worker until Ctrl-C."""
    session.image_set.store.check_can_initialize()
    listening_socket = create_listening_socket("127.0.0.1", port)
    token = secrets.token_urlsafe(16)
    url = f"http://127.0.0.1:{listening_socket.getsockname()[1]}/{token}/"
    worker, pipeline_runner = BackgroundWorker(session), PipelineRunner(session)
    app = AccessControlMiddleware(create_app(session, worker, pipeline_runner), token)
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=5
    )

    worker.start()
    print(f"Review at {url}\nEach decision is saved immediately. Press Ctrl-C to stop the server.")
    if open_browser:
        # In a thread, because `webbrowser.open` blocks on a text-mode browser.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
    try:
        with listening_socket, suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listening_socket])
    finally:
        pipeline_runner.stop()
        worker.stop()
    print("\nRun `dvc repro` to train on your decisions, and `dvc push` to upload them.")


class AccessControlMiddleware:
    """Checks each request's Host, Origin, token and size, and adds security headers.

    `token` is the first segment of every path, so the page's relative URLs include it.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        if error := self._get_request_error(scope):
            status_code, reason = error
            await JSONResponse({"error": reason}, status_code)(scope, receive, send_with_headers)
        else:
            await self.app({**scope, "root_path": f"/{self.token}"}, receive, send_with_headers)

    def _get_request_error(self, scope: Scope) -> tuple[int, str] | None:
        """Return the HTTP status code and the reason if the request must be rejected."""
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _ALLOWED_HOST_PATTERN.fullmatch(host):
            return 403, "The Host header must be 127.0.0.1 or localhost."
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return 403, "Cross-origin requests are not allowed."
        request_token = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(request_token.encode(errors="replace"), self.token.encode()):
            return 403, "Invalid token. Open the full URL that `steadfit review` printed last."
        if scope["method"] == "POST":
            content_length = headers.get("content-length", "")
            if not content_length.isdecimal() or int(content_length) > MAX_REQUEST_BYTES:
                return 413, f"Content-Length is required, and at most {MAX_REQUEST_BYTES:,} bytes."
        return None
