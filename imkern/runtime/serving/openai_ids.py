"""Token ids on OpenAI's route, where LangChain sends those of OpenAI's own vocabulary."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from imkern.runtime.serving.protocol import Ids, RefusalError, Source

_VOCABULARY = "cl100k_base"  # of each of OpenAI's models whose name starts as below
_PREFIX = "text-embedding-"
_ADVICE = "Send text: in LangChain, set check_embedding_ctx_length=False."
_THREAD = ThreadPoolExecutor(1, "imkern-tiktoken")  # of its own, since a download may hang


async def as_meant(sources: list[Source], name: str, probe: Sequence[int]) -> list[Source]:
    """OpenAI's ids become text, and the model's own stay. Where it is not clear, it refuses.

    Only the `name` of one of OpenAI's models says that they are OpenAI's. Only special tokens at
    their ends, as at those of the ids `probe`, say that they are the model's.
    """
    ends = {(ids[0], ids[-1]) for ids in sources if isinstance(ids, list)}
    if not ends:
        return sources
    are_own = ends == {(probe[0], probe[-1])}
    if are_own == name.startswith(_PREFIX):
        raise RefusalError(
            "validation",
            f"It is not clear whose token ids these are. {_ADVICE} Or send this model's ids with "
            f"its special tokens, or {_VOCABULARY}'s with a `model` that starts with {_PREFIX}.",
        )
    return sources if are_own else await asyncio.wrap_future(_THREAD.submit(_as_texts, sources))


def _as_texts(sources: list[Source]) -> list[Source]:
    return [(_decoded(source),) if isinstance(source, list) else source for source in sources]


def _decoded(ids: Ids) -> str:
    import tiktoken  # here, since few servers need it

    try:
        vocabulary = tiktoken.get_encoding(_VOCABULARY)
    except (OSError, ValueError) as error:
        problem = f"The server could not fetch {_VOCABULARY}, to read OpenAI's token ids."
        raise RefusalError("tokenization", f"{problem} {_ADVICE}") from error
    try:
        return vocabulary.decode(ids)
    except (KeyError, OverflowError):
        raise RefusalError("validation", f"An id is not in {_VOCABULARY}. {_ADVICE}") from None
