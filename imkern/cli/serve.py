"""Serve a classifier, a reranker, a tagger or an embedder over HTTP."""

import argparse
import gc
import os
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING

from imkern.cli import certificates, options
from imkern.errors import ImkernError, advising_installs
from imkern.runtime import display
from imkern.runtime.backends import default_device
from imkern.runtime.certificates.served import FINGERPRINT_ONLY, WITHOUT_EVIDENCE
from imkern.runtime.serving.limits import Limits

if TYPE_CHECKING:
    from imkern.runtime.serving.metrics import Metrics
    from imkern.runtime.serving.site import Loaded

_KEYS = "IMKERN_API_KEY", "API_KEY"  # the second is that of text-embeddings-inference
_COUNTS = {
    "max_concurrent_requests": "texts at a time, beyond which a request gets 429",
    "max_client_batch_size": "texts in a request",
    "max_batch_tokens": "in a pass of the encoder (default: by the device)",
    "payload_limit": "bytes in a request",
    "max_text_characters": "in a text that a tagger or a filter reads whole",
}


def _port(given: str) -> int:
    if not given.isdecimal() or int(given) > 65535:
        raise argparse.ArgumentTypeError(f"{given!r} must be a whole number from 0 to 65535")
    return int(given)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"If {' or '.join(_KEYS)} is set, requests must carry it as a bearer token."
    parser.epilog += " SIGHUP loads the model again."
    options.add_model_argument(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="(default: 127.0.0.1, this machine alone)")
    add("--port", type=_port, default=8080, help="(default: 8080; 0 is any that is free)")
    add(
        "--cors-allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="a site whose pages may call it, or *; may be repeated (default: none)",
    )
    add(
        "--default-prompt-name",
        metavar="NAME",
        help="for requests that name none (default: the model's own)",
    )
    options.add_count(
        parser,
        "--front-ends",
        "processes that read requests and write answers (default: 1 on a CPU, and on a GPU two "
        "fewer than the cores, up to 8)",
    )
    certificates.add_verify_options(parser)
    add = (group := parser.add_argument_group("limits")).add_argument
    add("--max-length", type=options.count, metavar="TOKENS", help="(default: the model's)")
    for name, meaning in _COUNTS.items():
        options.add_count(group, f"--{name.replace('_', '-')}", meaning, getattr(Limits, name))
    add(
        "--auto-truncate",
        action=argparse.BooleanOptionalAction,
        default=Limits.auto_truncate,
        help="cut a long text, unless its request says not to (default: yes)",
    )
    default = "the model's own, or on a GPU 16 bits if a check against fp32 passes"
    options.add_precision_option(options.add_execution_options(parser), default)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Imports make no garbage, and looking for some takes a fifth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # until the server stops
        gc.enable()


@contextmanager
def _noting_hangups() -> Iterator[list[int]]:
    """A SIGHUP that comes while the server starts is acted on once it runs."""
    hangups: list[int] = []
    if not hasattr(signal, "SIGHUP"):  # on Windows
        yield hangups
        return
    before = signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
    try:
        yield hangups
    finally:
        signal.signal(signal.SIGHUP, before)


def _key() -> str | None:
    name = next((name for name in _KEYS if name in os.environ), None)
    if name and not os.environ[name].strip():
        raise ImkernError(f"{name} is empty. Give it a key, or unset it to serve everyone.")
    return name and os.environ[name].strip()


def run(args: argparse.Namespace) -> int:
    with _noting_hangups() as hangups:
        _serve(args, _key(), hangups)
    return 0


def _serve(args: argparse.Namespace, key: str | None, hangups: list[int]) -> None:
    if (args.front_ends or 1) > 1 and os.name != "posix":
        raise ImkernError("Several front ends need Linux or macOS. Leave out --front-ends.")
    limits = Limits(**{field.name: getattr(args, field.name) for field in fields(Limits)})
    with _without_collections():
        from imkern.runtime.serving import model_process, server
        from imkern.runtime.serving.app import make_app
        from imkern.runtime.serving.site import Site

    @advising_installs()  # for the log of a reload
    def load(metrics: "Metrics") -> "Loaded":
        folder = options.folder(args)  # anew for each reload, since a branch may have moved
        loaded = server.load(
            folder,
            default_device(args.device),
            limits,
            metrics,
            precision=args.precision,
            backend=args.backend,
            max_length=args.max_length,
            certificate=certificates.certificate_to_check(args, folder),
            prompt=args.default_prompt_name,
        )
        if loaded.info["imkern"]["certificate"] == FINGERPRINT_ONLY:
            options.notify(WITHOUT_EVIDENCE)
        return loaded

    def ready(url: str) -> None:
        record = display.as_json({"format": 1, "url": url} | site.current.info)
        words = f"Serving {display.printable(args.model)} at {url}"
        print(record if args.json else words, flush=True)

    origins = [
        origin.rstrip("/") for given in args.cors_allow_origin for origin in options.names(given)
    ]
    with server.reserve(args.host, args.port) as reserved, closing(site := Site(load)):
        count = args.front_ends or model_process.usual_front_ends(site.current.service.model)
        if count == 1:
            server.run(make_app(site, key, origins), site, reserved, ready, hangups)
        else:
            model_process.run(site, count, (key, origins), reserved, ready, hangups)
