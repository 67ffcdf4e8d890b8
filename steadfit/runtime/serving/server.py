"""The prediction server's socket and lifecycle, with graceful shutdown on SIGTERM or Ctrl-C."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from ..concurrency import count_usable_cores
from ..errors import SteadfitError
from ..predictor import Predictor
from .app import create_app
from .connections import MAX_CONNECTIONS, HeaderTimeoutProtocol


def serve_model(predictor: Predictor, host: str, port: int) -> None:
    """Serve `predictor` until SIGTERM or SIGINT, then finish the requests in progress."""
    with (
        create_listening_socket(host, port) as listener,
        ThreadPoolExecutor(count_usable_cores()) as executor,
    ):
        config = uvicorn.Config(
            create_app(predictor, executor),
            log_level="warning",
            access_log=False,
            lifespan="off",
            http=HeaderTimeoutProtocol,
            ws="none",
            limit_concurrency=MAX_CONNECTIONS,
        )
        server = uvicorn.Server(config)
        # uvicorn re-raises the signal after shutdown, which would give a non-zero exit code.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, server.handle_exit)
        url_host = f"[{host}]" if ":" in host else host
        print(f"Serving at http://{url_host}:{listener.getsockname()[1]}/\nPress Ctrl-C to stop.")
        server.run([listener])


def create_listening_socket(host: str, port: int) -> socket.socket:
    """Bind a TCP socket to an IPv4 or IPv6 `host`. A `port` of 0 selects a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise SteadfitError(
            f"Cannot listen on port {port} of {host}: the port is in use or privileged, or the "
            "address is not local. Choose another --port."
        ) from error
    # Connections inherit this. Nagle's algorithm would delay each response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
