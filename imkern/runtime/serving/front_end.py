"""A process that reads requests and writes answers, for a model that runs in another.

It has the model's encoder and head, which it reads from the folder itself. Its arguments are the
descriptors of its link to the model's process, of the port and of the places, and its own index.
"""

import asyncio
import mmap
import os
import signal
import socket
import sys
from functools import partial
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.engine.request import Request
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.runner import Runner
from imkern.runtime.serving import server
from imkern.runtime.serving.admission import Places
from imkern.runtime.serving.app import make_app
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.link import Link
from imkern.runtime.serving.metrics import Counts, Metrics
from imkern.runtime.serving.relay import RemoteBatcher, Sender
from imkern.runtime.serving.service import Service
from imkern.runtime.serving.site import Loaded, Origin, Site


class _NoRunner(Runner):
    """It takes the place of the one that was read, which may hold weights."""

    def __call__(self, request: Request) -> Floats:
        raise TypeError("A front end runs no model.")


class _FrontSite(Site):
    """It changes its model in the steps that the model's process asks for."""

    def __init__(self, link: Link, limits: Limits, places: Places, model: list[Any]) -> None:
        """`model` is a `Loaded.for_front_ends`."""
        self._link, self._sender, self._limits, self._places = link, Sender(link), limits, places
        super().__init__(partial(self._read, 0, *model))
        link.responders |= {
            "read": self._read_next,
            "switch": self._switch_to_next,
            "retire": self.retire,
            "counts": self._counts,
        }

    async def report(self) -> str:
        return str(await self._link.ask("report"))

    def _read(
        self, generation: int, fields: list[Any], info: dict[str, Any], width: int, metrics: Metrics
    ) -> Loaded:
        folder = Folder.open(**(origin := Origin(*fields)).address)
        model = server.read(folder, "cpu", "auto", origin).changed(runner=_NoRunner(None))
        # Else it might read texts in a way that the certificate was not checked for.
        if folder.stamp(weights=False) != origin.stamp:
            raise ImkernError(f"The files of {folder} changed while it was loaded. Try again.")
        batcher = RemoteBatcher(self._sender, generation, width)
        return Loaded(Service(model, self._limits, metrics, batcher, self._places), info, origin)

    async def _read_next(self, *model: Any) -> None:
        read = partial(self._read, self.generation + 1, *model)
        self._next = await asyncio.to_thread(read, self.metrics)

    async def _switch_to_next(self) -> None:
        self.switch(self._next)

    async def _counts(self) -> Counts:
        return self.metrics.counts()


async def _serve(link_end: int, port: int, shared: int, index: int) -> None:
    link, prepared = Link(), asyncio.Future[server.Server]()
    counts = memoryview(mmap.mmap(shared, 0)).cast("q")

    async def start(
        fields: dict[str, Any], key: str | None, origins: list[str], *model: Any
    ) -> None:
        limits = Limits(**fields)
        site = _FrontSite(link, limits, Places(limits, counts, index), [*model])
        prepared.set_result(server.Server(make_app(site, key, origins), site, []))

    link.responders["start"] = start
    link.lost.add_done_callback(lambda _: os._exit(1))  # nothing can be answered any more
    await link.connect(socket.socket(fileno=link_end))
    own = await prepared
    with server.running(own.handle_exit):
        await own.serve([socket.socket(fileno=port)])


if __name__ == "__main__":
    import uvloop

    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the model's process acts on it
    uvloop.run(_serve(*map(int, sys.argv[1:])))
