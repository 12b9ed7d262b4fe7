"""The routes. They speak ASGI, since a framework's objects would double a request's cost."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import GeneratorType
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from imkern.runtime.serving import answers, protocol
from imkern.runtime.serving.connection import WORKING
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.protocol import Body, RefusalError
from imkern.runtime.serving.results import Result
from imkern.runtime.serving.site import Loaded, Site

Headers = list[tuple[bytes, bytes]]
Answer = tuple[bytes | Iterator[bytes], Headers]
Shape = tuple[type[Body], Callable[[Any, Result, Loaded], object]]
Handler = Callable[[Loaded, Scope, Receive], Awaitable[Answer]]
_OPENAI, _DEFAULT = ("/v1/embeddings", "/embeddings"), ("/", "/invocations")
_PREDICT: Shape = protocol.Predict, answers.predictions
# By the kind of model. Its first route is the one that an error points to.
_SHAPES: dict[str, dict[str, Shape]] = {
    "classifier": dict.fromkeys(("/predict", "/invocations"), _PREDICT)
    | {"/": (protocol.Predict, answers.classifications)},
    "tagger": dict.fromkeys(("/predict", *_DEFAULT), (protocol.Tag, answers.entities)),
    "reranker": {
        **dict.fromkeys(("/rerank", *_DEFAULT), (protocol.Rerank, answers.ranks)),
        "/v1/rerank": (protocol.RerankDocuments, answers.ranked_documents),
        "/v2/rerank": (protocol.RerankDocumentsV2, answers.ranked_documents),
        "/predict": _PREDICT,
    },
    "embedding": {
        **dict.fromkeys(("/embed", *_DEFAULT), (protocol.Embed, answers.embeddings)),
        **dict.fromkeys(_OPENAI, (protocol.OpenAIEmbed, answers.openai_embeddings)),
        "/embed_all": (protocol.EmbedAll, answers.token_embeddings),
        "/similarity": (protocol.Similarity, answers.similarities),
    },
}
_SPARSE = "/embed_sparse"  # it is for SPLADE's pooling, which no model here has
_HEADERS = "x-model-fingerprint", "x-truncated"
_JSON = b"content-type", b"application/json"


def _json(content: object) -> Answer:
    return to_json(content), [_JSON]


async def _read(scope: Scope, receive: Receive, limits: Limits) -> object:
    pieces, size, most = [], 0, limits.payload_limit
    fits = int(dict(scope["headers"]).get(b"content-length", 0)) <= most
    while fits:
        if (message := await receive())["type"] == "http.disconnect":
            raise RefusalError("dropped", "Gone")
        pieces.append(message["body"])
        size += len(pieces[-1])
        if (fits := size <= most) and not message["more_body"]:
            return protocol.parsed(b"".join(pieces))
    raise RefusalError("payload", f"The body must be at most {most} bytes. Send fewer texts.")


async def _infer(path: str, loaded: Loaded, scope: Scope, receive: Receive) -> Answer:
    start, service, metrics = time.perf_counter(), loaded.service, loaded.service.metrics
    if path not in (shapes := _SHAPES[service.kind]):
        what = "has no SPLADE pooling" if path == _SPARSE else f"is of the type {service.kind}"
        raise RefusalError("model_type", f"This model {what}. Post to {next(iter(shapes))}.")
    fields = await _read(scope, receive, service.limits)
    if service.kind == "reranker" and isinstance(fields, dict) and "inputs" in fields:
        shapes = shapes | _SHAPES["classifier"]  # as a classifier with one logit is asked
    kind, shape = shapes[path]
    body = kind.read(fields, service.limits)
    method = "batch" if body.is_batch else "single"
    metrics.requests.of[method] += 1
    result = await service.answer(body)
    content, total = shape(body, result, loaded), time.perf_counter() - start
    tokenizing, waiting, running = result.seconds
    metrics.successes.of[method] += 1
    metrics.duration.observe(total)
    metrics.tokenization.observe(tokenizing)
    metrics.queue.observe(waiting)
    metrics.inference.observe(running)
    headers = [
        _JSON,
        (b"x-tokenization-time", b"%d" % (1e3 * tokenizing)),
        (b"x-queue-time", b"%d" % (1e3 * waiting)),
        (b"x-inference-time", b"%d" % (1e3 * running)),
        (b"x-total-time", milliseconds := b"%d" % (1e3 * total)),
        (b"x-compute-time", milliseconds),
        (b"x-compute-tokens", b"%d" % result.tokens),
    ]
    if truncated := result.truncated:
        headers.append((b"x-truncated", ",".join(map(str, truncated)).encode()))
    return content if isinstance(content, GeneratorType) else to_json(content), headers


async def _convert(kind: type[Body], loaded: Loaded, scope: Scope, receive: Receive) -> Answer:
    limits = loaded.service.limits
    body = kind.read(await _read(scope, receive, limits), limits)
    return _json(await loaded.service.convert(body))


async def _info(loaded: Loaded, scope: Scope, receive: Receive) -> Answer:
    return _json(loaded.info)


async def _models(loaded: Loaded, scope: Scope, receive: Receive) -> Answer:
    model = {"id": loaded.info["served_model_name"], "object": "model", "owned_by": "imkern"}
    return _json({"object": "list", "data": [model | {"created": loaded.info["imkern"]["loaded"]}]})


async def _health(loaded: Loaded, scope: Scope, receive: Receive) -> Answer:
    if not await loaded.service.batcher.is_healthy():
        raise RefusalError("unhealthy", "unhealthy")
    return b"", []


async def _metrics(site: Site, loaded: Loaded, scope: Scope, receive: Receive) -> Answer:
    return (await site.report()).encode(), [(b"content-type", CONTENT_TYPE_LATEST.encode())]


@dataclass(frozen=True)
class _Endpoint:
    site: Site
    handler: Handler
    authorization: bytes | None  # that a request must have

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        site, needed = self.site, self.authorization
        loaded, status, task = site.current, 200, asyncio.current_task()
        loaded.service.users += 1  # a request has one model from its start to its end
        scope[WORKING].add(task)
        try:
            given = dict(scope["headers"]).get(b"authorization", b"") if needed else b""
            if needed and not secrets.compare_digest(given, needed):
                raise RefusalError("key", "Send the API key as `Authorization: Bearer KEY`.")
            content, headers = await self.handler(loaded, scope, receive)
        except (RefusalError, asyncio.CancelledError) as caught:
            error = caught if isinstance(caught, RefusalError) else RefusalError("dropped", "Gone")
            site.metrics.failures.of[error.cause] += 1
            as_openai = scope["path"].startswith((*_OPENAI, "/v1/", "/v2/"))
            status, (content, headers) = error.status, _json(error.body(as_openai))
        finally:
            scope[WORKING].discard(task)
            loaded.service.users -= 1
        headers.append((b"x-model-fingerprint", loaded.info["imkern"]["fingerprint"].encode()))
        del loaded  # a caller that is slow to read must not keep an earlier model in memory
        if isinstance(content, bytes):
            headers.append((b"content-length", b"%d" % len(content)))
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": content})
        else:
            (response := StreamingResponse(content)).raw_headers = headers
            await response(scope, receive, send)


def make_app(site: Site, key: str | None = None, origins: Sequence[str] = ()) -> ASGIApp:
    """`origins` are those whose web pages may call it. Its connections must be `Connection`s."""
    paths = dict.fromkeys([_SPARSE, *(path for shapes in _SHAPES.values() for path in shapes)])
    posts: dict[str, Handler] = {path: partial(_infer, path) for path in paths}
    posts["/tokenize"] = partial(_convert, protocol.Tokenize)
    posts["/decode"] = partial(_convert, protocol.Decode)
    guarded: dict[str, Handler] = {"/info": _info, "/v1/models": _models}
    free: dict[str, Handler] = dict.fromkeys(("/", "/health", "/ping"), _health)
    free["/metrics"] = partial(_metrics, site)
    authorization = f"Bearer {key}".encode() if key else None
    endpoints: dict[tuple[str, str], ASGIApp] = {
        (method, path): _Endpoint(site, handler, needed)
        for method, handlers, needed in (
            ("POST", posts, authorization),
            ("GET", guarded, authorization),
            ("GET", free, None),
        )
        for path, handler in handlers.items()
    }
    # For HEAD, a stray slash, and the errors for a wrong path or method.
    router = Router([Route(path, own, methods=[verb]) for (verb, path), own in endpoints.items()])

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await endpoints.get((scope["method"], scope["path"]), router)(scope, receive, send)

    if not origins:
        return app
    return CORSMiddleware(
        app, origins, ("GET", "POST"), ("authorization",), expose_headers=_HEADERS
    )
