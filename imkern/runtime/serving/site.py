"""The model that answers now, and replacing it with no request lost."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.serving.metrics import Metrics
from imkern.runtime.serving.service import Service

_LOG = logging.getLogger("imkern.serve")


class Origin(NamedTuple):
    """All that another process needs to read a model's encoder and head. It travels as JSON."""

    address: dict[str, Any]  # of the folder
    stamp: str  # of its settings, from before they were read
    max_length: int | None
    prompt: str | None


class Loaded(NamedTuple):
    service: Service
    info: dict[str, Any]  # what /info says
    origin: Origin

    @property
    def for_front_ends(self) -> tuple[Origin, dict[str, Any], int]:
        return self.origin, self.info, self.service.batcher.width


async def _nobody(step: str, *arguments: object) -> None:
    """A server of one process has no front end to ask."""


class Site:
    """Only the event loop may call it, once it is made.

    Each model that it has served has a number, its generation, which all processes share.
    """

    def __init__(self, load: Callable[[Metrics], Loaded]) -> None:
        self.metrics, self._load = Metrics(), load
        self.current, self.generation = load(self.metrics), 0
        self.services = {self.generation: self.current.service}
        self._reloading, self._asked = asyncio.Lock(), False

    @property
    def waiting(self) -> int:
        return sum(service.batcher.waiting for service in self.services.values())

    async def report(self) -> str:
        """The metrics of the whole server."""
        return self.metrics.text(self.waiting)

    async def reload(self, ask_front_ends: Callable[..., Awaitable[object]] = _nobody) -> None:
        """If the new model fails to load, to verify or to answer, the old one goes on."""
        if self._asked:  # a reload that has yet to start will see the same files
            return
        self._asked = True
        async with self._reloading:
            self._asked, old = False, self.generation
            try:
                self.switch(await self._successor(ask_front_ends))
            except Exception as error:
                known = isinstance(error, ImkernError | OSError)
                why = display.printable(error if known else repr(error), "\n")
                _LOG.error("The model was not reloaded, and the earlier one goes on. %s", why)
                self.metrics.reloads.of["failure"] += 1
                return
            await ask_front_ends("switch")
            self.metrics.reloads.of["success"] += 1
            fingerprint = self.current.info["imkern"]["fingerprint"]
            _LOG.warning("Reloaded. The fingerprint is %s.", fingerprint)
        await ask_front_ends("retire", old)
        await self.retire(old)

    async def _successor(self, ask_front_ends: Callable[..., Awaitable[object]]) -> Loaded:
        """Another kind has other routes, and another width fits no index."""
        new = await asyncio.to_thread(self._load, self.metrics)
        try:
            if (kind := new.service.described) != (expected := self.current.service.described):
                raise ImkernError(
                    f"Its type is {kind}, and callers expect {expected}. To change that, start "
                    "the server again."
                )
            await ask_front_ends("read", *new.for_front_ends)
        except BaseException:
            new.service.close()
            raise
        return new

    def switch(self, new: Loaded) -> None:
        self.current, self.generation = new, self.generation + 1
        self.services[self.generation] = new.service

    async def retire(self, generation: int) -> None:
        """Frees an earlier model, once its last request is answered."""
        while self.services[generation].users:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self.services.pop(generation).close)
        gc.unfreeze()  # or a model that was there when the server started is never freed
        gc.collect()
        gc.freeze()

    def is_idle(self) -> bool:
        return all(service.is_idle() for service in self.services.values())

    def close(self) -> None:
        for service in self.services.values():
            service.close()
