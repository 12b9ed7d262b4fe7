"""Loading a model for serving, and running the server until it is told to stop."""

import gc
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import uvicorn

import imkern
from imkern.models import record
from imkern.models.classifier import Classifier
from imkern.models.embedder import Embedder, load_text_model
from imkern.models.spelling import lexicon_of
from imkern.tasks.serving.limits import Limits
from imkern.tasks.serving.service import Service
from imkern.warp.certify import certificate
from imkern.warp.certify.verify import failure, verify

_GRAPHS = 32  # texts in the largest batch that replays a CUDA graph
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "int8": "int8"}


def load(
    name: str,
    device: torch.device,
    limits: Limits,
    *,
    precision: str | None = None,
    backend: str = "auto",
    max_length: int | None = None,
    verified: bool = False,
) -> tuple[Service, dict[str, Any]]:
    """A warm service, and what /info says of it."""
    certified = verified or Path(name, certificate.FILE).is_file()
    if certified:  # its rows are guaranteed as they were cut
        own = certificate.read_certificate(Path(name))["max_length"]
        if verified and max_length not in (None, own):
            raise ValueError(f"The certificate is for --max-length {own}, not {max_length}.")
        max_length = max_length or own
    model = load_text_model(name, device, backend, max_length)
    if isinstance(model, Classifier) and model.head.per_token:
        raise ValueError(
            f"{name} tags tokens, and the protocol has no route for that. Use `imkern predict`."
        )
    model = model.frozen(precision, backend, _GRAPHS)
    if verified:
        forms = {f"the served {precision or 'model'}": model.model}
        if problems := verify(name, str(device), forms=forms)["problems"]:
            raise ValueError(failure(problems))
    service = Service(model, limits)
    extras = {
        "device": str(device),
        "connections": getattr(model.model.config, record.KEY, None),
        "spelling": lexicon_of(model.tokenizer) is not None,
        "certificate": "verified" if verified else "not checked" if certified else None,
    }
    return service, _info(name, service, precision) | {"imkern": extras}


def _info(name: str, service: Service, precision: str | None) -> dict[str, Any]:
    model, kind = service.model, dict[str, Any]()
    if isinstance(model, Embedder):
        kind["pooling"] = (
            model.pooling if isinstance(model.pooling, str) else "+".join(model.pooling)
        )
    else:
        kind["id2label"] = {str(i): label for i, label in enumerate(model.classes.names)}
        kind["label2id"] = {label: i for i, label in enumerate(model.classes.names)}
    return asdict(service.limits) | {
        "model_id": name,
        "served_model_name": name,
        "model_sha": getattr(model.model.config, "_commit_hash", None),
        "model_dtype": _DTYPES[precision] if precision else certificate.dtype_name(model.model),
        "model_type": {service.kind: kind},
        "max_input_length": model.max_length,
        "max_batch_tokens": service.budget,
        "tokenization_workers": 1,
        "version": imkern.__version__,
    }


def reserve(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port fails at once. It accepts no one yet."""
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


def run(app: Any, reserved: socket.socket, ready: Callable[[str], object]) -> None:
    """Until SIGTERM or SIGINT, and then until all that was accepted is answered."""
    # With no log of requests, since a URL may hold a user's text.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))
    # uvicorn raises the signal again once it has stopped, which would look like a kill.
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
