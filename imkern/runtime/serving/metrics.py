"""Counts and times for Prometheus, under the names of text-embeddings-inference."""

import re

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

STAGES = ("tokenization", "queue", "inference")
_TOTAL = re.compile(rb"^((?:# \w+ )?te_\w+)_total", re.MULTILINE)
_SECONDS = [1e-5 * 2**power for power in range(1, 23)]
_SIZES = [2**power for power in range(17)]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, label: str) -> Counter:
            return Counter(f"te_{name}", meaning, [label], registry=registry)

        def histogram(name: str, meaning: str, buckets: list[float] | list[int]) -> Histogram:
            return Histogram(f"te_{name}", meaning, buckets=buckets, registry=registry)

        self.requests = counter("request_count", "Requests that were read", "method")
        self.successes = counter("request_success", "Requests that were answered", "method")
        self.failures = counter("request_failure", "Requests that were not", "err")
        self.duration = histogram("request_duration", "Seconds for a request", _SECONDS)
        self.stages = {
            stage: histogram(f"request_{stage}_duration", f"Of those, in {stage}", _SECONDS)
            for stage in STAGES
        }
        self.input_length = histogram("request_input_length", "Tokens in a text", _SIZES)
        self.batch_size = histogram("batch_next_size", "Texts in a batch", _SIZES)
        self.batch_tokens = histogram("batch_next_tokens", "Tokens in a batch", _SIZES)
        self.queue_size = Gauge("te_queue_size", "Texts that wait", registry=registry)

        def own(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"imkern_{name}", meaning, labels, registry=registry)

        self.labels = own("labels", "Labels and entities that were given", "label")
        self.truncated = own("truncated_texts", "Texts that were cut")
        self.tokens = own("tokens", "Tokens that the model read")
        self.unknown = own("unknown_tokens", "Of those, the tokenizer's unknown one")
        self.reloads = own("reloads", "Attempts to load the model again", "result")

    def text(self) -> bytes:
        """The library ends a counter's name in _total, which the protocol's dashboards lack."""
        return _TOTAL.sub(rb"\1", generate_latest(self._registry))
