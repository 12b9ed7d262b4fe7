"""What a request asks of the encoder and the head, and the routes that only tokenize."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from imkern.errors import ImkernError
from imkern.runtime.predict.encoder import Encoded
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.predict.zero_shot import with_candidates
from imkern.runtime.serving.protocol import (
    Body,
    Decode,
    Ids,
    Predict,
    RefusalError,
    Source,
    Tokenize,
)
from imkern.runtime.serving.windows import Windows
from imkern.runtime.text.tokenizer import Pieces


class Tokenized(NamedTuple):
    """One request's texts."""

    texts: Sequence[Encoded]
    windows: Windows
    truncated: list[int]  # indices of the texts that were truncated
    unknown: int  # how many of the tokens are the tokenizer's unknown one


def _refusal(error: Exception) -> RefusalError:
    """The tokenizers library raises no narrower kind than `Exception`."""
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, ImkernError):
        return RefusalError("validation", str(error))
    return RefusalError("tokenization", f"Tokenization failed: {error}")


class Variants:
    """Requests that ask for the same variant of a model get one object, and so can share work."""

    def __init__(self, model: TextModel) -> None:
        self._changed = cache(partial(_changed, model))  # a wrong name raises, so it stays small

    def as_asked(self, body: Body) -> TextModel:
        """The model with the prompt, the side to cut and the head that this request names."""
        fields, options = vars(body), body.options
        prompt_name = vars(options).get("prompt_name") or fields.get("prompt_name")
        unnormalized = fields.get("normalize") is False
        try:
            model = self._changed(
                prompt_name, options.truncation_direction, unnormalized, body.every_token
            )
            if type(body) is not Predict:
                return model
            given = body.parameters
            return with_candidates(
                model, given.candidate_labels, given.hypothesis_template, given.multi_label
            )
        except ImkernError as error:
            raise _refusal(error) from None


def _changed(
    model: TextModel,
    prompt_name: str | None,
    side: str | None,
    unnormalized: bool,
    every_token: bool,
) -> TextModel:
    encoder, head = model.encoder, model.head
    if prompt_name or side:
        side = (side or encoder.side).lower()
        encoder = replace(encoder, prompt_name=prompt_name or encoder.prompt_name, side=side)
    if unnormalized and isinstance(head, Vectors):
        head = replace(head, normalizes=False)
    return model.changed(encoder=encoder, head=Vectors(per_token=True) if every_token else head)


def _checked(model: TextModel, ids: Ids) -> Ids:
    size = model.encoder.tokenizer.size
    if not 0 <= min(ids) <= max(ids) < size:
        raise RefusalError("validation", f"Token ids must be from 0 to {size - 1}.")
    return ids


def encode(model: TextModel, requests: Sequence[Sequence[Source]]) -> list[Tokenized]:
    """The texts of all these requests are tokenized in one call."""
    encoder, found, start = model.encoder, [], 0
    sources = [source for request in requests for source in request]
    try:
        texts = model.encode([source for source in sources if isinstance(source, tuple)])
        if len(texts) < len(sources):
            each = iter(texts)
            texts = [
                next(each) if isinstance(given, tuple) else encoder.from_ids(_checked(model, given))
                for given in sources
            ]
    except Exception as error:
        raise _refusal(error) from None
    unknown_id = encoder.tokenizer.unknown_id
    for request in requests:
        inputs = model.inputs(own := texts[start : start + len(request)])
        truncated = [number for number, text in enumerate(own) if text.truncated]
        unknown = sum([given.tokens.ids.count(unknown_id) for given in inputs])
        found.append(Tokenized(own, Windows.of(inputs), truncated, unknown))
        start += len(request)
    return found


def check_truncation(model: TextModel, truncated: Sequence[int], allowed: bool) -> None:
    if truncated and not allowed:
        raise RefusalError(
            "validation",
            f"Input {truncated[0]} is longer than {model.max_length} tokens. Shorten it, or set "
            "`truncate`.",
        )
    encoder = model.encoder
    if truncated and encoder.certified and encoder.side != (side := encoder.tokenizer.side):
        raise RefusalError(
            "validation",
            f"This model is certified for texts that are cut on the {side}. Leave out "
            "`truncation_direction`.",
        )


def convert(model: TextModel, sources: Sequence[Source], body: Body) -> list[object]:
    """Decodes ids, or lists the tokens of texts with any prompt."""
    tokenizer = model.encoder.tokenizer
    try:
        if isinstance(body, Decode):
            lists = (_checked(model, ids) for ids in sources if isinstance(ids, list))
            return [tokenizer.decode(ids, body.skip_special_tokens) for ids in lists]
        assert isinstance(body, Tokenize)
        texts = model.encoder.prompted([text for text in sources if isinstance(text, tuple)])
        pieces = tokenizer.whole(texts, body.add_special_tokens)
        return [_listed(text, own) for (text,), own in zip(texts, pieces, strict=True)]
    except Exception as error:
        raise _refusal(error) from None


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
