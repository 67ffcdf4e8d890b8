"""An HTTP protocol that closes idle connections. uvicorn itself waits for headers forever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 1_000
HEADER_TIMEOUT_SECONDS = 10
# A younger connection's request may still be in transit.
_MIN_IDLE_SECONDS_TO_EVICT = 1


class HeaderTimeoutProtocol(H11Protocol):
    """Limits how long a connection may stay open without a complete request head.

    It is based on h11 because httptools does not limit the size of headers.
    """

    _idle_since = 0.0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()
        if len(self.connections) >= MAX_CONNECTIONS:
            self._evict_oldest_idle_connection()

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._idle_since = self.loop.time()
        self._timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self._abort_if_idle)

    def _abort_if_idle(self) -> None:
        if self._is_idle:
            self.connections.discard(self)
            self.transport.abort()

    def _evict_oldest_idle_connection(self) -> None:
        """Make room for this connection, so that idle ones cannot lock out /health."""
        cutoff = self.loop.time() - _MIN_IDLE_SECONDS_TO_EVICT
        candidates = [
            connection
            for connection in self.connections
            if isinstance(connection, HeaderTimeoutProtocol)
            and connection._is_idle
            and connection._idle_since <= cutoff
        ]
        if candidates:
            min(candidates, key=lambda connection: connection._idle_since)._abort_if_idle()
