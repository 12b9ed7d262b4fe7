"""The body of each route's answer, from the model's outputs."""

import base64
from collections.abc import Iterator

import numpy
from pydantic_core import to_json

from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.tagger import ENTITIES
from imkern.runtime.predict.vectors import unit
from imkern.runtime.serving import protocol
from imkern.runtime.serving.results import Result
from imkern.runtime.serving.site import Loaded

_ROWS_AT_ONCE = 64  # of tokens' vectors, in a piece of an answer


def _labelled(body: protocol.Predict, result: Result) -> list[list[dict[str, object]]]:
    """Each text's labels with their scores, best first."""
    count = body.parameters.top_k
    if result.answers:  # among the request's own labels
        ranked = (zip(said["labels"], said["scores"], strict=True) for said in result.answers)
        return [
            [{"score": score, "label": label} for label, score in own][:count] for own in ranked
        ]
    names = result.names
    return [
        [{"score": scores[number], "label": names[number]} for number in ranking[:count]]
        for scores, ranking in zip(result.scores, result.rankings, strict=True)
    ]


def predictions(body: protocol.Predict, result: Result, loaded: Loaded) -> object:
    found = _labelled(body, result)
    return found if body.is_batch else found[0]


def classifications(body: protocol.Predict, result: Result, loaded: Loaded) -> object:
    """As `InferenceClient` reads them: a list for each text, even if there is one."""
    return predictions(body, result, loaded) if body.is_zero_shot else _labelled(body, result)


def entities(body: protocol.Tag, result: Result, loaded: Loaded) -> object:
    ignored = set(body.parameters.ignore_labels)
    found = [
        [entity for entity in answer[ENTITIES] if entity["entity_group"] not in ignored]
        for answer in result.answers
    ]
    return found if body.is_batch else found[0]


def _ranked(result: Result, raw: bool, count: int | None) -> list[tuple[int, float]]:
    """By the logits, since the sigmoid rounds large ones to the same score."""
    logits = numpy.ravel(result.values)
    scores = logits.tolist() if raw else [score for (score,) in result.scores]
    return [(index, scores[index]) for index in (-logits).argsort(kind="stable")[:count].tolist()]


def ranks(body: protocol.Rerank, result: Result, loaded: Loaded) -> object:
    ranked = _ranked(result, body.raw_scores, body.top_n)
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
        for index, score in _ranked(result, False, body.top_n)
    ]
    return _listing(result, loaded) | {"results": results}


def _listing(result: Result, loaded: Loaded) -> dict[str, object]:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.tokens)
    return {"object": "list", "model": loaded.info["served_model_name"], "usage": usage}


def _vectors(body: protocol.Embed, result: Result) -> Floats:
    vectors = numpy.asarray(result.values)
    if (body.dimensions or 0) > (width := vectors.shape[1]):
        raise protocol.RefusalError("validation", f"`dimensions` must be at most {width}.")
    vectors = vectors[:, : body.dimensions]
    normalize = bool(body.dimensions) if body.normalize is None else body.normalize
    return unit(vectors) if normalize else vectors


def embeddings(body: protocol.Embed, result: Result, loaded: Loaded) -> object:
    return _vectors(body, result).tolist()


def token_embeddings(body: protocol.EmbedAll, result: Result, loaded: Loaded) -> Iterator[bytes]:
    """JSON in pieces, since all of it may be hundreds of megabytes."""
    for number, vectors in enumerate(result.values):
        opening = b"],[" if number else b"[["
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            rows = to_json(vectors[start : start + _ROWS_AT_ONCE].tolist())[1:-1]
            yield (b"," if start else opening) + rows
    yield b"]]"


def similarities(body: protocol.Similarity, result: Result, loaded: Loaded) -> object:
    vectors = unit(numpy.asarray(result.values))
    return (vectors[1:] @ vectors[0]).tolist()


def openai_embeddings(body: protocol.OpenAIEmbed, result: Result, loaded: Loaded) -> object:
    def spelt(vector: Floats) -> object:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    data = [
        {"object": "embedding", "embedding": spelt(vector), "index": index}
        for index, vector in enumerate(_vectors(body, result))
    ]
    return _listing(result, loaded) | {"data": data}
