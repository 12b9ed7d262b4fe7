"""Messages between two of a server's processes: JSON, with bytes after it."""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, cast

from pydantic_core import from_json, to_json

from imkern.errors import ImkernError

_SIZES = struct.Struct("=QQ")  # of a message's JSON, and of its bytes


class Link(asyncio.Protocol):
    """One end of a socket pair. Each end may tell the other something, or ask for an answer.

    Attributes:
        listeners: By name, functions of what the other end tells, and of its bytes.
        responders: By name, functions of the arguments with which it asks.
        lost: Is done once the other process has ended.
    """

    def __init__(self) -> None:
        self.listeners: dict[str, Callable[[Any, bytes], object]] = {
            "ask": self._on_question,
            "reply": self._on_reply,
        }
        self.responders: dict[str, Callable[..., Awaitable[object]]] = {}
        self.lost = asyncio.get_running_loop().create_future()
        self._received, self._numbers = bytearray(), count()
        self._asked, self._responding = dict[int, asyncio.Future[Any]](), set[asyncio.Task[None]]()

    async def connect(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def tell(self, name: str, content: object, data: bytes = b"") -> None:
        if not self._transport.is_closing():
            text = to_json([name, content])
            self._transport.writelines([_SIZES.pack(len(text), len(data)), text, data])

    async def ask(self, name: str, *arguments: object) -> Any:
        """Raises `ImkernError` if the responder fails, or `ConnectionError` if it is gone."""
        if self.lost.done():
            raise ConnectionError
        self._asked[number := next(self._numbers)] = self.lost.get_loop().create_future()
        self.tell("ask", [number, name, arguments])
        try:
            return await self._asked[number]
        finally:
            del self._asked[number]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        received = self._received
        while len(received) >= _SIZES.size:
            text_size, data_size = _SIZES.unpack_from(received)
            middle = _SIZES.size + text_size
            if len(received) < (end := middle + data_size):
                break
            name, content = from_json(received[_SIZES.size : middle])
            own = bytes(memoryview(received)[middle:end])
            del received[:end]
            self.listeners[name](content, own)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set_result(None)
        for future in self._asked.values():
            if not future.done():
                future.set_exception(ConnectionError())

    def _on_question(self, question: tuple[int, str, list[object]], data: bytes) -> None:
        self._responding.add(task := asyncio.create_task(self._respond(*question)))
        task.add_done_callback(self._responding.discard)

    async def _respond(self, number: int, name: str, arguments: list[object]) -> None:
        try:
            self.tell("reply", [number, await self.responders[name](*arguments), None])
        except Exception as error:
            why = str(error) if isinstance(error, ImkernError | OSError) else repr(error)
            self.tell("reply", [number, None, why])

    def _on_reply(self, reply: tuple[int, object, str | None], data: bytes) -> None:
        number, answer, failure = reply
        if (future := self._asked.get(number)) is None or future.done():
            return
        if failure is None:
            future.set_result(answer)
        else:
            future.set_exception(ImkernError(failure))
