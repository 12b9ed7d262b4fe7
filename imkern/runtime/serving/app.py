"""The routes."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from imkern.runtime.serving import answers, protocol
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.protocol import Body, RefusalError
from imkern.runtime.serving.service import Result
from imkern.runtime.serving.site import Loaded, Site

Value = TypeVar("Value")
Shape = tuple[type[Body], Callable[[Any, Result, Loaded], object]]
Handler = Callable[[Loaded, Request], Awaitable[Response]]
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


def _json(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    if isinstance(content, Iterator):
        return StreamingResponse(content, status, headers, "application/json")
    return Response(to_json(content), status, headers, "application/json")


async def _unless_dropped(request: Request, work: Awaitable[Value]) -> Value:
    """Once the body is read, all that can still be received is that the caller hung up."""
    task, dropped = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, dropped], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        dropped.cancel()


async def _read(request: Request, limits: Limits) -> object:
    data, most = bytearray(), limits.payload_limit
    if fits := int(request.headers.get("content-length", 0)) <= most:
        async for chunk in request.stream():
            data += chunk
            if not (fits := len(data) <= most):
                break
    if not fits:
        raise RefusalError("payload", f"The body must be at most {most} bytes. Send fewer texts.")
    return protocol.parsed(data)


async def _infer(path: str, loaded: Loaded, request: Request) -> Response:
    start, service, metrics = time.perf_counter(), loaded.service, loaded.service.metrics
    if path not in (shapes := _SHAPES[service.kind]):
        what = "has no SPLADE pooling" if path == _SPARSE else f"is of the type {service.kind}"
        raise RefusalError("model_type", f"This model {what}. Post to {next(iter(shapes))}.")
    fields = await _read(request, service.limits)
    if service.kind == "reranker" and isinstance(fields, dict) and "inputs" in fields:
        shapes = shapes | _SHAPES["classifier"]  # as a classifier with one logit is asked
    kind, shape = shapes[path]
    body = kind.read(fields, service.limits)
    method = "batch" if body.is_batch else "single"
    metrics.requests.labels(method).inc()
    result = await _unless_dropped(request, service.answer(body))
    content, total = shape(body, result, loaded), time.perf_counter() - start
    metrics.successes.labels(method).inc()
    metrics.duration.observe(total)
    for stage, seconds in result.seconds.items():
        metrics.stages[stage].observe(seconds)
    times = result.seconds | {"total": total, "compute": total}
    headers = {f"x-{name}-time": str(int(1e3 * seconds)) for name, seconds in times.items()}
    headers |= {"x-truncated": ",".join(map(str, result.truncated))} if result.truncated else {}
    return _json(content, headers=headers | {"x-compute-tokens": str(result.tokens)})


async def _convert(kind: type[Body], loaded: Loaded, request: Request) -> Response:
    limits = loaded.service.limits
    body = kind.read(await _read(request, limits), limits)
    return _json(await _unless_dropped(request, loaded.service.convert(body)))


async def _info(loaded: Loaded, request: Request) -> Response:
    return _json(loaded.info)


async def _models(loaded: Loaded, request: Request) -> Response:
    model = {"id": loaded.info["served_model_name"], "object": "model", "owned_by": "imkern"}
    return _json({"object": "list", "data": [model | {"created": loaded.info["imkern"]["loaded"]}]})


async def _health(loaded: Loaded, request: Request) -> Response:
    await loaded.service.check_health()
    return Response()


async def _metrics(loaded: Loaded, request: Request) -> Response:
    return Response(loaded.service.metrics.text(), headers={"content-type": CONTENT_TYPE_LATEST})


async def _respond(site: Site, handler: Handler, key: str | None, request: Request) -> Response:
    given = request.headers.get("authorization", "").encode("latin-1")
    with site.using() as loaded:
        try:
            if key and not secrets.compare_digest(given, f"Bearer {key}".encode()):
                raise RefusalError("key", "Send the API key as `Authorization: Bearer KEY`.")
            response = await handler(loaded, request)
        except (RefusalError, ClientDisconnect) as caught:
            error = caught if isinstance(caught, RefusalError) else RefusalError("dropped", "Gone")
            site.metrics.failures.labels(error.cause).inc()
            as_openai = request.scope["path"].startswith((*_OPENAI, "/v1/", "/v2/"))
            response = _json(error.body(as_openai), error.status)
        response.headers["x-model-fingerprint"] = loaded.info["imkern"]["fingerprint"]
        return response


def make_app(site: Site, key: str | None = None, origins: Sequence[str] = ()) -> Starlette:
    """`origins` are those whose web pages may call it."""
    paths = dict.fromkeys([_SPARSE, *(path for shapes in _SHAPES.values() for path in shapes)])
    posts: dict[str, Handler] = {path: partial(_infer, path) for path in paths}
    posts["/tokenize"] = partial(_convert, protocol.Tokenize)
    posts["/decode"] = partial(_convert, protocol.Decode)
    guarded: dict[str, Handler] = {"/info": _info, "/v1/models": _models}
    free: dict[str, Handler] = dict.fromkeys(("/", "/health", "/ping"), _health)
    free["/metrics"] = _metrics
    routes = [
        Route(path, partial(_respond, site, handler, needed), methods=[method])
        for method, handlers, needed in (
            ("POST", posts, key),
            ("GET", guarded, key),
            ("GET", free, None),
        )
        for path, handler in handlers.items()
    ]
    cors = Middleware(
        CORSMiddleware, origins, ("GET", "POST"), ("authorization",), expose_headers=_HEADERS
    )
    return Starlette(routes=routes, middleware=[cors] if origins else [])
