"""Limits on a request's headers, which Uvicorn would wait for and gather without end."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_SECONDS, HEADER_BYTES = 10.0, 65_536


class HeaderDeadline(HttpToolsProtocol):
    """Closes a connection that has gone so long, or sent so much, without a request to answer."""

    _deadline: asyncio.TimerHandle | None = None
    _waiting_since = 0.0
    _unparsed_bytes = 0  # Received since the parser last got to the end of something.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._waiting_since = self.loop.time()
        self._check()

    def data_received(self, data: Any) -> None:  # Its type differs between Uvicorn's releases.
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too long.")

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._waiting_since = self.loop.time()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._deadline:
            self._deadline.cancel()

    def _check(self) -> None:
        """One timer looks again when the time could be up, as one for each request is costly."""
        left = HEADER_SECONDS
        if self.cycle is None or self.cycle.response_complete:
            left -= self.loop.time() - self._waiting_since
        if left > 0:
            self._deadline = self.loop.call_later(left, self._check)
        else:
            self.timeout_keep_alive_handler()
