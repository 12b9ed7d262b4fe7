"""Loading a model for serving, and running the server until it is told to stop."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import uvicorn
from starlette.types import ASGIApp

import imkern
from imkern.runtime.certificates.certificate import Certificate, dtype_name
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.folders import record
from imkern.runtime.folders.folder import Folder
from imkern.runtime.loading import ready_to_serve
from imkern.runtime.predict import flag
from imkern.runtime.predict.heads import Labels
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.reading import read_model
from imkern.runtime.serving.connection import Connection
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import Metrics
from imkern.runtime.serving.service import Service
from imkern.runtime.serving.site import Loaded, Site

GRACE_SECONDS = 5  # for callers to finish, once the server is stopping and has no work left
_IDLE_SECONDS = 7 * 86400  # TEI closes no idle connection, and a proxy's pool may rely on that
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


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
    model = read_model(folder, device, backend, max_length)
    (fingerprint,) = fingerprints(model.model)
    if prompt is not None:
        model = model.changed(encoder=replace(model.encoder, prompt_name=prompt))
    model, checked = ready_to_serve(model, precision, backend, certificate, always_rows=True)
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
    return Loaded(service, _info(folder, service) | {"imkern": extras})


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
        "max_batch_tokens": service.budget,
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
        timeout_keep_alive=_IDLE_SECONDS,
        log_level="warning",
        access_log=False,
    )


class _Server(uvicorn.Server):
    """It reloads the site whenever `hangups` holds a signal."""

    def __init__(self, app: ASGIApp, site: Site, hangups: list[int]) -> None:
        super().__init__(configured(app))
        self._site, self._hangups, self._reloads = site, hangups, set[asyncio.Future[None]]()

    async def on_tick(self, counter: int) -> bool:
        if self._hangups:
            self._hangups.clear()
            self._reloads.add(task := asyncio.ensure_future(self._site.reload()))
            task.add_done_callback(self._reloads.discard)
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


def run(
    app: ASGIApp,
    site: Site,
    reserved: socket.socket,
    ready: Callable[[str], object],
    hangups: list[int],
) -> None:
    """Until SIGTERM or SIGINT, and then until all that was accepted is answered."""
    server = _Server(app, site, hangups)
    # uvicorn raises SIGTERM again once it has stopped, which would look like a kill.
    before = signal.signal(signal.SIGTERM, server.handle_exit)
    with closing(reserved):
        reserved.listen()
        host, port = reserved.getsockname()[:2]
        ready(f"http://{f'[{host}]' if ':' in host else host}:{port}")
        gc.freeze()  # or a full collection stalls every request while it walks through torch
        try:
            server.run([reserved])
        finally:
            gc.unfreeze()
            signal.signal(signal.SIGTERM, before)
