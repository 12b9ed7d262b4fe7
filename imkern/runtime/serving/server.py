"""Loading a model for serving, and running the server until it is told to stop."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

import imkern
from imkern.runtime.certificates.certificate import Certificate, dtype_name
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.folders import record
from imkern.runtime.folders.folder import Folder
from imkern.runtime.loading import ready
from imkern.runtime.predict import flag
from imkern.runtime.predict.heads import Labels
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.reading import read_model
from imkern.runtime.serving.batcher import budget_of
from imkern.runtime.serving.connection import Connection
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import Metrics
from imkern.runtime.serving.service import Service
from imkern.runtime.serving.site import Loaded, Origin, Site
from imkern.runtime.storage.files import reading

GRACE_SECONDS = 5  # for callers to finish, once the server is stopping and has no work left
_IDLE_SECONDS = 7 * 86400  # TEI closes no idle connection, and a proxy's pool may rely on that
_OBJECTS_IN_FLIGHT = 50_000  # so many make no garbage, and collecting sooner only walks them
_BACKLOG = 2048  # connections that wait to be accepted
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def read(folder: Folder, device: str, backend: str, origin: Origin) -> TextModel:
    model = read_model(folder, device, backend, origin.max_length)
    if origin.prompt is None:
        return model
    return model.changed(encoder=replace(model.encoder, prompt_name=origin.prompt))


def load(
    folder: Folder,
    device: str,
    limits: Limits,
    metrics: Metrics,
    *,
    precision: str | None = None,
    backend: str = "auto",
    max_length: int | None = None,
    certificate: Certificate | None = None,
    prompt: str | None = None,
) -> Loaded:
    """A warm service, and what /info says of it. It is made only if `certificate` holds in it."""
    with reading(folder, "a model"):
        origin = Origin(folder.address, folder.stamp(weights=False), max_length, prompt)
    model = read(folder, device, backend, origin)
    (fingerprint,) = fingerprints(model.model)
    model, checked = ready(model, precision, backend, certificate, always_rows=True)
    model.runner.warm_up(budget_of(model, limits))  # or the first requests would wait for captures
    service = Service(model, limits, metrics)
    extras = {
        "fingerprint": fingerprint,
        "loaded": int(time.time()),
        "device": device,
        "connections": getattr(model.model.config, record.KEY, None),
        "spelling": model.encoder.tokenizer.spelling is not None,
        "flag": getattr(model.model.config, flag.KEY, None),
        "certificate": checked if model.encoder.certified else None,
    }
    return Loaded(service, _info(folder, service) | {"imkern": extras}, origin)


def _info(folder: Folder, service: Service) -> dict[str, Any]:
    model, kind = service.model, dict[str, Any]()
    if isinstance(head := model.head, Vectors):
        kind["pooling"] = "+".join(head.pooling)
    elif isinstance(head, Labels):
        kind["id2label"] = {str(i): label for i, label in enumerate(head.classes.names)}
        kind["label2id"] = {label: i for i, label in enumerate(head.classes.names)}
    return asdict(service.limits) | {
        "model_id": folder.name,
        "served_model_name": folder.name,
        "model_sha": folder.commit,
        "model_dtype": _DTYPES.get(model.runner.precision, model.runner.precision)
        if model.runner.precision
        else dtype_name(model.model),
        "model_type": {service.kind: kind},
        "max_input_length": model.max_length,
        "max_batch_tokens": budget_of(model, service.limits),
        "tokenization_workers": 2,
        "version": imkern.__version__,
    }


def reserve(host: str, port: int) -> socket.socket:
    """Binds the port before the model loads, so that a taken one fails at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        reserved = socket.socket(family, kind, protocol)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    return reserved


def configured(app: ASGIApp) -> uvicorn.Config:
    """With no log of requests, since a URL may hold a user's text."""
    return uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        backlog=_BACKLOG,
        lifespan="off",
        server_header=False,
        proxy_headers=False,  # nothing asks who the caller is
        timeout_keep_alive=_IDLE_SECONDS,
        log_level="warning",
        access_log=False,
    )


class Reloads:
    """`hangups` gets an entry for each SIGHUP."""

    def __init__(self, hangups: list[int], reload: Callable[[], Awaitable[None]]) -> None:
        self._hangups, self._reload, self._tasks = hangups, reload, set[asyncio.Future[None]]()

    def start_if_asked(self) -> None:
        if self._hangups:
            self._hangups.clear()
            self._tasks.add(task := asyncio.ensure_future(self._reload()))
            task.add_done_callback(self._tasks.discard)


class Server(uvicorn.Server):
    """It reloads the site whenever `hangups` holds a signal."""

    def __init__(self, app: ASGIApp, site: Site, hangups: list[int]) -> None:
        super().__init__(configured(app))
        self._site, self._reloads = site, Reloads(hangups, site.reload)

    async def on_tick(self, counter: int) -> bool:
        self._reloads.start_if_asked()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watcher = asyncio.ensure_future(self._drop_stalled_callers())
        try:
            await super().shutdown(sockets)
        finally:
            watcher.cancel()

    async def _drop_stalled_callers(self) -> None:
        busy = time.monotonic()
        while time.monotonic() - busy < GRACE_SECONDS:
            await asyncio.sleep(0.1)
            busy = busy if self._site.is_idle() else time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextmanager
def running(stop: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Within it, SIGTERM calls `stop`. uvicorn raises that again, which would look like a kill."""
    before = signal.signal(signal.SIGTERM, stop)
    gc.freeze()  # or a full collection stalls every request while it walks through torch
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_IN_FLIGHT)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
        signal.signal(signal.SIGTERM, before)


def listen(reserved: socket.socket) -> str:
    """Opens the port, and returns its URL."""
    reserved.listen(_BACKLOG)
    host, port = reserved.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def run(
    app: ASGIApp,
    site: Site,
    reserved: socket.socket,
    announce: Callable[[str], object],
    hangups: list[int],
) -> None:
    """Until SIGTERM or SIGINT, and then until all that was accepted is answered."""
    server = Server(app, site, hangups)
    with closing(reserved), running(server.handle_exit):
        announce(listen(reserved))
        server.run([reserved])
