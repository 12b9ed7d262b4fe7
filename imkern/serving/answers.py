"""The body of each route's answer, from the model's outputs."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from pydantic_core import to_json

from imkern.serving import protocol
from imkern.serving.service import Result
from imkern.serving.site import Loaded

_ROWS_AT_ONCE = 64  # of tokens' vectors, in a piece of an answer


def _scores(logits: Any, function: str) -> Any:
    if function == "none":
        return logits
    given = torch.as_tensor(logits)
    return (given.sigmoid() if function == "sigmoid" else given.softmax(1)).numpy()


def _best_first(scores: Any) -> list[tuple[int, float]]:
    return sorted(enumerate(scores.tolist()), key=lambda pair: -pair[1])


def _head(loaded: Loaded) -> Any:
    return getattr(loaded.service.model, "head", None)


def _labelled(body: protocol.Predict, result: Result, head: Any, function: str | None) -> list[Any]:
    """The best comes first, and that is the decided label even if a threshold decides."""
    logits = numpy.stack(result.values)
    scores = _scores(logits, function or ("none" if body.raw_scores else head.scoring)).tolist()
    return [
        [{"score": row[i], "label": head.classes.names[i]} for i, _ in _best_first(ranked)]
        for row, ranked in zip(scores, logits - numpy.array(head.offsets), strict=True)
    ]


def predictions(body: protocol.Predict, result: Result, loaded: Loaded) -> Any:
    found = _labelled(body, result, _head(loaded), None)
    return found if body.is_batch else found[0]


def classifications(body: protocol.Classify, result: Result, loaded: Loaded) -> Any:
    """A list for each text, even if there is one."""
    found = _labelled(body, result, _head(loaded), body.parameters.function_to_apply)
    return [labels[: body.parameters.top_k] for labels in found]


def entities(body: protocol.Tag, result: Result, loaded: Loaded) -> Any:
    ignored = set(body.parameters.ignore_labels)
    found = [
        [entity for entity in text if entity["entity_group"] not in ignored]
        for text in result.values
    ]
    return found if body.is_batch else found[0]


def _ranked(result: Result, function: str, count: int | None) -> list[tuple[int, float]]:
    logits = numpy.stack(result.values)
    scores = _scores(logits, function)[:, 0].tolist()
    # By the logits: the sigmoid rounds large ones to the same score.
    return [(index, scores[index]) for index, _ in _best_first(logits[:, 0])[:count]]


def ranks(body: protocol.Rerank, result: Result, loaded: Loaded) -> Any:
    ranked = _ranked(result, "none" if body.raw_scores else _head(loaded).scoring, body.top_n)
    return [
        {"index": index, "score": score} | ({"text": body.texts[index]} if body.return_text else {})
        for index, score in ranked
    ]


def ranked_documents(body: protocol.RerankDocuments, result: Result, loaded: Loaded) -> object:
    def document(index: int) -> dict[str, object]:
        given = body.documents[index]
        return {"document": {"text": given} if isinstance(given, str) else given}

    results = [
        {"index": index, "relevance_score": score}
        | (document(index) if body.return_documents else {})
        for index, score in _ranked(result, _head(loaded).scoring, body.top_n)
    ]
    return _listing(result, loaded) | {"results": results}


def _listing(result: Result, loaded: Loaded) -> dict[str, object]:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.tokens)
    return {"object": "list", "model": loaded.info["served_model_name"], "usage": usage}


def _unit(vectors: Any) -> Any:
    return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _vectors(body: protocol.Embed, result: Result) -> Any:
    if (body.dimensions or 0) > (width := len(result.values[0])):
        raise protocol.RefusalError("validation", f"`dimensions` must be at most {width}.")
    vectors = numpy.stack(result.values)[:, : body.dimensions]
    return _unit(vectors) if body.normalize else vectors


def embeddings(body: protocol.Embed, result: Result, loaded: Loaded) -> Any:
    return _vectors(body, result).tolist()


def token_embeddings(body: protocol.EmbedAll, result: Result, loaded: Loaded) -> Iterator[bytes]:
    """JSON in pieces, since all of it may be hundreds of megabytes."""
    for number, vectors in enumerate(result.values):
        opening = b"],[" if number else b"[["
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            rows = to_json(vectors[start : start + _ROWS_AT_ONCE].tolist())[1:-1]
            yield (b"," if start else opening) + rows
    yield b"]]"


def similarities(body: protocol.Similarity, result: Result, loaded: Loaded) -> Any:
    vectors = _unit(numpy.stack(result.values))
    return (vectors[1:] @ vectors[0]).tolist()


def openai_embeddings(body: protocol.OpenAIEmbed, result: Result, loaded: Loaded) -> Any:
    def spelt(vector: Any) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    data = [
        {"object": "embedding", "embedding": spelt(vector), "index": index}
        for index, vector in enumerate(_vectors(body, result))
    ]
    return _listing(result, loaded) | {"data": data}
