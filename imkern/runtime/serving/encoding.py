"""What a request asks of the encoder and the head, and the routes that only tokenize."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

from imkern.errors import ImkernError
from imkern.runtime.predict.encoder import Encoded
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.predict.zero_shot import with_candidates
from imkern.runtime.serving.protocol import (
    Body,
    Decode,
    Embed,
    Ids,
    Predict,
    RefusalError,
    Source,
    Tokenize,
)
from imkern.runtime.text.tokenizer import Pieces


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except RefusalError:
        raise
    except ImkernError as error:
        raise RefusalError("validation", str(error)) from error
    except Exception as error:  # the library raises no narrower kind
        raise RefusalError("tokenization", f"Tokenization failed: {error}") from error


def as_asked(model: TextModel, body: Body) -> TextModel:
    """The model with the prompt, the side to cut and the head that this request names."""
    encoder, options = model.encoder, body.options
    name = getattr(options, "prompt_name", None) or getattr(body, "prompt_name", None)
    with _refusing():
        if name or options.truncation_direction:
            side = (options.truncation_direction or encoder.side).lower()
            encoder = replace(encoder, prompt_name=name or encoder.prompt_name, side=side)
            model = model.changed(encoder=encoder)
        if isinstance(body, Predict):
            given = body.parameters
            return with_candidates(
                model, given.candidate_labels, given.hypothesis_template, given.multi_label
            )
    if isinstance(body, Embed) and body.normalize is False and isinstance(model.head, Vectors):
        return model.changed(head=replace(model.head, normalizes=False))
    return model.changed(head=Vectors(per_token=True)) if body.every_token else model


def _checked(model: TextModel, ids: Ids) -> Ids:
    size = model.encoder.tokenizer.size
    if not 0 <= min(ids) <= max(ids) < size:
        raise RefusalError("validation", f"Token ids must be from 0 to {size - 1}.")
    return ids


def encode(model: TextModel, sources: Sequence[Source], may_truncate: bool) -> list[Encoded]:
    encoder = model.encoder
    with _refusing():
        texts = iter(model.encode([source for source in sources if isinstance(source, tuple)]))
        found = [
            next(texts) if isinstance(source, tuple) else encoder.from_ids(_checked(model, source))
            for source in sources
        ]
    truncated = [number for number, text in enumerate(found) if text.truncated]
    if truncated and not may_truncate:
        raise RefusalError(
            "validation",
            f"Input {truncated[0]} is longer than {model.max_length} tokens. Shorten it, or set "
            "`truncate`.",
        )
    if truncated and encoder.certified and encoder.side != (side := encoder.tokenizer.side):
        raise RefusalError(
            "validation",
            f"This model is certified for texts that are cut on the {side}. Leave out "
            "`truncation_direction`.",
        )
    return found


def convert(model: TextModel, sources: Sequence[Source], body: Body) -> list[object]:
    """Decodes ids, or lists the tokens of texts with any prompt."""
    tokenizer = model.encoder.tokenizer
    with _refusing():
        if isinstance(body, Decode):
            lists = (_checked(model, ids) for ids in sources if isinstance(ids, list))
            return [tokenizer.decode(ids, body.skip_special_tokens) for ids in lists]
        assert isinstance(body, Tokenize)
        texts = model.encoder.prompted([text for text in sources if isinstance(text, tuple)])
        pieces = tokenizer.whole(texts, body.add_special_tokens)
        return [_listed(text, own) for (text,), own in zip(texts, pieces, strict=True)]


def _listed(text: str, pieces: Pieces) -> list[dict[str, object]]:
    """Offsets count the bytes of UTF-8."""
    places = [*accumulate((len(character.encode()) for character in text), initial=0)]
    found = []
    for number, name, special, (start, end) in zip(
        pieces.tokens.ids, pieces.names, pieces.special, pieces.spans, strict=True
    ):
        token = {"id": number, "text": name, "special": True, "start": None, "stop": None}
        span = {"text": text[start:end], "start": places[start], "stop": places[end]}
        found.append(token if special else token | span | {"special": False})
    return found
