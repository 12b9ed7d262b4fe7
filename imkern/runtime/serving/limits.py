"""What a server accepts. The names are those of text-embeddings-inference, where it has one."""

from dataclasses import dataclass

HEADER_BYTES = 65536  # with the request's first line
TRANSFER_SECONDS = 60.0  # for a request to arrive, and for its answer to be read
PIPELINED_REQUESTS = 256  # that wait on one connection
UNPOOLED_TOKENS = 16384  # in an answer of /embed_all


@dataclass(frozen=True)
class Limits:
    max_concurrent_requests: int = 512  # places for texts that are accepted and not yet answered
    max_client_batch_size: int = 2048  # texts in a request, as OpenAI's clients expect
    max_batch_tokens: int | None = None  # None is what suits the device
    payload_limit: int = 2_000_000  # bytes in a body
    max_text_characters: int = 250_000  # in a text that is read whole
    auto_truncate: bool = True  # for a request that does not say
