"""Limits on what one connection may cost, before any route or key is looked at."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from imkern.runtime.serving import limits

WORKING = "imkern.working"  # in a request's scope: tasks that are cancelled if the caller hangs up


class Connection(HttpToolsProtocol):
    """uvicorn's own keeps headers of any size, and waits for ever for a caller."""

    _overhead = 0  # bytes since the last that was part of a body, or that ended a request
    _arriving = False  # whether a request has begun and not ended
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        self._working = set[asyncio.Task[None]]()

    def data_received(self, data: bytes) -> None:
        self._arriving = True  # the parser skips blank lines without a word
        while data and not self.transport.is_closing():
            room = limits.HEADER_BYTES - self._overhead
            piece, data = data[:room], data[room:]
            self._overhead += len(piece)
            super().data_received(piece)
            if self._overhead >= limits.HEADER_BYTES:
                self.send_400_response(f"The headers must be under {limits.HEADER_BYTES} bytes.")
            elif len(self.pipeline) > limits.PIPELINED_REQUESTS:
                self.transport.abort()
        if self._arriving and self._read_timer is None:
            self._await_request()

    def _await_request(self) -> None:
        self._read_timer = self.loop.call_later(limits.TRANSFER_SECONDS, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        if self.pipeline:  # it is we who are not reading
            self._await_request()
        else:
            self.transport.abort()

    def on_message_begin(self) -> None:
        self._arriving = True
        super().on_message_begin()
        self.scope[WORKING] = self._working  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        self._overhead = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._overhead, self._arriving, self._read_timer = 0, False, None
        super().on_message_complete()
        if not self.pipeline:  # a large body pauses reading, which would hide a hang-up
            self.flow.resume_reading()

    def pause_writing(self) -> None:
        self._write_timer = self.loop.call_later(limits.TRANSFER_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        _cancel(self._write_timer)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._read_timer, self._write_timer, *self._working)
        self._unset_keepalive_if_required()  # after a reset, uvicorn leaves it to run for days
        super().connection_lost(exc)


def _cancel(*pending: asyncio.TimerHandle | asyncio.Task[None] | None) -> None:
    for work in filter(None, pending):
        work.cancel()
