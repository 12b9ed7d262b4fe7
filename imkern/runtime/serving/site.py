"""The model that answers now, and replacing it with no request lost."""

import asyncio
import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.serving.metrics import Metrics
from imkern.runtime.serving.service import Service

_LOG = logging.getLogger("imkern.serve")


class Loaded(NamedTuple):
    service: Service
    info: dict[str, Any]  # what /info says


class Site:
    """Only the event loop may call it, once it is made."""

    def __init__(self, load: Callable[[Metrics], Loaded]) -> None:
        self.metrics, self._load = Metrics(), load
        self.current = load(self.metrics)
        self._services, self._users = [self.current.service], Counter[Service]()
        self._reloading, self._asked = asyncio.Lock(), False
        self.metrics.queue_size.set_function(
            lambda: sum(service.waiting for service in self._services)
        )

    @contextmanager
    def using(self) -> Iterator[Loaded]:
        """A request has one model from its start to its end."""
        self._users[(loaded := self.current).service] += 1
        try:
            yield loaded
        finally:
            self._users -= Counter([loaded.service])

    async def reload(self) -> None:
        """If the new model fails to load, to verify or to answer, the old one goes on."""
        if self._asked:  # a reload that has yet to start will see the same files
            return
        self._asked = True
        async with self._reloading:
            self._asked = False
            try:
                new = await asyncio.to_thread(self._load_same_kind)
            except Exception as error:
                known = isinstance(error, ImkernError | OSError)
                why = display.printable(error if known else repr(error), "\n")
                _LOG.error("The model was not reloaded, and the earlier one goes on. %s", why)
                self.metrics.reloads.labels("failure").inc()
                return
            self.current = new
            self._services.append(new.service)
            self.metrics.reloads.labels("success").inc()
            _LOG.warning("Reloaded. The fingerprint is %s.", new.info["imkern"]["fingerprint"])
        await self._retire()

    def _load_same_kind(self) -> Loaded:
        """Another kind has other routes, and another width fits no index."""
        new, expected = self._load(self.metrics), self.current.service.described
        if new.service.described != expected:
            new.service.close()
            raise ImkernError(
                f"Its type is {new.service.described}, and callers expect {expected}. To change "
                "that, start the server again."
            )
        return new

    async def _retire(self) -> None:
        while len(self._services) > 1:
            unused = [service for service in self._services[:-1] if not self._users[service]]
            self._services = [service for service in self._services if service not in unused]
            while unused:
                await asyncio.to_thread(unused.pop().close)
                gc.unfreeze()  # or a model that was there when the server started is never freed
                gc.collect()
                gc.freeze()
            await asyncio.sleep(0.05)

    def is_idle(self) -> bool:
        return all(service.is_idle() for service in self._services)

    def close(self) -> None:
        for service in self._services:
            service.close()
