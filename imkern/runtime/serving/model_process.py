"""The first process of a server with front ends. It runs the model, and they do all the rest.

One process of Python cannot read requests and write answers as fast as a GPU runs them.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime import container
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.serving import server
from imkern.runtime.serving.link import Link
from imkern.runtime.serving.relay import Receiver
from imkern.runtime.serving.site import Site

Access = tuple[str | None, Sequence[str]]  # the key, and the origins whose pages may call
_MOST_BY_DEFAULT, _KEPT_CORES = 8, 2  # the second are for this process's loop and batches
_COUNT_BYTES = 8  # of the places that one front end holds
_TICK_SECONDS = 0.1


def usual_front_ends(model: TextModel) -> int:
    """Only a model that replays CUDA graphs is too quick for one, and leaves cores for more."""
    if model.runner.callers == 1 or os.name != "posix":
        return 1
    return min(max(container.threads() - _KEPT_CORES, 1), _MOST_BY_DEFAULT)


@contextmanager
def _started(descriptors: Sequence[int], index: int) -> Iterator[subprocess.Popen[bytes]]:
    """It imports what this process would, and leaves the GPU, warnings and the terminal to it."""
    command = sys.executable, "-P", "-Wignore", "-m", "imkern.runtime.serving.front_end"
    with subprocess.Popen(
        [*command, *map(str, descriptors), str(index)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
        pass_fds=descriptors,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class _FrontEnds:
    def __init__(self, site: Site) -> None:
        self._site, self._links, self.is_stopping = site, list[Link](), False
        self.processes: dict[subprocess.Popen[bytes], socket.socket] = {}  # with our end of a link

    def stop(self, *signalled: object) -> None:
        self.is_stopping = True

    async def serve(
        self,
        access: Access,
        reserved: socket.socket,
        announce: Callable[[str], object],
        hangups: list[int],
    ) -> None:
        """Until it is stopped, or one of them ends."""
        site = self._site
        for end in self.processes.values():
            self._links.append(link := Link())
            Receiver(link, site)
            link.responders["report"] = self._report
            await link.connect(end)
        reloads = server.Reloads(hangups, partial(site.reload, self._ask_all))
        try:
            limits = asdict(site.current.service.limits)
            await self._ask_all("start", limits, *access, *site.current.for_front_ends)
            if self._goes_on():
                announce(server.listen(reserved))
            while self._goes_on():
                reloads.start_if_asked()
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            reserved.close()
            for process in self.processes:
                process.terminate()
            await asyncio.wait([link.lost for link in self._links])  # they need the model till then

    def _goes_on(self) -> bool:
        return not (self.is_stopping or any(link.lost.done() for link in self._links))

    async def _ask_all(self, name: str, *arguments: object) -> list[Any]:
        """One that has ended gives no answer, and the server is then stopping."""
        asked = (link.ask(name, *arguments) for link in self._links)
        found = await asyncio.gather(*asked, return_exceptions=True)
        answers = [answer for answer in found if not isinstance(answer, ConnectionError)]
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers

    async def _report(self) -> str:
        counts = await self._ask_all("counts")
        return self._site.metrics.text(self._site.waiting, counts)


def run(
    site: Site,
    count: int,
    access: Access,
    reserved: socket.socket,
    announce: Callable[[str], object],
    hangups: list[int],
) -> None:
    """As `server.run`, with `count` front ends that all accept from the one port."""
    import uvloop  # which Windows lacks

    front_ends = _FrontEnds(site)
    with ExitStack() as stack, server.running(front_ends.stop), tempfile.TemporaryFile() as places:
        places.truncate(count * _COUNT_BYTES)
        for index in range(count):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            with theirs:
                descriptors = theirs.fileno(), reserved.fileno(), places.fileno()
                front_ends.processes[stack.enter_context(_started(descriptors, index))] = ours
        uvloop.run(front_ends.serve(access, reserved, announce, hangups))
        statuses = {process.wait() for process in front_ends.processes}
    failures = statuses - {0, -signal.SIGTERM}
    if failures or not front_ends.is_stopping:
        raise ImkernError(
            f"A front end ended with the status {min(failures or statuses)}, so the server has "
            "stopped. Start it again."
        )
