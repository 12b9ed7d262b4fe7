"""Callers that load a server, at a small part of what it costs to answer them."""

import asyncio
import json
import re

import uvloop

_LENGTH = re.compile(rb"content-length: (\d+)")


def posted(inputs):
    """A whole request for the model's own route."""
    body = json.dumps({"inputs": inputs}).encode()
    lines = "POST /invocations HTTP/1.1", "Host: localhost", "Content-Type: application/json"
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


class _Caller(asyncio.Protocol):
    """It sends a request as soon as the last is answered."""

    def __init__(self, requests):
        self._requests, self._head, self._missing = requests, b"", None
        self.finished = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self._transport = transport

    def send(self):
        self._head, self._missing = b"", None
        if request := next(self._requests, None):
            self._transport.write(request)
        else:
            self.finished.set_result(None)
            self._transport.close()

    def data_received(self, data):
        if self._missing is None:
            self._head += data
            head, ended, data = self._head.partition(b"\r\n\r\n")
            if not ended:
                return
            if not head.startswith(b"HTTP/1.1 200"):
                self._transport.close()
                return
            self._missing = int(_LENGTH.search(head)[1])
        self._missing -= len(data)
        if not self._missing:
            self.send()

    def connection_lost(self, error):
        if not self.finished.done():
            self.finished.set_exception(ConnectionError(f"The server answered {self._head[:999]}"))


def send_all(port, requests, callers):
    """Returns when each request has been answered, over this many connections."""

    async def run():
        connect, left = asyncio.get_running_loop().create_connection, iter(requests)
        made = [await connect(lambda: _Caller(left), "127.0.0.1", port) for _ in range(callers)]
        for _, caller in made:
            caller.send()
        await asyncio.gather(*(caller.finished for _, caller in made))

    uvloop.run(run())
